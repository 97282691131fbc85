"""Python floats that Dynamo makes inputs: never stale, and never a graph for each value."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function
from numerics import randn
from torch._dynamo.symbolic_convert import TensorifyState
from torch.utils.checkpoint import checkpoint

VALUES = (2.0, 4.0, 0.5, 16.0)


def qkv(trained=False):
    return [randn(1, 2, 8, 16).requires_grad_(trained) for _ in range(3)]


def tempered(q, k, v, t):
    return (q @ k.mT / t).softmax(-1) @ v


def cosine(q, k, v, scale):
    cosines = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    return (cosines * scale - scale).softmax(-1) @ v


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def sloped(gate, up, slope):
    return gate * torch.sigmoid(gate * slope) * up


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("function", "inputs", "pattern"),
    [
        (tempered, qkv, "attention"),
        (tempered, lambda: qkv(trained=True), "attention"),
        (rms, lambda: qkv()[:1], "rms_norm"),
        (cosine, qkv, None),
        (sloped, lambda: qkv()[:2], None),
    ],
    ids=["temperature", "trained", "eps", "cosine", "slope"],
)
def test_an_argument_that_changes_takes_as_many_graphs_as_under_inductor(
    function, inputs, pattern, dynamic
):
    compiled = torch.compile(function, backend=(backend := Compiled()), dynamic=dynamic)
    for number in VALUES:
        assert_same_function(compiled, function, *inputs(), number)
    assert backend.compiles == (1 if dynamic else 2)
    if pattern is not None:
        assert backend.report.fused == {pattern: backend.compiles}


class Capped(torch.nn.Module):
    cap = 2.0

    def forward(self, q, k, v):
        return (torch.tanh(q @ k.mT / self.cap) * self.cap).softmax(-1) @ v


def test_a_setting_is_a_constant_until_it_changes():
    model, backend = Capped(), Compiled()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for model.cap in VALUES:
        assert_same_function(compiled, model, *qkv())
    assert backend.compiles == 2 and backend.report.fused == {"attention": 1}
    assert "dynamic factor" in backend.reasons


class Normed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, model):
        context.eps = model.eps
        return rms(x, model.eps)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.eps, None


class InABlock(torch.nn.Module):
    eps = 1.0

    def norm(self, x):
        return rms(x, self.eps)

    def checkpointed(self, x):
        return checkpoint(self.norm, x, use_reentrant=False)

    def nested(self, x):
        return checkpoint(self.checkpointed, x.sin(), use_reentrant=False)

    def and_outside(self, x):
        return self.checkpointed(self.norm(x).sin())

    def function(self, x):
        return Normed.apply(x, self)


@pytest.mark.parametrize(
    ("method", "norms"), [("checkpointed", 1), ("nested", 1), ("and_outside", 2), ("function", 1)]
)
def test_a_setting_that_a_subgraph_reads_is_a_constant_until_it_changes(method, norms):
    model, backend = InABlock(), Compiled()
    function = getattr(model, method)
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for model.eps in VALUES:
        assert_same_function(compiled, function, randn(4, 16).requires_grad_())
    assert backend.compiles == 2 and backend.report.fused == {"rms_norm": 2 * norms}


def test_a_constant_is_forgotten_after_its_graph():
    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.eps = 1e-3

        def forward(self, x):
            return rms(x, self.eps)

    backend = Compiled()
    torch.compile(Norm(), backend=backend, dynamic=True)(randn(4, 16))
    assert backend.calls["ntcompile.norm"] == 1 and TensorifyState.empty()


def test_a_cached_graph_keeps_no_stale_float():
    def power(x, exponent):
        return (x.abs() + exponent) ** exponent

    for _ in range(2):  # The second time, from the caches.
        torch._dynamo.reset()
        compiled = torch.compile(power, backend="ntops")
        for exponent in (0.3, 0.6, 0.9, 1.2):
            assert_same_function(compiled, power, randn(4), exponent)
