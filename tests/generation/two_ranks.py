"""Two ranks, which run the named cases in turn: `two_ranks.py FOLDER CASE...`.

Each rank holds a sharded model to transformers' results on the whole one.
"""

import contextlib
import faulthandler
import functools
import os
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from compiled import Compiled
from fuzz_generation.calls import Recorder
from generating import GREEDY, LOGITS, alone, engine_of, padded
from numerics import DEVICE
from sharding import Replays, assert_fused
from tiny_models import tiny_model, tokens
from transformers.distributed import DistributedConfig

import ntcompile
from ntcompile import backend
from ntcompile._compat.transformers import CACHE
from ntcompile.errors import FallbackWarning
from ntcompile.generation import batch_api, compiled, graphs, runner, saved
from ntcompile.generation.adapters import models
from ntcompile.generation.cache.pools import Pools

FOLDER = Path(sys.argv[1])
HANG_SECONDS = {"cpu": 400, "cuda": 60}
EXPERTS = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32}
SAMPLED = GREEDY | {"do_sample": True, "temperature": 3.0}


def load(family, plan="auto", **overrides):
    """The whole model, and this rank's part of it."""
    torch.manual_seed(0)
    whole, path = tiny_model(family, **overrides), FOLDER / "model"
    whole.save_pretrained(path)
    dist.barrier()
    with mock.patch("torch._C._get_accelerator", lambda: torch.device(DEVICE)):
        config = DistributedConfig(tp_size=2, tp_plan=plan)
        model = type(whole).from_pretrained(path, distributed_config=config)
    assert any(isinstance(weight, dist.tensor.DTensor) for weight in model.parameters())
    return whole, model


llama = functools.cache(functools.partial(load, "llama", tie_word_embeddings=True))


def in_eager(case):
    """The same engine, at a fraction of the time."""

    @functools.wraps(case)
    def run():
        with (
            torch.compiler.set_stance("force_eager"),
            mock.patch("ntcompile.ops.base.runs_on", lambda _: False),
        ):
            case()

    return run


def on(rank, value, otherwise=None):
    return value if dist.get_rank() == rank else otherwise


def patch_on(rank, *arguments):
    return on(rank, mock.patch.object(*arguments), contextlib.nullcontext())


def same(value):
    values = [None, None]
    dist.all_gather_object(values, value.tolist() if torch.is_tensor(value) else value)
    assert values[0] == values[1], values
    return value


def agree(whole, model, only_ours=(), **kwargs):
    torch.manual_seed(0)
    kwargs = GREEDY | padded() | kwargs
    ours, theirs = ntcompile.generate(model, **kwargs | dict(only_ours)), whole.generate(**kwargs)
    if kwargs.get("output_logits"):
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(*(getattr(output, "sequences", output) for output in (ours, theirs)))
    return ours


def prompt(length=9, seed=0):
    torch.manual_seed(seed)
    return tokens(1, length)


def at_call(count, action, function=lambda ids, scores: scores):
    """`function`, which also does something at one of its calls."""
    calls = iter(range(1, 1 << 30))

    def wrapper(*args, **kwargs):
        if next(calls) == count:
            action()
        return function(*args, **kwargs)

    return wrapper


def throw(error):
    return mock.Mock(side_effect=error)


def recorded_steps():
    (whole, model), replays = llama(), Replays()
    text = {"input_ids": prompt(), "attention_mask": None, "max_new_tokens": 4}
    ntcompile.release_cache(model)
    with mock.patch.object(graphs, "recorder_for", replays):
        agree(whole, model, **text)
        assert replays.counts == [2], replays.counts
        # One rank's graph would read the old weight, and the other's is still right.
        if dist.get_rank() == 1:
            model.model.norm.weight.data = model.model.norm.weight.data.clone()
        agree(whole, model, **text)
        assert replays.counts == [2, 2], replays.counts
        # Rank 0 waits within a replay.
        replays.graphs[1].side_effect = on(1, KeyError("oops"))
        with pytest.raises(on(1, KeyError, RuntimeError), match="oops"):
            agree(whole, model, **text)


@contextlib.contextmanager
def fusing():
    def compile_graph(module, inputs, options):
        found.append(Compiled())
        return found[-1](module, inputs, options={"ntops.force": False, **options})

    found = []
    with mock.patch.object(backend, "backend", compile_graph):
        yield found


def fused_steps():
    with fusing() as found:
        recorded_steps()
    prefill, decode = found
    assert_fused(prefill)
    assert_fused(decode)


def traced_steps():
    """It leaves CUDA graphs behind, which must not keep the process from ending."""
    with mock.patch.object(backend, "backend", lambda module, *_, **__: module.forward):
        recorded_steps()
        agree(*llama(), input_ids=prompt(), attention_mask=None)


def fused_experts():
    with fusing() as found:
        agree(*load("qwen3_moe", **EXPERTS), max_new_tokens=2)
    for step in found:
        experts = step.calls["ntcompile.experts"] + step.calls["ntcompile.routed_experts"]
        assert experts == step.report.fused["attention"] == 1, step.calls


def a_graph_that_one_rank_has_saved():
    whole, model = load("llama", num_hidden_layers=1)
    agree(whole, model, max_new_tokens=2)
    ntcompile.release_cache(model)
    runner._compiled.cache_clear()
    with (
        patch_on(0, compiled.CompiledStep, "_trace", throw(AssertionError("it was not saved"))),
        patch_on(1, saved.SavedGraphs, "bind", lambda *_: None),
    ):
        agree(whole, model, max_new_tokens=2)


@in_eager
def requests_of_all_kinds():
    whole, model = llama()
    agree(whole, model, **LOGITS)
    assert engine_of(model).cache.layers[0].parts[0][0] == 1  # One KV head is left.
    repeated = {"input_ids": prompt(3).repeat(1, 4), "attention_mask": None, "max_new_tokens": 12}
    agree(whole, model, {"prompt_lookup_num_tokens": 3}, **repeated)
    assert engine_of(model).pace.rounds

    turn = ntcompile.generate(model, prompt(), **GREEDY, return_dict_in_generate=True)
    ids = torch.cat([turn.sequences, prompt(4, seed=1)], 1)
    agree(whole, model, {CACHE: turn[CACHE]}, input_ids=ids, attention_mask=None)


@in_eager
def generators_that_differ():
    _, model = llama()
    ids, texts = prompt().expand(2, -1), []
    for more in ({}, {}, {"typical_p": 0.9}):  # The host chooses the last one's tokens.
        torch.manual_seed(10 * len(texts) + dist.get_rank())
        streamer = on(0, mock.Mock(put=lambda _: torch.rand(1)))
        texts.append(same(ntcompile.generate(model, ids, **SAMPLED, **more, streamer=streamer)))
    assert not torch.equal(*texts[:2]) and not torch.equal(*texts[0])
    with pytest.warns(FallbackWarning, match="output_hidden_states"):
        same(ntcompile.generate(model, ids, **SAMPLED, output_hidden_states=True))


@in_eager
def callbacks_that_differ():
    whole, model = llama()
    streamer = on(0, Recorder())
    agree(whole, model, {"streamer": streamer})
    ban = [transformers.NoRepeatNGramLogitsProcessor(1)]
    agree(whole, model, {"logits_processor": on(0, ban)}, logits_processor=ban)
    text = ntcompile.generate(model, prompt(), **GREEDY, max_time=on(1, 1e-9, 1e9))
    assert same(text).shape == (1, 10)


@in_eager
def memory_that_differs():
    whole, model = llama()
    prompts = [prompt(length, length)[0].tolist() for length in (40, 3, 30, 25)]
    expected = [alone(whole, own, **GREEDY) for own in prompts]
    ntcompile.release_cache(model)
    few_pages = 6 * sum(models.Served(whole).look_up().cache.page_bytes) // 2
    with (
        patch_on(1, Pools, "affordable_bytes", lambda _: few_pages),
        patch_on(0, batch_api, "_REFRESH_SECONDS", 1e-3),
    ):
        assert ntcompile.generate_batch(model, prompts, **GREEDY) == expected
    assert engine_of(model).runner.pools.capacities <= [6]

    # Between two collectives of a step.
    short = throw(torch.OutOfMemoryError("no memory"))
    with patch_on(1, torch.nn.functional, "silu", at_call(6, short, torch.nn.functional.silu)):
        assert ntcompile.generate_batch(model, prompts, **GREEDY) == expected
    assert short.call_count == on(1, 1, 0)


@in_eager
def what_one_rank_has_kept():
    whole, model = llama()
    if dist.get_rank() == 1:
        ntcompile.release_cache(model)
    agree(whole, model)
    with patch_on(0, models.cache, "load", lambda _: None):
        models._MEMORIES.clear()
        agree(whole, model)


@in_eager
def bits_that_differ():
    def forward(*arguments, **keywords):
        logits = original(*arguments, **keywords)
        return logits.roll(1, -1) if next(steps) % 3 == 2 else logits

    whole, model = llama()
    agree(whole, model)
    kind = type(engine_of(model).interface)
    original, steps = kind.forward, iter(range(1 << 30))
    with patch_on(1, kind, "forward", forward):
        agree(whole, model)


@in_eager
def one_rank_that_cannot_be_served():
    whole, model = llama()
    hook = on(1, model.model.norm.register_forward_hook, mock.Mock())(lambda *_: None)
    with pytest.warns(FallbackWarning, match=r"hooks \(on rank 1\)"):
        agree(whole, model)
    hook.remove()
    agree(whole, model)


@in_eager
def calls_that_differ():
    whole, model = llama()
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in inputs"):
        ntcompile.generate(model, prompt(seed=dist.get_rank()), **GREEDY)
    with pytest.raises(ValueError, match="differ in prompts"):
        ntcompile.generate_batch(model, [[3, on(1, 999, 4)]], **GREEDY)
    ids = prompt()
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda _: ntcompile.generate(model, ids, **GREEDY), range(3)))
    assert all(torch.equal(text, whole.generate(ids, **GREEDY)) for text in texts)


@in_eager
def a_rank_that_raises():
    whole, model = llama()
    ids, silu = prompt(), torch.nn.functional.silu
    agree(whole, model)
    with pytest.raises(on(0, KeyError, RuntimeError), match=on(0, "oops", "rank 0 failed.*oops")):
        failing = on(0, [at_call(3, throw(KeyError("oops")))])
        ntcompile.generate(model, ids, **GREEDY, logits_processor=failing)
    # Between two collectives: first of a step, and then of the probe.
    for error, message in ((KeyboardInterrupt, "rank 1 failed"), (KeyError, "rank 1 stopped")):
        agree(whole, model)
        if error is KeyError:
            models._MEMORIES.clear()
        with (
            patch_on(1, torch.nn.functional, "silu", at_call(4, throw(error), silu)),
            pytest.raises((RuntimeError, KeyboardInterrupt), match=on(0, message)),
        ):
            ntcompile.generate(model, ids, **GREEDY)
    agree(whole, model)


@in_eager
def experts():
    agree(*load("mixtral"), **LOGITS)


@in_eager
def other_families():
    for family in ("qwen3", "gemma3_text", "phi3", "qwen2", "deepseek_v3", "qwen3_5_text"):
        print(family, flush=True)
        agree(*load(family), **LOGITS, max_new_tokens=10)
    agree(*load("llama", attention_bias=True, mlp_bias=True, intermediate_size=97), **LOGITS)


@in_eager
def changes_to_the_model():
    def change(own):
        return Recorder(lambda count: count == 2 and own.model.layers[0].mlp.up_proj.weight.neg_())

    whole, model = load("llama")
    ours = ntcompile.generate(model, prompt(), **GREEDY, streamer=change(model))
    assert torch.equal(ours, whole.generate(prompt(), **GREEDY, streamer=change(whole)))
    # A long prompt's pages are kept, and only one rank's checksum tells that they are stale.
    whole, model = load("llama", max_position_embeddings=2048)
    long = {"input_ids": prompt(1100), "attention_mask": None}
    for _ in range(2):
        with mock.patch.object(runner.Runner, "model_identity", checksum_of(model)):
            agree(whole, model, **long)
        with torch.no_grad():
            whole.model.layers[0].mlp.up_proj.weight[48:].neg_()
            model.model.layers[0].mlp.up_proj.weight.to_local().mul_(on(1, -1, 1))


def checksum_of(model):
    return lambda *_: model.model.layers[0].mlp.up_proj.weight.to_local().sum().item()


@in_eager
def random_requests():
    """A fuzzer: each request meets some trouble, on one rank."""
    whole, model = load("mistral")
    for seed in range(20):
        draw, silu = random.Random(seed), torch.nn.functional.silu
        torch.manual_seed(seed)
        rank, ours = draw.randrange(2), {}
        settings = padded(draw.randint(1, 3), draw.randint(5, 40))
        settings |= {
            "max_new_tokens": draw.randint(1, 12),
            "eos_token_id": draw.sample(range(128), 9),
        }
        settings |= draw.choice([{}, LOGITS, {"repetition_penalty": 1.5}, {"min_new_tokens": 1}])
        if draw.random() < 0.3:
            ours["prompt_lookup_num_tokens"] = draw.randint(1, 4)
        callbacks = {
            "streamer": Recorder(),
            "max_time": 1e9,
            "logits_processor": [at_call(0, None)],
        }
        ours |= on(rank, dict(draw.sample(list(callbacks.items()), draw.randrange(3))), {})
        print(f"seed {seed}\n", end="")
        if draw.random() < 0.2:
            on(rank, ntcompile.release_cache, mock.Mock())(model)
        agree(whole, model, ours, **settings)
        short = at_call(draw.randint(1, 12), throw(torch.OutOfMemoryError("no memory")), silu)
        with patch_on(rank, runner.Runner, "launch", launching_with(short)):
            agree(whole, model, ours, **settings)


def launching_with(silu, launch=runner.Runner.launch):
    def patched(*arguments):
        with mock.patch.object(torch.nn.functional, "silu", silu):
            return launch(*arguments)

    return patched


@in_eager
def a_rank_that_is_killed():
    """It comes last."""
    whole, model = llama()
    agree(whole, model)
    kill, silu = lambda: os.kill(os.getpid(), signal.SIGKILL), torch.nn.functional.silu
    with patch_on(1, torch.nn.functional, "silu", at_call(4, kill, silu)):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="rank 1 has ended"):
                ntcompile.generate(model, prompt(), **GREEDY)


def start_rank_one():
    """Gives zero in that rank. On a CPU, the two share the time of the imports."""
    if DEVICE == "cpu":
        return os.fork()
    if "IS_RANK_ONE" in os.environ:
        return 0
    command = [sys.executable, *sys.argv]
    return os.posix_spawn(sys.executable, command, os.environ | {"IS_RANK_ONE": "1"})


def main(cases):
    child = start_rank_one()
    rank = int(child == 0)
    # NCCL lets ranks share a GPU if they are on different hosts.
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2", NCCL_HOSTID=f"host{rank}")
    name = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(name, f"file://{FOLDER}/store", world_size=2, rank=rank)
    warnings.simplefilter("error", FallbackWarning)
    for case in cases:
        faulthandler.dump_traceback_later(HANG_SECONDS[DEVICE], exit=True)
        globals()[case]()
        print(
            f"rank {rank} passed {case}\n",
            end="",
            flush=True,
        )
    dist.destroy_process_group()
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code == (-signal.SIGKILL if a_rank_that_is_killed.__name__ in cases else 0), code


if __name__ == "__main__":
    main(sys.argv[2:])
