"""Models of several kinds, and what is kept for each between requests."""

import copy
import gc
import random
import weakref

import pytest
import torch
from generating import agree, engine_of
from numerics import DEVICE
from tiny_models import tiny_model, tokens
from torch._dynamo.utils import counters

import ntcompile
from ntcompile.generation import graphs
from ntcompile.generation.adapters.probe import probe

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
    for name in ("paged_attention", "cache_write"):
        assert [compiled.report.fusions[name] for compiled in reports] == [2, 2]


@pytest.mark.slow
def test_learned_positions_are_a_limit(reports):
    model, ids = tiny_model("gpt2", max_position_embeddings=12), tokens(2, 3)
    assert torch.equal(ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY))
    longer = GREEDY | {"max_new_tokens": 10}
    with pytest.warns(UserWarning, match="outgrow the model's positions"):
        assert torch.equal(ntcompile.generate(model, ids, **longer), model.generate(ids, **longer))
    assert len(reports) == 2


def test_a_model_that_cannot_be_served_is_handed_over():
    model, ids = tiny_model("openai-gpt", None), tokens(1, 4)
    for _ in range(2):
        with pytest.warns(UserWarning, match="its own way"):
            assert torch.equal(
                ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY)
            )


def test_compile_once_serve_and_free(reports, stand_in, caplog):
    model, draw = tiny_model("llama", num_hidden_layers=1), random.Random(0)
    sizes = [(8, 20), (1, 10), (1, 70)]
    sizes += [(draw.randint(1, 8), draw.randint(10, 4000)) for _ in range(7 * (DEVICE == "cuda"))]
    counters.clear()
    for batch, length in sizes:
        agree(model, tokens(batch, length), max_new_tokens=4)
    assert counters["stats"]["unique_graphs"] == len(reports) == 3
    assert DEVICE == "cuda" or stand_in.replays > stand_in.recordings > 0
    assert sum("compiling" in r.message for r in caplog.records if r.name == "ntcompile") == 3
    assert [compiled.report.fusions["linear_gate"] for compiled in reports[1:]] == [1, 1]

    agree(copy.deepcopy(model), tokens(2, 5))
    assert len(reports) == 3
    alive = [weakref.ref(model), weakref.ref(model.lm_head.weight), weakref.ref(engine_of(model))]
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3


def _held_bytes():
    gc.collect()
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    storages = (
        x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
def test_smaller_requests_take_no_more_memory(traced, monkeypatch):
    model, draw = tiny_model("llama", num_hidden_layers=1, vocab_size=20_000), random.Random(0)
    if DEVICE == "cpu":  # The stand-in keeps what a CUDA graph's pool would share.
        monkeypatch.setattr(graphs, "recorder_for", lambda _: None)
    given = GREEDY | {"max_new_tokens": 3, "repetition_penalty": 1.2}
    ntcompile.generate(model, tokens(32, 60), **given)
    before = _held_bytes()
    for _ in range(100 if DEVICE == "cuda" else 12):
        ntcompile.generate(model, tokens(draw.randint(2, 32), draw.randint(1, 60)), **given)
    assert _held_bytes() - before < 1 << 20


def test_a_model_that_amplifies_rounding_is_served_in_the_fastest_way():
    sizes = {"num_hidden_layers": 24, "head_dim": 64, "query_pre_attn_scalar": 1}
    model = tiny_model("gemma3_text", dtype=torch.bfloat16, **sizes, layer_types=None)
    interface = probe(model, model.device)
    assert interface.is_packed and interface.reads_prompts
