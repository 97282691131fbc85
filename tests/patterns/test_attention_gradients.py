"""Attention in training: spelled out, and with operands that change."""

import math

import pytest
import torch
from compiled import check
from numerics import DEVICE, randn
from spellings import ATTENTIONS

ONE = {"attention": 1}
LACKING = "a gradient that the kernel lacks"


def qkv(dtype=torch.float32, trained=(True, True, True)):
    tensors = (randn(2, 2, length, 16, dtype=dtype) for length in (7, 11, 11))
    return [x.requires_grad_(wanted) for x, wanted in zip(tensors, trained)]


@pytest.mark.parametrize(
    ("spelling", "dtype", "dynamic"),
    [
        ("matmul", torch.float32, True),
        ("scaled_first", torch.bfloat16, False),
        ("masked_fill", torch.bfloat16, True),
        ("additive", torch.float32, False),
        ("einsum", torch.float32, False),
        ("upcast_scores", torch.bfloat16, False),
        ("softcap", torch.float32, False),
        ("softcap", torch.bfloat16, True),
        ("sinks", torch.float32, True),
    ],
)
def test_spelling(spelling, dtype, dynamic):
    compiled = check(ATTENTIONS[spelling], *qkv(dtype), fused=ONE, dynamic=dynamic)
    assert compiled.calls["ntcompile.attention_backward"] == 1 and not compiled.calls["aten.bmm"]


@pytest.mark.parametrize("only", range(3))
def test_one_operand_is_trained(only):
    inputs = qkv(trained=[place == only for place in range(3)])
    check(ATTENTIONS["matmul"], *inputs, fused=ONE, gone=["aten.bmm"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shifted", [False, True])
def test_trained_sinks(dtype, shifted):
    def attend(q, k, v, sinks):
        logits = torch.cat([q @ k.mT * 0.25, sinks.view(1, -1, 1, 1).expand(2, -1, 7, -1)], -1)
        if shifted:
            logits = logits - logits.max(-1, keepdim=True).values
        return logits.softmax(-1)[..., :-1] @ v

    sinks = randn(2, dtype=dtype).requires_grad_()
    check(attend, *qkv(dtype), sinks, fused=ONE, gone=["aten.bmm"])


@pytest.mark.slow
def test_left_padding_with_grouped_heads_under_checkpointing():
    def attend(q, k, v, visible):
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min).to(q.dtype)
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return ((q @ k.mT * 0.25 + bias).softmax(-1) @ v).sin()

    def block(*inputs):
        return torch.utils.checkpoint.checkpoint(attend, *inputs, use_reentrant=False)

    visible = torch.ones(2, 1, 140, 140, dtype=torch.bool, device=DEVICE).tril()
    visible[0, :, :, :70] = False
    inputs = (randn(2, heads, 140, 16).requires_grad_() for heads in (2, 1, 1))
    check(block, *inputs, visible, fused=ONE, gone=["aten.bmm"], inductor=True)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


class StraightThroughTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: ScaleGradient.apply(q @ k.mT).softmax(-1) @ v,
        lambda q, k, v: ScaleGradient.apply((q @ k.mT).softmax(-1)) @ v,
        lambda q, k, v: (q @ k.mT + v[..., 0][:, :, None]).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(q[..., :1] > 0, -1e35).softmax(-1) @ v,
        lambda q, k, v: (ScaleGradient.apply((q @ k.mT).tanh()) * 2).softmax(-1) @ v,
        lambda q, k, v: StraightThroughTanh.apply(q @ k.mT).softmax(-1) @ v,
    ],
    ids=["scores", "weights", "trained_bias", "finite_fill", "after_the_cap", "straight_through"],
)
def test_another_backward_is_declined(function):
    check(function, *qkv(), fused={}, declined=LACKING)


def test_detached_weights_pass_no_gradient_on():
    def attend(q, k, v):
        return (q @ k.mT / math.sqrt(5)).softmax(-1).detach() @ v + q + k.sum()

    check(attend, *qkv(), fused=ONE)


@pytest.mark.parametrize("spelled_out", [False, True])
@pytest.mark.parametrize("bias", ["copied", "selected", "counted"])
def test_operands_that_the_forward_then_overwrites(spelled_out, bias):
    def attend(q, k, v, table, length):
        visible = table > 0 if bias == "selected" else torch.arange(140, device=DEVICE) < length
        mask = table.clone() if bias == "copied" else torch.where(visible, 0, -math.inf).to(q.dtype)
        keys, values, mask = k.repeat_interleave(2, 1), v.clone(), mask.expand(7, 140)
        if spelled_out:
            output = (q @ keys.mT * 0.25 + mask).softmax(-1) @ values
        else:
            output = torch.nn.functional.scaled_dot_product_attention(q, keys, values, mask)
        for tensor in (k, v, table, length):
            tensor.mul_(-2)
        return output

    q, k, v = randn(1, 2, 7, 16).requires_grad_(), randn(1, 1, 140, 16), randn(1, 2, 140, 16)
    check(attend, q, k, v, randn(7, 140), torch.tensor(20, device=DEVICE), fused=ONE)


def test_a_nested_compile_region():
    @torch.compiler.nested_compile_region
    def block(x):
        return x + torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    check(lambda x: block(block(x)), randn(2, 2, 9, 16).requires_grad_(), fused=ONE, inductor=True)


def test_two_attentions_share_their_operands():
    def attend(q, k, v):
        q, k, v = (x.flatten(0, 1) for x in (q, k.mT, v))
        return [(q.bmm(k) * scale).softmax(-1).bmm(v) for scale in (0.3, 0.1)]

    check(attend, *qkv(), fused={"attention": 2}, gone=["aten.bmm"])
