"""With the identity for its values, an attention returns its weights, and so shows its mask."""

import pytest
import torch
import torch.nn.functional as F
from compile_kernels import GPUS
from compiled import Compiled
from numerics import DEVICE, assert_within_promise, in_float64, randn
from torch.utils.checkpoint import checkpoint

from ntcompile.lowerings.attention import library
from ntcompile.ops.attention.dropout import WORD_RANGE, is_kept, threshold
from ntcompile.passes import ranking
from ntcompile.runtime import preview

ONE = {"attention": 1}
RATE, KEYS = 0.3, 80


def by_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=RATE, enable_gqa=True)


def spelled_out(q, k, v):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return F.dropout((q @ k.mT * 0.25).softmax(-1), RATE) @ v


def checkpointed(q, k, v):
    return checkpoint(lambda *x: by_sdpa(*x).neg().neg(), q, k, v, use_reentrant=False)


def operands(dtype=torch.float32):
    identity = torch.eye(KEYS, device=DEVICE, dtype=dtype).repeat(2, 1, 1, 1)
    tensors = randn(2, 2, 70, 16, dtype=dtype), randn(2, 1, KEYS, 16, dtype=dtype), identity
    return [tensor.requires_grad_() for tensor in tensors]


def assert_gradients_follow_the_mask(function, dtype=torch.float32):
    inputs, upstream = operands(dtype), randn(2, 2, 70, KEYS, dtype=dtype)

    def results(attend, inputs):
        output = attend(*inputs)
        output.backward(upstream.to(output.dtype))
        return [output, *(x.grad for x in inputs)]

    def with_that_mask(q, k, v):
        return ((q @ k.mT * 0.25).softmax(-1) * kept / (1 - RATE)) @ v

    actual = results(function, inputs)
    kept = actual[0] != 0
    assert kept.float().mean().item() == pytest.approx(1 - RATE, abs=0.015)
    eager = results(with_that_mask, [x.detach().requires_grad_() for x in inputs])
    for compared in zip(actual, eager, results(with_that_mask, list(map(in_float64, inputs)))):
        assert_within_promise(*compared)


@pytest.mark.parametrize(
    ("function", "dtype", "inductor", "dynamic"),
    [
        pytest.param(by_sdpa, torch.float32, False, True, marks=pytest.mark.slow),
        (by_sdpa, torch.bfloat16, False, False),
        (spelled_out, torch.float32, False, False),
        pytest.param(spelled_out, torch.bfloat16, True, False, marks=pytest.mark.slow),
        (checkpointed, torch.float32, True, False),
    ],
)
def test_the_backward_has_the_mask_of_the_forward(function, dtype, inductor, dynamic):
    backend = Compiled(inductor)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    assert_gradients_follow_the_mask(compiled, dtype)
    assert backend.report.fused == ONE, backend.reasons
    assert not backend.calls["aten.bmm"] and not backend.calls["aten.rand"]


@pytest.mark.slow
def test_a_reentrant_checkpoint_around_the_compiled_function():
    backend = Compiled(inductor=True)
    compiled = torch.compile(by_sdpa, backend=backend)
    assert_gradients_follow_the_mask(lambda *x: checkpoint(compiled, *x, use_reentrant=True))
    assert backend.report.fused == {"attention": 2}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def mask_of_each_run(block, *trained):
    """Those of a reentrant checkpoint's two runs. The second shows in the values' gradient."""
    q, k = (randn(2, 2, 12, 16, scale=0.3) for _ in range(2))
    identity = torch.eye(12, device=DEVICE).repeat(2, 2, 1, 1)
    v = identity.clone().requires_grad_()
    output = checkpoint(block, q.requires_grad_(), k, v, *trained, use_reentrant=True)
    output.backward(identity)
    assert 0.5 < (output != 0).float().mean() < 0.9
    return output != 0, v.grad.mT != 0


@pytest.mark.parametrize(
    ("scores", "dynamic"),
    [
        (lambda q, k, number: q @ k.mT * number, True),
        (lambda q, k, number: Doubled.apply(q @ k.mT) + F.dropout(number.expand(12)), False),
    ],
    ids=["trained_scale", "trained_bias_with_its_own_draw"],
)
def test_an_attention_that_is_fused_only_without_gradients_draws_one_mask(scores, dynamic):
    def attend(q, k, v, number):
        return F.dropout(scores(q, k, number).softmax(-1), RATE) @ v

    backend, number = Compiled(inductor=True), torch.full((), 0.5, device=DEVICE)
    compiled = torch.compile(attend, backend=backend, dynamic=dynamic)
    assert torch.equal(*mask_of_each_run(compiled, number.requires_grad_()))
    assert backend.compiles == 2 and backend.report.fused == ONE, backend.reasons


def test_a_bias_that_needs_a_gradient_only_in_the_second_run():
    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, RATE)

    compiled = torch.compile(attend, backend=(backend := Compiled()))
    table = randn(12, 12).requires_grad_()
    assert torch.equal(*mask_of_each_run(lambda q, k, v: compiled(q, k, v, table * 2)))
    assert not backend.report.fused and "a mask that may be trained" in backend.reasons


@torch.no_grad()
def test_a_buffer_is_no_trained_bias():
    class Biased(torch.nn.Module):
        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q[:, :1], k, v, self.bias, RATE)

    model = Biased()
    model.register_buffer("bias", randn(70, KEYS))
    torch.compile(model, backend=(backend := Compiled()))(*operands())
    assert backend.report.fused == ONE, backend.reasons


@pytest.mark.parametrize(
    ("lengths", "reason"),
    [
        ((24, 200), "is faster"),
        ((200, 24), "is faster"),
        ((24, 8), "the host"),
        ((8, 24), "the host"),
    ],
)
@torch.no_grad()
def test_a_length_gets_the_same_kernel_whichever_came_first(lengths, reason, monkeypatch):
    monkeypatch.setattr(library, "_FEW_SCORES", 1000)
    for module in (preview, ranking):
        monkeypatch.setattr(module, "device_info", lambda device: GPUS[90])
    backend, options = Compiled(), {"ntops.force": False}
    compiled = torch.compile(by_sdpa, backend=backend, dynamic=True, options=options)
    for length in lengths:
        compiled(*(randn(1, 2, length, 16) for _ in range(3)))
    assert backend.report.fused == ONE and reason in backend.reasons


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_it_follows_the_seed(mode):
    backend = Compiled(inductor=True)
    compiled, inputs = torch.compile(by_sdpa, backend=backend, mode=mode), operands()

    def masks(seed):
        torch.manual_seed(seed)
        with torch.no_grad():
            return torch.stack([compiled(*inputs) != 0 for _ in range(2)])

    other, first, again = masks(2), masks(1), masks(1)
    assert backend.report.fused == ONE and torch.equal(first, again)
    assert not torch.equal(first, other) and not torch.equal(*first)


def test_neighbours_and_the_corners_of_a_rectangle_are_independent():
    queries, keys = torch.randint(*WORD_RANGE, (2, 2000), dtype=torch.int32)
    signs = is_kept(queries[:, None], keys, threshold(0.5)).float() * 2 - 1
    across = signs[:, ::2] * signs[:, 1::2]
    for sample in (signs, across, signs[::2] * signs[1::2], across[::2] * across[1::2]):
        assert sample.mean().abs() < 4 * sample.numel() ** -0.5


def with_bias(q, k, v):
    return F.scaled_dot_product_attention(q[:, :1], k, v, v[:, :, :70] * 2, dropout_p=RATE)


def mask_returned(q, k, v):
    weights = (q[:, :1] @ k.mT).softmax(-1)
    kept = torch.rand(weights.shape, device=DEVICE) > RATE
    return (kept * weights * (1 / (1 - RATE))) @ v, kept


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (by_sdpa, {"fallback_random": True}, "eager's own dropout"),
        (with_bias, {}, "a mask that may be trained"),
        (mask_returned, {}, "mask is also used elsewhere"),
        (lambda q, k, v: F.dropout2d((q[:, :1] @ k.mT).softmax(-1)) @ v, {}, "attention weights"),
    ],
    ids=["fallback_random", "trained_bias", "mask_returned", "whole_heads"],
)
def test_declined(function, options, reason):
    backend = Compiled()
    with torch.no_grad():
        torch.compile(function, backend=backend, options=options)(*operands())
    assert not backend.report.fused and reason in backend.reasons
