"""The torch.compile protocol: finding the backend, modes, options and fallbacks."""

import contextlib
import warnings

import pytest
import torch
import torch._inductor.config
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from processes import run
from spellings import ATTENTIONS, RMS_NORMS, SILU_GATES
from torch._dynamo.utils import counters

from ntcompile.ops import Normalize
from ntcompile.runtime.kernel import Kernel

FUSED = {"rms_norm": 1, "attention": 1, "silu_mul": 1}


def block(x, w):
    x = RMS_NORMS["llama"](x, w)
    return SILU_GATES["silu"](ATTENTIONS["sdpa_causal"](x, x, x), x)


def inputs(length=9):
    return randn(1, 2, length, 16, dtype=torch.bfloat16), randn(16, dtype=torch.bfloat16)


def test_found_without_an_import_and_warns_once_where_it_cannot_run(tmp_path):
    script = """
import torch, torch._dynamo, torch._inductor.config
settings = lambda: (torch._inductor.config.save_config(), torch._dynamo.config.save_config())
before, x = settings(), torch.ones(4, 8)
for function in (lambda x: x.view(-1), lambda x: x @ x.T):
    assert torch.equal(torch.compile(function, backend="ntops")(x), function(x))
import ntcompile
report = ntcompile.explain(torch.nn.RMSNorm(8))(x)
assert not report.fused and "do not run on cpu" in report.declined[0].reason
assert settings() == before
"""
    _, errors = run("-c", script, cwd=tmp_path, TRITON_INTERPRET=None)
    assert errors.count("UserWarning: ntcompile leaves graphs on cpu") == 1


def test_a_graph_that_is_left_to_inductor_reaches_it_unedited(monkeypatch):
    def attend(q, k, v):
        return (q @ k.mT).sin().softmax(-1) @ v

    def note(graph):
        seen.append([(node.target, node.kwargs) for node in graph.nodes])

    seen, inputs = [], [randn(2, 3, 5, 8) for _ in range(3)]
    monkeypatch.setattr("ntcompile.backend.runs_on", lambda device: False)
    for backend in ("inductor", "ntops"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ntcompile leaves graphs")
            torch.compile(attend, backend=backend, options={"post_grad_custom_pre_pass": note})(
                *inputs
            )
    theirs, ours = seen
    assert ours == theirs


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"freezing": True}},
        {"options": {"implicit_fallbacks": False}, "dynamic": True},
        {"options": {"cpp_wrapper": True}},
    ],
    ids=str,
)
def test_inductors_modes_and_options(settings):
    check(block, *inputs(), fused=FUSED, inductor=True, **settings)


def test_lite_mode_runs_no_graph_passes_and_still_runs_our_sdpa():
    assert (
        check(block, *inputs(), fused={}, inductor=True, mode="lite").calls["ntcompile.sdpa"] == 1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"ntops.fast": True}}, "ntops.disable, ntops.force, ntops.verify"),
        ({"options": {"ntops.disable": "rope"}}, "takes a list of any of attention"),
        ({"options": {"ntops.disable": ["ropes"]}}, "takes a list of any of attention"),
        ({"options": {"ntops.force": "yes"}}, "True or False"),
        ({"options": {"ntops.max_num_configs": 0}}, "a positive integer"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(block, backend="ntops", **settings)(*inputs())


def test_a_users_own_pass_still_runs():
    seen = []
    options = {"joint_custom_pre_pass": lambda graph: seen.append(len(graph.nodes))}
    compiled = torch.compile(block, backend=(backend := Compiled()), options=options)
    compiled(*inputs())
    assert len(seen) == 1 and backend.report.fused == FUSED


@torch.no_grad()
def test_coordinate_descent_tunes_inductors_kernels_and_leaves_our_products():
    def note(_):
        seen.append(torch._inductor.config.coordinate_descent_tuning)

    seen, backend = [], Compiled(inductor=True)
    options = {"coordinate_descent_tuning": True, "post_grad_custom_pre_pass": note}
    compiled = torch.compile(lambda x, w: x @ w.T, backend=backend, options=options)
    compiled(randn(1, 64, dtype=torch.bfloat16), randn(64, 64, dtype=torch.bfloat16))
    assert seen == [True] and backend.calls["ntcompile.gemm"] == 1


@pytest.mark.parametrize("missing", ["ninetoothed", "triton"])
def test_missing_dependency(missing):
    script = f"import sys; sys.modules['{missing}'] = None; import ntcompile.backend"
    _, errors = run("-c", script, code=1)
    assert errors.splitlines()[-1].startswith(f"ImportError: ntcompile needs {missing}")


@torch.no_grad()
def test_growing_lengths_cause_few_graphs_and_few_kernels(monkeypatch):
    def graphs(backend, run):
        torch._dynamo.reset()
        counters.clear()
        compiled = torch.compile(block, backend=backend)
        for length in range(17, 81):
            run(compiled, *inputs(length))
        return counters["stats"]["unique_graphs"]

    built, arranged = [], Kernel.arranged
    monkeypatch.setattr(Kernel, "arranged", lambda *a: built.append(a) or arranged(*a))
    backend = Compiled(inductor=True)
    ours = graphs(backend, lambda compiled, *args: assert_same_function(compiled, block, *args))
    assert ours <= graphs("inductor", lambda compiled, *args: compiled(*args))
    assert backend.report.fused == dict.fromkeys(FUSED, ours)
    assert len(built) <= 8


def test_planned_calls_skip_the_dispatcher_but_not_a_lazy_negation(monkeypatch):
    norm = RMS_NORMS["llama"]
    compiled, z, w = torch.compile(norm, backend="ntops"), randn(4, 64) * (1 + 2j), randn(64)
    compiled(z.imag, w)
    with monkeypatch.context() as patch:
        patch.setattr(Normalize, "overload", None)
        torch.testing.assert_close(compiled(z.imag, w), norm(z.imag, w))
    torch.testing.assert_close(compiled(z.conj().imag, w), norm(-z.imag, w))


def test_an_input_is_written_after_the_kernel_that_reads_its_old_values():
    def attend(q, k, v, visible, zero):
        keys, values = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        v[..., :1].zero_()
        bias = torch.where(visible, zero, torch.finfo().min)
        return torch.nn.functional.scaled_dot_product_attention(q, keys, values, bias)

    q, k, v = randn(2, 2, 5, 16), randn(2, 1, 11, 16), randn(2, 1, 11, 16)
    visible = torch.ones(5, 11, dtype=torch.bool, device=DEVICE).tril()
    check(attend, q, k, v, visible, q.new_zeros(()), fused={"attention": 1}, inductor=True)


@pytest.mark.filterwarnings("ignore:ntcompile leaves graphs")
@pytest.mark.parametrize("is_left_to_inductor", [False, True])
def test_an_indexed_write_comes_after_the_copy_that_it_writes_to(is_left_to_inductor, monkeypatch):
    def update(states, rows, k, v):
        state = (k[..., None] * v[:, :, None]).exp()
        total = state.sum(2)
        return states.index_put((rows,), state), total, state

    if is_left_to_inductor:
        monkeypatch.setattr("ntcompile.backend.runs_on", lambda device: False)
    states, k, v = randn(3, 2, 16, 16), randn(1, 2, 16) / 4, randn(1, 2, 16) / 4
    args = states, torch.tensor([1], device=DEVICE), k, v
    with contextlib.suppress(Exception):  # Its result may be wrong, and it is cached.
        torch.compile(update)(*args)
    torch.testing.assert_close(torch.compile(update, backend="ntops")(*args), update(*args))
