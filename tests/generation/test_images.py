"""Vision-language models, on text alone and on images."""

import pytest
import torch
from fuzz_generation.oracle import assert_same_caches
from generating import GREEDY, LOGITS, agree, alone, padded
from tiny_models import IMAGE, VISION, as_processed, tiny_model, tiny_vision_model, tokens

import ntcompile


def prompt_for(family, rows, images):
    prompt = padded(rows, 12)
    prompt["input_ids"].clamp_(max=120)[:images, 5:9] = IMAGE
    return prompt | as_processed(family, prompt["input_ids"])


@pytest.mark.parametrize("family", VISION)
def test_text_alone(family, traced, steps):
    model = tiny_vision_model(family)
    for rows in (2, 3):
        agree(model, **prompt_for(family, rows, images=0), **LOGITS)
    assert sum(read for read, _ in steps) == 2 * (12 + 10) + 8 and len(traced) <= 2
    prompts = [[5, 6, 7], [9] * 20]
    expected = [alone(model, prompt, **GREEDY) for prompt in prompts]
    assert ntcompile.generate_batch(model, prompts, **GREEDY) == expected


@pytest.mark.slow
def test_what_a_call_leaves_on_the_model_compiles_nothing(traced):
    model = tiny_vision_model("qwen3_5")
    for rows in (1, 3, 1):
        agree(model, **prompt_for("qwen3_5", rows, images=0))
        assert model.base_model.rope_deltas.shape == (rows, 1)
    assert len(traced) == 3  # Prefill, and the decode steps for one row and for several.


@pytest.mark.parametrize("family", VISION)
def test_images(family, traced, steps):
    model, prompt = tiny_vision_model(family), prompt_for(family, rows=3, images=2)
    text = agree(model, **prompt, **LOGITS)
    agree(model, **prompt, repetition_penalty=1.5)
    assert set(steps) == {(0, 3)}

    for ends in ([int(text[0, 12]), int(text[1, 14])], text[:, 12].tolist()):
        settings = prompt | GREEDY | {"eos_token_id": ends, "return_dict_in_generate": True}
        ours, theirs = ntcompile.generate(model, **settings), model.generate(**settings)
        assert torch.equal(ours.sequences, theirs.sequences)
        assert_same_caches(ours, theirs, prompt["attention_mask"])


def test_a_prompt_that_is_pages_longer_than_the_window(traced):
    ids = tokens(2, 50).clamp(max=120)
    ids[0, 30:34] = IMAGE
    agree(tiny_vision_model("gemma3"), ids, **as_processed("gemma3", ids), max_new_tokens=20)


def test_the_encoder_runs_once(traced, monkeypatch):
    model, calls = tiny_vision_model("llava"), []
    projector = type(model.model.multi_modal_projector)
    forward = projector.forward
    monkeypatch.setattr(projector, "forward", lambda *a: calls.append(0) or forward(*a))
    ntcompile.generate(model, **prompt_for("llava", rows=1, images=1), **GREEDY)
    assert len(calls) == 1


@pytest.mark.parametrize("value", [0, 1])
def test_token_types_that_matter_are_handed_over(value, traced):
    prompt = padded()
    types = torch.full_like(prompt["input_ids"], value)
    with pytest.warns(UserWarning, match="changes its later steps"):
        agree(tiny_model("gpt2"), **prompt, token_type_ids=types, **LOGITS)


def test_features_that_every_step_reads_are_handed_over(traced):
    model, prompt = tiny_model("gpt2"), padded()
    with pytest.warns(UserWarning, match="at every step"):
        agree(model, **prompt, encoder_attention_mask=torch.ones_like(prompt["input_ids"]).float())
