"""Convolutions and one token of a recurrence, and the fusions around them."""

import pytest
import torch
import torch.nn.functional as F
from compiled import check, wide
from numerics import DEVICE, randn
from recurrences import delta_inputs, delta_step

DELTA, SCAN, CONV = "gated_delta_rule", "selective_scan", "causal_conv"


def with_einsum(q, k, v, g, beta, state):
    k = F.normalize(k, dim=-1)
    decay = g.exp()[..., None, None]
    held = torch.einsum("bhk,bhkv->bhv", k, state)[..., None, :]
    state = decay * state + (beta[..., None] * k)[..., None] * (v[..., None, :] - decay * held)
    return torch.einsum("bhk,bhkv->bhv", q / 4, state), state


def transposed(q, k, v, g, beta, state):
    state = state.mT * g.exp()[..., None, None]
    row, rate = k[..., None, :], beta[..., None, None]
    state = state - rate * (state @ row.mT) @ row + rate * v[..., None] @ row
    return state @ q[..., None], state


def unerased(q, k, v, g, beta, state):
    state = torch.addcmul(state * g.sigmoid()[..., None, None], k[..., None], v[..., None, :])
    return (q[..., None, :] @ state).squeeze(-2) + beta[..., None] * v, state


@pytest.mark.parametrize(
    ("function", "name"), [(with_einsum, DELTA), (transposed, DELTA), (unerased, SCAN)]
)
def test_spellings(function, name):
    gone = ["aten.bmm", "aten.sum", "aten.exp", "aten.mul"]
    check(function, *delta_inputs(2, 3), fused={name: 1}, gone=gone)


def decays_each_row(q, k, v, g, beta, state):
    return delta_step(q, k, v, g, beta, state * k.sigmoid()[..., None])


def erases_under_the_query(q, k, v, g, beta, state):
    state = state + k[..., None] * (v - (state * q[..., None]).sum(-2))[..., None, :]
    return (state * q[..., None]).sum(-2), state


def clamps_its_update(q, k, v, g, beta, state):
    update = (v - (state * k[..., None]).sum(-2)).clamp(-1, 1)
    state = state + k[..., None] * update[..., None, :]
    return (state * q[..., None]).sum(-2), state


@pytest.mark.parametrize(
    ("function", "reason"),
    [(decays_each_row, "differs within a head"), (erases_under_the_query, "what it erases")],
)
def test_look_alikes(function, reason):
    check(function, *delta_inputs(2, 3), fused={}, declined=reason)


def test_a_clamp_stays():
    backend = check(clamps_its_update, *delta_inputs(2, 3), fused={SCAN: 1})
    assert backend.calls["aten.clamp_max"] == 1


def test_an_empty_batch_is_left_to_inductor():
    check(delta_step, *delta_inputs(0, 3), fused={})


def test_training_is_left_to_inductor():
    inputs = (x.requires_grad_() for x in delta_inputs(2, 3))
    check(delta_step, *inputs, fused={}, declined="gradients are on")


def padded(x, weight, _):
    return F.conv1d(x, weight[:, None], padding=3, groups=6)[..., : x.shape[2]]


def padded_first(x, weight, _):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], weight[:, 0], groups=6).mT)


def continued(x, weight, state):
    history = torch.cat([state[..., 1:], x], -1)
    return F.gelu(F.conv1d(history, weight[:, None], groups=6)), history[..., -4:].clone()


def summed(x, weight, state):
    state.copy_(window := torch.cat([state[..., 1:], x[..., :1]], -1))
    return F.silu((window * weight).sum(-1) + weight[:, 0])


def rolled(x, weight, state):
    state.copy_(torch.roll(state, -1, -1))
    state[:, :, -1] = x[..., 0]
    return torch.sum(state * weight, dim=-1)


@pytest.mark.parametrize("function", [padded, padded_first, continued, summed, rolled])
def test_convolutions(function):
    inputs = randn(2, 6, 11), randn(6, 4), randn(2, 6, 4)
    backend = check(function, *inputs, fused={CONV: 1}, gone=["aten.cat", "aten.convolution"])
    assert backend.report.fusions["state_in_place"] == (function in (summed, rolled))


def test_convolutions_that_look_ahead_stay():
    def centred(x, weight):
        conv = F.conv1d(x, weight, padding=2, groups=6)
        return conv[..., : x.shape[2]], F.conv1d(x, weight, padding=6, dilation=2, groups=6)[
            ..., :11
        ]

    check(centred, randn(2, 6, 11), randn(6, 1, 4), fused={})


def layer(x, weight, g, gate, norm, conv_pool, pool, read, write):
    """Two heads share a query and a key, and all share the norm."""
    history = torch.cat([conv_pool[read], x[..., None]], -1)
    conv_pool[write] = history[..., 1:]
    q, k, v = F.silu(F.conv1d(history, weight, groups=64))[..., 0].split([16, 16, 32], -1)
    q, k = (wide(y).view(-1, 2, 8).repeat_interleave(2, 1) for y in (q, k))
    k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + 1e-6)
    values = wide(v).view(-1, 4, 8)
    output, state = delta_step(q, k, values, -F.softplus(wide(g)), wide(g).sigmoid(), pool[read])
    pool[write] = state
    return F.rms_norm(output.flatten(1) * F.silu(wide(gate)), (32,), wide(norm), 1e-5).to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [(torch.bfloat16, False), pytest.param(torch.float32, True, marks=pytest.mark.slow)],
)
def test_a_step_is_one_launch_even_if_rows_change_places(dtype, dynamic):
    shapes = (3, 64), (64, 1, 4), (3, 4), (3, 32), (32,), (5, 64, 3)
    inputs = [*(randn(*shape, dtype=dtype) for shape in shapes), randn(5, 4, 8, 8)]
    rows = [torch.tensor(rows, device=DEVICE) for rows in ([1, 2, -1], [2, 4, 1])]
    for tensor in (inputs[0], *inputs[2:4], *rows) * dynamic:
        torch._dynamo.mark_dynamic(tensor, 0)
    backend = check(layer, *inputs, *rows, inductor=dynamic)
    launched = {o.name for o in backend.report.coverage if o.runner != "view"}
    assert launched == {"ntcompile.filtered_recurrence_in_place", "aten.full"}, backend.reasons


def test_a_state_that_is_also_returned_is_not_updated_in_place():
    def step(pool, rows, *operands):
        output, pool[rows] = results = delta_step(*operands, pool[rows])
        return output, results[1]

    *operands, _ = delta_inputs(2, 3)
    rows = torch.tensor([3, 1], device=DEVICE)
    check(step, randn(4, 3, 16, 8), rows, *operands, fused={DELTA: 1}, declined="used elsewhere")
