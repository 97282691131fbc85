"""Models of several kinds, and what is kept for each between requests."""

import gc
import logging
import random
import weakref

import pytest
import torch
from numerics import DEVICE
from tiny_models import tiny_model, tokens
from torch._dynamo.utils import counters

import ntcompile

GREEDY = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": None}


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("gemma3_text", "sdpa"),
        pytest.param("gpt_oss", "eager", marks=pytest.mark.slow),
        pytest.param("mistral", "sdpa", marks=pytest.mark.slow),
        pytest.param("mixtral", "sdpa", marks=pytest.mark.slow),
    ],
)
def test_two_turns_past_any_window(family, attention, reports):
    model, ids = tiny_model(family, attention), tokens(1, 4)
    first = ntcompile.generate(model, ids, **GREEDY, return_dict_in_generate=True)
    assert torch.equal(first.sequences, model.generate(ids, **GREEDY))
    ids, cache = torch.cat([first.sequences, ids], 1), {list(first.keys())[-1]: first[-1]}
    given = GREEDY | {"max_new_tokens": 3}
    assert torch.equal(
        ntcompile.generate(model, ids, **cache, **given), model.generate(ids, **given)
    )
    step, prefill = (compiled.report for compiled in reports)
    assert step.fusions["cache_write"] == prefill.fused["attention"] == 2


@pytest.mark.slow
def test_learned_positions_are_a_limit(reports):
    model, ids = tiny_model("gpt2", max_position_embeddings=12), tokens(2, 3)
    assert torch.equal(ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY))
    longer = GREEDY | {"max_new_tokens": 10}
    with pytest.warns(UserWarning, match="outgrow the model's positions"):
        assert torch.equal(ntcompile.generate(model, ids, **longer), model.generate(ids, **longer))
    assert len(reports) == 2


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "as one graph"),
        ("mamba", {}, "static cache|cache"),
    ],
)
def test_a_model_that_cannot_be_served_is_handed_over(family, changes, reason):
    model, ids = tiny_model(family, None, **changes), tokens(1, 4)
    for _ in range(2):
        with pytest.warns(UserWarning, match=reason):
            assert torch.equal(
                ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY)
            )


def test_compile_once_serve_and_free(reports, caplog):
    on_gpu, draw = DEVICE == "cuda", random.Random(0)
    model, longest = tiny_model("llama", num_hidden_layers=1), 4000
    sizes = [(8, 20), (1, 10), (1, 70)]
    sizes += [(draw.randint(1, 8), draw.randint(10, longest)) for _ in range(197 * on_gpu)]
    counters.clear()
    used = []
    for batch, length in sizes:
        given = {"input_ids": tokens(batch, length), **GREEDY, "max_new_tokens": 4}
        ours = ntcompile.generate(model, **given)
        if len(used) < 10:
            assert torch.equal(ours, model.generate(**given))
        used.append(torch.cuda.memory_allocated() if on_gpu else 0)
    assert counters["stats"]["unique_graphs"] == len(reports) == 4
    assert max(used[len(used) // 2 :]) - max(used[: len(used) // 2]) < 16 << 20
    assert (
        sum(r.levelno == logging.WARNING and "compiling" in r.message for r in caplog.records) == 4
    )
    assert [compiled.report.fusions["linear_gate"] for compiled in reports[2:3]] == [1]

    alive = [weakref.ref(model), weakref.ref(model.lm_head.weight)]
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
