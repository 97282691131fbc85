"""Models whose decoder attends to an encoder's output."""

import huggingface_hub
import pytest
import torch
import transformers
from fuzz_generation.oracle import assert_same_caches
from generating import GREEDY, LOGITS, agree, padded
from numerics import DEVICE, randn
from tiny_models import tiny_encoder_decoder, tokens

import ntcompile
from ntcompile.errors import FallbackWarning


def sources(rows=3, length=9):
    ids = tokens(rows, length)
    mask = torch.ones_like(ids).tril(length - rows)
    mask[0, 1] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_padded_sources(family, traced, steps):
    model, given = tiny_encoder_decoder(family), sources()
    text = agree(model, **given, **LOGITS)
    assert steps == [(0, 3)] * 5
    agree(model, **sources(2, 40), decoder_input_ids=tokens(2, 3), repetition_penalty=1.5)
    assert len(traced) == 1

    settings = given | GREEDY | {"eos_token_id": int(text[0, 2]), "return_dict_in_generate": True}
    outputs = ntcompile.generate(model, **settings), model.generate(**settings)
    assert type(outputs[0]) is type(outputs[1])
    assert_same_caches(*outputs, given["attention_mask"])


def test_many_sources(traced, monkeypatch):
    monkeypatch.setattr("ntcompile.generation.batch_api._WAVE", 3)
    model = tiny_encoder_decoder("t5")
    prompts = [tokens(1, length)[0].tolist() for length in (1, 30, 17, 5)]
    settings = GREEDY | {"max_new_tokens": 20}
    expected = [model.generate(tokens(0, 0).new_tensor([p]), **settings) for p in prompts]
    texts = ntcompile.generate_batch(model, prompts, max_cached_tokens=64, **settings)
    assert texts == [text[0, 1:].tolist() for text in expected]


def test_whispers_own_generate_runs_our_loop(traced, steps, monkeypatch):
    model, features, runs = tiny_encoder_decoder("whisper"), randn(2, 8, 20), []
    encoder = type(model.model.encoder)
    forward = encoder.forward
    monkeypatch.setattr(encoder, "forward", lambda *a, **k: runs.append(0) or forward(*a, **k))
    mask = torch.ones(2, 20, device=DEVICE).tril(12)
    given = {"attention_mask": mask, "max_new_tokens": 8}
    ours = ntcompile.generate(model, features, **given)
    assert len(runs) == 1 and steps
    assert torch.equal(ours, model.generate(features, **given))
    with pytest.warns(FallbackWarning, match="beam search"):
        ntcompile.generate(model, features, **given, num_beams=2)
    assert len(runs) == 3


def test_a_padded_prompt_for_the_decoder(traced):
    model, prompt = tiny_encoder_decoder("whisper"), padded(2)
    given = {f"decoder_{name}": tensor for name, tensor in prompt.items()}
    agree(model, randn(2, 8, 20), **given, **LOGITS, force_unique_generate_call=True)


def test_the_fused_step(reports):
    agree(tiny_encoder_decoder("bart"), **sources(), **LOGITS, max_new_tokens=3)
    assert [compiled.report.fusions["paged_attention"] for compiled in reports] == [4]


def pretrained(kind, name):
    is_cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if DEVICE == "cuda" and huggingface_hub.is_offline_mode() and not is_cached:
        pytest.skip("it downloads a model")
    return kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)


def test_t5_small(traced, steps):
    model = pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    texts = [
        "translate English to German: " + text for text in ("Good night.", "The house is red.")
    ]
    given = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    ours = ntcompile.generate(model, **given, max_new_tokens=12)
    assert torch.equal(ours, model.generate(**given, max_new_tokens=12)) and steps
    assert tokenizer.decode(ours[1], skip_special_tokens=True) == "Das Haus ist rot."


def test_whisper_tiny(traced, steps):
    model = pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    chirp = (torch.linspace(0, 150, 32_000) ** 2).sin().numpy()
    features = extractor(chirp, sampling_rate=16_000, return_tensors="pt").input_features.to(DEVICE)
    for settings in ({"language": "en"}, {"language": "de", "return_timestamps": True}):
        settings |= {"max_new_tokens": 8, "min_new_tokens": 6, "force_unique_generate_call": True}
        ours = ntcompile.generate(model, features, **settings)
        assert torch.equal(ours, model.generate(features, **settings))
    assert len(steps) >= 10
