"""Products of few rows, the neighbours that they take in, and the reasons where they do not."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from spellings import RMS_NORMS

import ntcompile

norm = RMS_NORMS["llama"]
BF16 = {"dtype": torch.bfloat16}


def weights(*shapes):
    return [randn(*shape, scale=shape[-1] ** -0.5, **BF16) for shape in shapes]


def mlp(x, w, gate, up, down):
    normed = norm(x, w)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


MLP_FUSIONS = {"linear": 3, "linear_gate": 1, "linear_norm": 1, "linear_residual": 1}
MLP_SHAPES = (32,), (48, 32), (48, 32), (32, 48)


def test_one_graph_serves_every_count_of_rows():
    backend, parameters = Compiled(inductor=True), weights(*MLP_SHAPES)
    compiled = torch.compile(mlp, backend=backend)
    for batch, tokens in ((2, 3), (4, 8), (5, 9)):
        x = randn(batch, tokens, 32, **BF16)
        for dim in (0, 1):
            torch._dynamo.mark_dynamic(x, dim)
        assert_same_function(lambda _, *rest, x=x: compiled(x, *rest), mlp, x, *parameters)
    assert backend.compiles == 1 and backend.report.fusions == MLP_FUSIONS


@pytest.mark.parametrize(("rows", "runner"), [(40, "ninetoothed"), (200, "library")])
@torch.no_grad()
def test_explain_says_who_runs_the_example(rows, runner):
    x = randn(rows, 32, **BF16)
    torch._dynamo.mark_dynamic(x, 0)
    report = ntcompile.explain(F.linear)(x, *weights((16, 32)))
    assert [o.runner for o in report.coverage if o.name == "ntcompile.gemm"] == [runner]


@pytest.mark.parametrize("rows", [1, 3])
def test_a_clamped_gate_from_alternate_columns(rows):
    def gated(x, both, bias):
        y = F.linear(x, both, bias)
        gate, up = y[..., ::2].clamp(max=0.5), y[..., 1::2].clamp(-0.5, 0.5)
        return (up + 1) * (gate * torch.sigmoid(gate * 1.702))

    compiled = check(gated, randn(rows, 32, **BF16), *weights((96, 32), (96,)))
    assert compiled.report.fusions == {"linear": 1, "linear_gate": 1}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: F.linear(x, w.to(x.dtype)),
        lambda x, w: x @ w.T.to(x.dtype),
        lambda x, w: F.linear(x, w.to(x.dtype)[8:]),
    ],
    ids=["cast", "transposed_first", "sliced_after"],
)
def test_a_weight_that_is_cast_is_read_where_it_lies(product, rows):
    inputs = randn(rows, 32, **BF16), randn(24, 32)
    check(product, *inputs, gone=["aten.mm", "prims.convert_element_type"])


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch.einsum("btk,nk->btn", x, w),
        lambda x, w: torch.einsum("btk,hdk->bthd", x, w.view(4, 8, 32)).flatten(2),
        lambda x, w: F.linear(x.transpose(0, 1), w).transpose(0, 1).contiguous(),
        lambda x, w: torch.bmm(x, w.to(x.dtype).expand(2, -1, -1)),
    ],
    ids=["einsum", "by_heads", "not_viewed_as_rows", "expanded"],
)
def test_a_batched_product_with_one_weight(product):
    inputs = randn(2, 3, 32, **BF16), *weights((32, 32))
    compiled = check(lambda x, w: product(x, w) + x, *inputs, gone=["aten.bmm"])
    assert compiled.report.fusions["linear"] == 1


def test_a_batched_product_with_several_weights_is_no_near_miss():
    compiled = check(torch.bmm, randn(2, 3, 32, **BF16), *weights((2, 32, 32)))
    assert not compiled.report.fusions and not compiled.report.declined


def test_a_residual_in_a_wider_type():
    inputs = randn(2, 32, **BF16), *weights((24, 32)), randn(2, 24)
    compiled = check(lambda x, w, residual: residual + F.linear(x, w), *inputs)
    assert compiled.report.fusions == {"linear": 1, "linear_residual": 1}


def also_returned(x, w, first, second):
    y = F.linear(x, first)
    return y, y + x


def gate_also_returned(x, w, first, second):
    y = F.linear(x, first)
    return y, F.silu(y) * F.linear(x, second)


def norm_in_the_epilogue(x, w, first, second):
    normed = norm(x, w)
    return F.linear(normed, first, normed[0].sin())


NEAR_MISSES = [
    ("linear", "computed in the graph", lambda x, w, a, b: F.linear(x, a * w)),
    ("linear", "scaled", lambda x, w, a, b: torch.addmm(w, x, a.T, alpha=2)),
    ("linear_gate", "used elsewhere", gate_also_returned),
    ("linear_norm", "used elsewhere", norm_in_the_epilogue),
    (
        "linear_norm",
        "a part of each row",
        lambda x, w, a, b: norm(x.view(2, 2, 16), w[:16]).flatten(1) @ a.T,
    ),
    ("linear_residual", "used elsewhere", also_returned),
    ("linear_residual", "shares its launch", lambda x, w, a, b: (x @ a.T + x, x @ b.T)),
    ("linear_residual", "broadcasts", lambda x, w, a, b: x @ a.T + x[:, None]),
]


@pytest.mark.parametrize(("fusion", "reason", "function"), NEAR_MISSES)
def test_a_near_miss_has_a_reason_and_a_line(fusion, reason, function):
    compiled = check(function, randn(2, 32, **BF16), *weights((32,), (32, 32), (32, 32)))
    (declined,) = [d for d in compiled.report.declined if d.pattern == fusion]
    assert reason in declined.reason and not compiled.report.fusions[fusion]
    assert declined.source.startswith((__file__, norm.__code__.co_filename))


def test_a_long_epilogue_is_cut():
    def repeated(x, w):
        return functools.reduce(lambda y, _: y.relu() * -0.5 + 1, range(7), x @ w)

    compiled = check(repeated, randn(2, 32, **BF16), *weights((32, 32)), declined="at most 16")
    assert compiled.report.fusions == {"linear": 1, "linear_epilogue": 16}


def test_gradients_are_a_reason():
    inputs = randn(2, 32, **BF16).requires_grad_(), *weights((32, 32))
    check(F.linear, *inputs, declined="gradients are on")


@pytest.mark.parametrize("fusion", MLP_FUSIONS)
def test_each_fusion_has_a_switch(fusion):
    inputs = randn(2, 32, **BF16), *weights(*MLP_SHAPES)
    compiled = check(mlp, *inputs, declined="ntops.disable", options={"ntops.disable": [fusion]})
    assert not compiled.report.fusions[fusion]


def launches(compiled):
    """Operators other than views."""
    return {o.name: o.calls for o in compiled.report.coverage if o.runner != "view"}


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize(
    "activation",
    [
        F.gelu,
        lambda y: 0.5 * y * (1 + torch.tanh((2 / math.pi) ** 0.5 * (y + 0.044715 * y**3))),
        lambda y: F.relu(y).square(),
    ],
    ids=["gelu", "gelu_by_hand", "squared_relu"],
)
def test_a_gpt2_mlp_with_a_scaled_residual_is_two_launches(activation, rows):
    def block(x, w, b, up, up_bias, down):
        hidden = activation(F.layer_norm(x, (32,), w, b) @ up + up_bias)
        return x + torch.addmm(b, hidden[:, 0], down)[:, None] * 0.22

    inputs = randn(rows, 1, 32, **BF16), *weights((32,), (32,), (32, 48), (48,), (48, 32))
    assert launches(check(block, *inputs, fused={"layer_norm": 1})) == {"ntcompile.gemm": 2}


@pytest.mark.parametrize("rows", [1, 2, 5, 40, 70])
def test_a_norm_after_a_product(rows):
    def block(x, w, first, second):
        total = x + norm(F.linear(x, first), w)
        return F.linear(norm(total, w + 1), second), total * 2

    inputs = randn(rows, 32, **BF16), *weights((32,), (32, 32), (48, 32))
    compiled = check(block, *inputs, fused={"rms_norm": 2})
    assert compiled.report.fusions["sandwich_norm"] == 1 and all(
        call.first for call in compiled.norms
    )
    assert len(compiled.norms) == (rows == 70)


SHARED_NORMS = {
    "returned": lambda x, w, a: (normed := norm(x, w), F.linear(normed, a)),
    "read_before": lambda x, w, a: ((normed := norm(x, w)).sin(), F.linear(normed, a, w * 2)),
    "a_residual": lambda x, w, a: (
        F.linear(normed := F.layer_norm(x, (32,), w, w), a).sin() + normed
    ),
    "transposed": lambda x, w, a: (normed := norm(x.transpose(0, 1), w), F.linear(normed, a)),
    "edited": lambda x, w, a: (F.linear(normed := norm(x, w), a), normed.mul_(2), x.add_(1)),
}


@pytest.mark.parametrize("rows", [(1, 1), (2, 1), (1, 5)], ids=str)
@pytest.mark.parametrize("name", SHARED_NORMS)
def test_a_product_writes_a_norm_that_others_read(name, rows):
    inputs = randn(*rows, 32, **BF16), *weights((32,), (32, 32))
    compiled = check(SHARED_NORMS[name], *inputs, gone=["ntcompile.norm"])
    assert compiled.report.fusions["linear_norm"] == 1


def test_parallel_branches_share_their_launches():
    def block(x, w, q, up, out, down):
        normed = norm(x, w)
        return F.linear(F.linear(normed, q), out) + F.linear(F.gelu(F.linear(normed, up)), down) + x

    inputs = randn(1, 32, **BF16), *weights((32,), (48, 32), (48, 32), (32, 48), (32, 48))
    assert launches(check(block, *inputs)) == {"ntcompile.gemm": 3}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adapters_ride_along(dtype, rows):
    def block(x, w, gate, up, down, *adapters):
        def linear(x, weight, a, b):
            update = F.linear(F.linear(x.to(a.dtype), a), b) * 2.0
            return (F.linear(x, weight) + update).to(x.dtype)

        normed = norm(x, w)
        hidden = F.silu(linear(normed, gate, *adapters[:2])) * linear(normed, up, *adapters[2:4])
        return x + linear(hidden, down, *adapters[4:])

    adapters = [a.to(dtype) for a in weights(*[(4, 32), (48, 4)] * 2, (4, 48), (32, 4))]
    compiled = check(block, randn(rows, 32, **BF16), *weights(*MLP_SHAPES), *adapters)
    assert compiled.report.fusions["linear_lora"] == 3 and launches(compiled) == {
        "ntcompile.gemm": 4
    }


@pytest.mark.parametrize("rows", [1, 5])
def test_an_adapter_with_a_bias(rows):
    def adapted(x, weight, a, b, bias):
        return F.linear(x, weight) + F.linear(F.linear(x, a), b, bias) * 1.5

    inputs = randn(rows, 32, **BF16), *weights((48, 32), (4, 32), (48, 4), (48,))
    assert check(adapted, *inputs).report.fusions == {"linear": 3, "linear_lora": 1}


@pytest.mark.parametrize("rows", [1, 5])
def test_autocast_needs_no_casts(rows):
    @torch.autocast(DEVICE, torch.bfloat16)
    def block(x, w, up, down):
        return x + F.linear(F.relu(F.linear(norm(x, w), up)), down)

    inputs = randn(rows, 32), randn(32), randn(48, 32, scale=0.2), randn(32, 48, scale=0.2)
    assert launches(check(block, *inputs)) == {"ntcompile.gemm": 2}
