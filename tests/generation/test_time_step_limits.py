"""transformers limits Mamba2's time steps only in a chunk, so a text must be cut where it cuts."""

import copy

import pytest
import torch
import transformers
from fuzz_generation.oracle import assert_same_caches, cache_of
from generating import GREEDY, LOGITS, agree, alone, engine_of, padded
from tiny_models import LIMITED_TIME_STEPS, tiny_model, tokens

import ntcompile
from ntcompile._compat.transformers import CACHE
from ntcompile.errors import FallbackWarning
from ntcompile.generation import engine
from ntcompile.generation.scheduler import Limits

pytestmark = pytest.mark.usefixtures("in_eager")
WITH_CACHE = GREEDY | {"return_dict_in_generate": True}


@pytest.fixture(params=["nemotron_h", "zamba2"])
def model(request):
    return tiny_model(request.param, **LIMITED_TIME_STEPS)


def test_the_cuts_matter(model):
    output = model.generate(tokens(1, 4), **GREEDY, **LOGITS)
    whole = model(output.sequences[:, :-1]).logits[:, -1]
    assert (whole - output.logits[-1]).abs().max() > 1e-2


def test_only_a_model_with_limits_pays(model):
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = [0.0, torch.inf]
    agree(model, tokens(1, 4))
    assert not engine_of(model).interface.depends_on_cuts


@pytest.mark.parametrize("can_pad", [True, False])
def test_prompts_of_one_token_and_of_one_more_than_a_chunk(model, can_pad, steps, monkeypatch):
    if not can_pad:
        monkeypatch.setattr(engine.Request, "may_follow_padding", False)
    monkeypatch.setattr(engine, "_FULL_LIMITS", Limits(tokens=16, rows=4))
    agree(model, **padded(3, 5), **LOGITS)
    agree(model, tokens(1, 17), **LOGITS)
    assert [read for read, _ in steps if read] == [5, 3, 1, 15, 2]
    for size, length in ((1, 3), (3, 7), (17, 35)):
        agree(model, tokens(1, length), **LOGITS, prefill_chunk_size=size)


@pytest.mark.parametrize("count", [0, 1])
def test_a_next_turn_of_few_tokens(model, count):
    first = model.generate(tokens(1, 4), **WITH_CACHE)
    ids = torch.cat([first.sequences, tokens(1, count)], 1)
    ours = ntcompile.generate(model, ids, **WITH_CACHE, **{CACHE: copy.deepcopy(cache_of(first))})
    theirs = model.generate(ids, **WITH_CACHE, **{CACHE: cache_of(first)})
    assert_same_caches(ours, theirs, torch.ones_like(ids))


def test_a_preempted_text_reads_its_own_tokens_in_steps(model, steps, monkeypatch):
    monkeypatch.setattr(engine, "_FULL_LIMITS", Limits(tokens=16, rows=3))
    prompts = [tokens(1, length)[0].tolist() for length in (1, 14, 17, 15)]
    settings = GREEDY | {"max_new_tokens": 24, "repetition_penalty": 1.2}
    texts = ntcompile.generate_batch(model, prompts, max_cached_tokens=80, **settings)
    assert texts == [alone(model, prompt, **settings) for prompt in prompts]
    reads = [read for read, _ in steps if read]
    assert sum(reads) > sum(map(len, prompts)) and set(reads) == {1, 14, 15, 2}


def test_a_text_that_a_criterion_ends_is_read_again(model):
    prompt = padded()
    criteria = transformers.StoppingCriteriaList([transformers.MaxTimeCriteria(1e9)])
    settings = WITH_CACHE | {"stopping_criteria": criteria}
    settings["eos_token_id"] = int(model.generate(**prompt, **GREEDY)[0, 10])
    outputs = ntcompile.generate(model, **prompt, **settings), model.generate(**prompt, **settings)
    assert_same_caches(*outputs, prompt["attention_mask"])


def test_drafts_are_checked_as_steps_would_be(model):
    prompt, settings = padded(), WITH_CACHE | {"max_new_tokens": 24}
    ours = ntcompile.generate(model, **prompt, **settings, assistant_model=copy.deepcopy(model))
    theirs = model.generate(**prompt, **settings)
    assert torch.equal(ours.sequences, theirs.sequences) and engine_of(model).pace.rounds
    assert_same_caches(ours, theirs, prompt["attention_mask"])


def test_no_cache_is_handed_over(model):
    with pytest.warns(FallbackWarning, match="turns the cache off"):
        agree(model, tokens(1, 4), **LOGITS, use_cache=False)


@pytest.mark.slow
def test_with_fused_kernels(model, reports):
    prompt, settings = padded(3, 5), WITH_CACHE | {"max_new_tokens": 3}
    with torch.compiler.set_stance("default"):
        ours = ntcompile.generate(model, **prompt, **settings, prompt_lookup_num_tokens=3)
    theirs = model.generate(**prompt, **settings)
    assert torch.equal(ours.sequences, theirs.sequences) and engine_of(model).pace.rounds
    assert_same_caches(ours, theirs, prompt["attention_mask"])
    assert [compiled.report.fused["selective_scan"] > 0 for compiled in reports].count(True) >= 3
