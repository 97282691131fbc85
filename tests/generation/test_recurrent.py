"""Models whose layers keep a state for each text, in which no step can be undone."""

import pytest
import torch
import transformers
from fuzz_generation.oracle import assert_same_caches, cache_of
from generating import GREEDY, LOGITS, agree, alone, engine_of, padded
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile._compat.transformers import CACHE
from ntcompile.generation import engine, scheduler
from ntcompile.generation.scheduler import Limits


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


FAMILIES = ["qwen3_5_text", "lfm2", "nemotron_h", *slow("falcon_h1")]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_and_its_next_turn(family, traced, steps):
    model, prompt = tiny_model(family), padded()
    text = agree(model, **prompt, **LOGITS)
    assert steps[:4] == [(9, 1), (7, 1), (5, 1), (0, 3)] and len(traced) == 2

    # One row ends early, and the others' last step runs past their end.
    ends = [int(text[0, 10]), int(text[1, 12]), int(text[2, 12])]
    settings = GREEDY | {"eos_token_id": ends, "return_dict_in_generate": True}
    outputs = ntcompile.generate(model, **prompt, **settings), model.generate(**prompt, **settings)
    assert_same_caches(*outputs, prompt["attention_mask"])

    question = padded(length=6)
    ids = torch.cat([outputs[0].sequences, question["input_ids"]], 1)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, ids.shape[1] - 15), value=1)
    mask = torch.cat([mask, question["attention_mask"]], 1)
    settings = GREEDY | LOGITS | {"attention_mask": mask}
    ours = ntcompile.generate(model, ids, **settings, **{CACHE: cache_of(outputs[0])})
    theirs = model.generate(ids, **settings, **{CACHE: cache_of(outputs[1])})
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert_same_caches(ours, theirs, mask)


def test_a_step_past_the_end_touches_no_state(traced, steps):
    model, ids = tiny_model("lfm2"), tokens(1, 5)
    settings = GREEDY | {"return_dict_in_generate": True}
    settings["eos_token_id"] = int(model.generate(ids, **GREEDY)[0, 7])
    outputs = ntcompile.generate(model, ids, **settings), model.generate(ids, **settings)
    assert_same_caches(*outputs, torch.ones_like(ids))
    assert steps == [(5, 1)] + [(0, 1)] * (outputs[0].sequences.shape[1] - 5)


@pytest.mark.parametrize("family", ["mamba", *slow("mamba2")])
def test_no_attention_at_all(family, traced):
    model, prompt = tiny_model(family, None), padded()
    settings = prompt | GREEDY | LOGITS
    outputs = ntcompile.generate(model, **settings), model.generate(**settings)
    torch.testing.assert_close(*(output.logits for output in outputs), atol=1e-4, rtol=1e-4)
    assert_same_caches(*outputs, prompt["attention_mask"])
    prompts = [[5], [9] * 20]
    expected = [alone(model, prompt, **GREEDY) for prompt in prompts]
    assert ntcompile.generate_batch(model, prompts, **GREEDY) == expected


def test_texts_come_and_go_and_are_preempted(traced, steps, monkeypatch):
    monkeypatch.setattr(engine, "_FULL_LIMITS", Limits(tokens=16, rows=3))
    model = tiny_model("qwen3_5_text")
    prompts = [tokens(1, length)[0].tolist() for length in (1, 14, 33, 15, 2, 17)]
    settings = GREEDY | {"max_new_tokens": 20}
    texts = ntcompile.generate_batch(model, prompts, max_cached_tokens=80, **settings)
    assert texts == [alone(model, prompt, **settings) for prompt in prompts]
    assert sum(read for read, _ in steps) > sum(map(len, prompts))
    assert all(len(pool) <= 5 for pool in engine_of(model).runner.pools.states)


@pytest.mark.parametrize("family", ["lfm2", *slow("qwen3_5_text")])
def test_prompts_of_many_lengths_share_a_recording(family, traced):
    model, settings = tiny_model(family), GREEDY | {"max_new_tokens": 1}
    prompts = [tokens(1, length)[0].tolist() for length in (257, 290, 319, 320)]
    for _ in range(2):  # At first the pool grows, which discards the recordings.
        texts = ntcompile.generate_batch(model, prompts, **settings)
        assert texts == [alone(model, prompt, **settings) for prompt in prompts]
    entries = engine_of(model).runner.graphs._entries
    ((_, sizes, _), entry), *others = entries.items()
    assert sizes[0] == 320 and entry.replay and not others


@pytest.mark.parametrize("family", ["lfm2", *slow("qwen3_5_text", "nemotron_h", "falcon_h1")])
def test_many_prompts_are_read_as_rows(family, traced, steps):
    model, settings = tiny_model(family), GREEDY | {"max_new_tokens": 3}
    lengths = [130, 2, 250, 9, 256, 192, 300, *range(20, 29)]
    prompts = [tokens(1, length)[0].tolist() for length in lengths]
    texts = ntcompile.generate_batch(model, prompts, **settings)
    assert texts == [alone(model, prompt, **settings) for prompt in prompts]
    assert steps[:4] == [(130 + 192, 2), (227, 11), (250 + 256, 2), (300, 1)]
    assert sum("prompts" in graph.code for graph in traced) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_rows_of_prompts_are_fused(family, reports, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "_LEAST_TEXTS_FOR_ROWS", 2)
    model = tiny_model(family)
    for rows, length in ((3, 21), (2, 70)):
        agree(model, **padded(rows, length), **LOGITS, max_new_tokens=2)
    lone, _, several = (compiled.report for compiled in reports)
    assert steps[0] == (21 + 19 + 17, 3) and several.fused == lone.fused
    assert several.fusions["state_in_place"] == 2 and several.fusions["paged_attention"] == 1


def test_a_bias_that_would_let_padding_into_a_state(traced):
    """It is still zero when the model is probed."""
    model = tiny_model("lfm2", conv_bias=True)
    biases = [p for name, p in model.named_parameters() if name.endswith("in_proj.bias")]
    for value in (0.0, 1.0):
        for bias in biases:
            torch.nn.init.constant_(bias, value)
        agree(model, tokens(1, 5), **LOGITS)
    assert biases and not engine_of(model).interface.pads_prompts


def test_padding_that_is_not_finite_reaches_no_text(traced):
    model, ids = tiny_model("qwen3_5_text", tie_word_embeddings=False), tokens(2, 5).clamp(min=1)
    agree(model, ids)
    assert engine_of(model).interface.pads_prompts
    torch.nn.init.constant_(model.model.embed_tokens.weight[0], torch.nan)
    agree(model, ids, suppress_tokens=[0])
    agree(model, ids, suppress_tokens=[0], **LOGITS)


def test_a_streamer_changes_the_model(traced):
    class Streamer(transformers.generation.BaseStreamer):
        def put(self, _):
            with torch.no_grad():
                model.model.layers[0].linear_attn.in_proj_qkv.weight.neg_()

        def end(self):
            self.put(None)  # An even count of changes leaves the model as it was.

    model = tiny_model("qwen3_5_text")
    agree(model, tokens(2, 5), streamer=Streamer())


@pytest.mark.parametrize("rows", [*slow(1), 3])
def test_the_fused_step(rows):
    model = tiny_model("qwen3_5_text")
    agree(model, **padded(rows), **LOGITS, max_new_tokens=4)
    assert not engine_of(model).runner.is_eager


def test_right_padding_is_handed_over(traced):
    prompt = {name: tensor.flip(1) for name, tensor in padded().items()}
    with pytest.warns(UserWarning, match="padded on the right"):
        agree(tiny_model("lfm2"), **prompt)
