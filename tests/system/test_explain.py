import functools
import inspect
import json

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled
from numerics import DEVICE, randn
from processes import run
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ntcompile


def model(x, w):
    y = F.rms_norm(x, (16,), eps=1e-6)
    wrong_way = y * torch.rsqrt(y.square().mean(0, keepdim=True) + 1e-6)
    return (F.silu(wrong_way) * y).sin().sin() @ w.sin().T


def inputs():
    return randn(40, 16), randn(8, 16)


def test_report():
    report = ntcompile.explain(model)(*inputs())
    assert report.fused == {"rms_norm": 1, "silu_mul": 1}
    (miss,) = report.declined
    line = inspect.getsourcelines(model)[1] + 2
    assert (miss.pattern, miss.source) == ("rms_norm", f"{__file__}:{line}")
    assert miss.reason in str(report) and "last dimension" in miss.reason

    coverage = json.loads(report.to_json())["coverage"]
    assert coverage[0] == {"name": "aten.sin", "calls": 3, "runner": "inductor"}
    runners = {row["name"]: row["runner"] for row in coverage}
    expected = {
        "aten.mm": "library",
        "ntcompile.gated_activation": "ninetoothed",
        "aten.permute": "view",
    }
    assert runners.items() >= expected.items()


def test_same_with_warm_caches_and_leaves_compiled_functions_alone():
    compiled, arguments = torch.compile(model, backend="ntops"), inputs()
    compiled(*arguments)
    reports = [ntcompile.explain(function)(*arguments) for function in (model, compiled) * 5]
    assert all(report == reports[0] for report in reports) and reports[0].fused
    graphs = counters["stats"]["unique_graphs"]
    compiled(*arguments)
    assert counters["stats"]["unique_graphs"] == graphs


def test_graph_breaks_add_up():
    def broken(x):
        y = F.rms_norm(x, (16,))
        torch._dynamo.graph_break()
        return F.rms_norm(y + 1, (16,))

    for _ in range(2):
        assert ntcompile.explain(broken)(randn(4, 16)).fused == {"rms_norm": 2}


class Layer(torch.nn.Module):
    def forward(self, x):
        return x.sin() if x.sum() > 0 else x.cos()


LAYERS = Layer(), Layer()


def layers_in_a_loop(x):
    for layer in LAYERS:
        x = layer(x)
    return x


def breaks_in_a_loop(x):
    for _ in range(2):
        print(end="")
    return x.sin()


@pytest.mark.parametrize(
    ("function", "culprit", "offset", "reason"),
    [
        (layers_in_a_loop, Layer.forward, 1, "branching"),
        (breaks_in_a_loop, breaks_in_a_loop, 2, "print"),
    ],
)
def test_a_graph_break_is_reported_once_with_its_line(function, culprit, offset, reason):
    for _ in range(2):
        report = ntcompile.explain(function)(randn(4))
        (found,) = report.declined
        line = f"{__file__}:{inspect.getsourcelines(culprit)[1] + offset}"
        assert (found.pattern, found.source) == ("graph break", line) and line in str(report)
        assert reason in found.reason


def test_a_training_report_does_not_advise_turning_gradients_off():
    report = ntcompile.explain(torch.nn.LayerNorm(32).to(DEVICE))(randn(4, 32))
    assert "gradients are on" in str(report) and "no_grad" not in str(report)


def test_a_size_stays_dynamic_across_a_graph_break():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return F.silu(y) * x

    x = randn(4, 32)
    torch._dynamo.mark_dynamic(x, 0)
    assert ntcompile.explain(broken, options={"ntops.force": True})(x).fused == {"silu_mul": 1}


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_selectively_checkpointed_block_may_take_a_gradient():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def block(x):
        return torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)[0]

    def function(x):
        slope = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
        results.append(slope)
        return F.silu(slope) * x

    x, results = randn(4, 32).requires_grad_(), []
    report = ntcompile.explain(function, options={"ntops.force": True})(x)
    assert report.fused == {"silu_mul": 1}
    torch.testing.assert_close(results, [(2 * x).sin()])


def test_another_backend_is_refused():
    with pytest.raises(ValueError, match="not on 'eager'"):
        ntcompile.explain(model, backend="eager")


def test_graphs_and_kernels_are_dumped_and_traced(tmp_path):
    script = """
import sys, torch
x = torch.ones(4, 8, device="cuda" if torch.cuda.is_available() else "cpu")
norm = lambda x: torch.nn.functional.rms_norm(x, (8,))
torch.compile(norm, backend="ntops", options={"ntops.dump": sys.argv[1]})(x)
"""
    run("-c", script, tmp_path / "dump", TORCH_TRACE=tmp_path / "trace")
    dumped = {file.stem[:-9]: file.read_text() for file in (tmp_path / "dump").iterdir()}
    assert "rsqrt" in dumped["ntops_graph_before"]
    assert "ntcompile.norm" in dumped["ntops_graph_after"]
    assert "def ntops_rms_norm" in dumped["ntops_rms_norm"]
    trace = "".join(file.read_text() for file in (tmp_path / "trace").glob("*.log"))
    assert all(f'"name": "{name}"' in trace for name in dumped)


def test_a_default_argument_is_as_dynamic_as_it_is_when_compiled():
    def norm(x, power=2):
        return x * torch.rsqrt(x.pow(power).mean(-1, keepdim=True) + 1e-3)

    class Norm(torch.nn.Module):
        forward = staticmethod(norm)

    for model in (norm, Norm()):
        for dynamic in (False, True):
            torch._dynamo.reset()
            torch.compile(model, backend=(backend := Compiled()), dynamic=dynamic)(randn(3, 40))
            report = ntcompile.explain(model, dynamic=dynamic)(randn(3, 40))
            assert report.fused == backend.report.fused == ({} if dynamic else {"rms_norm": 1})
