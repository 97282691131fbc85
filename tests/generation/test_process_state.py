"""What the caller has set for the process, or for a block, changes no result."""

import contextlib

import pytest
import torch
from numerics import DEVICE
from processes import ROOT, run
from tiny_models import tiny_model, tokens
from torch.compiler import set_stance
from torch.utils.flop_counter import FlopCounterMode

import ntcompile

GREEDY = {"do_sample": False, "max_new_tokens": 4, "eos_token_id": None}
SCORES = GREEDY | {"return_dict_in_generate": True, "output_scores": True}


@pytest.fixture
def model():
    return tiny_model("llama", num_hidden_layers=1)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("context", "compiles"),
    [
        pytest.param(lambda: set_stance("force_eager"), False, id="force_eager"),
        pytest.param(lambda: set_stance(force_backend="eager"), False, id="force_backend"),
        pytest.param(lambda: set_stance("eager_then_compile"), True, id="eager_then_compile"),
    ],
)
def test_dynamo_may_bypass_the_backend(context, compiles, model, reports):
    ids = tokens(1, 5)
    with context():
        ours = ntcompile.generate(model, ids, **GREEDY)
    assert torch.equal(ours, model.generate(ids, **GREEDY))
    assert bool(reports) == compiles


@pytest.mark.parametrize(
    "context",
    [lambda: torch._dynamo.config.patch(disable=True), lambda: FlopCounterMode(display=False)],
    ids=["disable", "dispatch_mode"],
)
def test_where_dynamo_does_not_run_the_request_is_handed_over(context, model):
    ids = tokens(1, 5)
    with context(), pytest.warns(UserWarning, match="Dynamo is disabled") as caught:
        ours = ntcompile.generate(model, ids, **GREEDY)
    assert torch.equal(ours, model.generate(ids, **GREEDY))
    assert __file__ in [warning.filename for warning in caught]


def test_a_caller_that_is_compiled(model, reports):
    ids = tokens(1, 5)
    caller = torch.compile(lambda: ntcompile.generate(model, ids, **GREEDY), backend="eager")
    assert torch.equal(caller(), model.generate(ids, **GREEDY))
    assert len(reports) == 2


def test_under_autocast_keys_and_values_differ_in_type(model, reports):
    ids = tokens(1, 5)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = ntcompile.generate(model, ids, **SCORES)
        theirs = model(ours.sequences[:, :-1]).logits[0, 4:].float()
    exact = model(ours.sequences[:, :-1]).logits[0, 4:]
    assert (torch.cat(ours.scores) - exact).abs().max() <= 2 * (theirs - exact).abs().max()
    assert [compiled.report.fused["attention"] for compiled in reports] == [1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_scores_are_float32_whatever_the_default(dtype, model):
    ids = tokens(1, 5)
    with default_dtype(dtype), set_stance("force_eager"):
        ours = ntcompile.generate(model, ids, **SCORES)
        torch.testing.assert_close(ours.scores, model.generate(ids, **SCORES).scores)


def test_switching_autocast_compiles_nothing_again(model, traced):
    for enabled in (False, True, False, True):
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            ntcompile.generate(model, tokens(1, 5), **GREEDY)
    assert len(traced) == 4


IN_A_THREAD_AND_AFTER_IT = """
import sys, threading, torch, ntcompile, ntcompile.backend
from tiny_models import tiny_model, tokens

ntcompile.backend.backend = lambda module, inputs, options: module.forward
model = tiny_model("llama", num_hidden_layers=1)
serve = lambda rows: print(*ntcompile.generate(model, tokens(rows, 3), max_new_tokens=1).shape)
if sys.argv[1:]:  # The main thread serves a request, but traces nothing.
    with torch.compiler.set_stance("force_eager"):
        ntcompile.generate(model, tokens(1, 3), max_new_tokens=1)
thread = threading.Thread(target=serve, args=(1,))
thread.start(), thread.join(), serve(2)
"""


@pytest.mark.parametrize("before", [[], ["eager"]], ids=["first_request", "after_one_in_eager"])
def test_the_first_compile_may_be_in_a_thread_that_ends(before):
    printed, _ = run("-c", IN_A_THREAD_AND_AFTER_IT, *before, cwd=ROOT / "tests")
    assert printed.split() == ["1", "4", "2", "4"]
