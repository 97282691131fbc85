"""Recurrences as people write them, and their inputs."""

import torch
import torch.nn.functional as F
from compiled import wide
from numerics import randn


def delta_inputs(*leading, dtype=torch.float32, keys=16, values=8):
    """A query, a key, a value, a decay's logarithm and a rate for [batch, (tokens,) heads]."""
    query, key = (randn(*leading, keys, dtype=dtype, scale=keys**-0.5) for _ in "qk")
    gates = -randn(*leading).abs() / 8, randn(*leading, dtype=dtype).sigmoid()
    state = randn(leading[0], leading[-1], keys, values)
    return query, key, randn(*leading, values, dtype=dtype), *gates, state


def scan_inputs(tokens, dtype=torch.float32, heads=4, groups=2):
    x, (b, c) = (
        randn(2, tokens, heads, 8, dtype=dtype),
        randn(2, 2, tokens, groups, 16, dtype=dtype),
    )
    steps, speeds = randn(2, tokens, heads, dtype=dtype), -randn(heads).abs()
    return x, steps, speeds, b, c, randn(heads, dtype=dtype), randn(2, heads, 8, 16)


def delta_step(q, k, v, g, beta, state):
    state = state * g.exp()[..., None, None]
    update = (v - (state * k[..., None]).sum(-2)) * beta[..., None]
    state = state + k[..., None] * update[..., None, :]
    return (state * q[..., None]).sum(-2), state


def by_token(q, k, v, g, beta, state, step=delta_step):
    q, k = (F.normalize(wide(x), dim=-1) for x in (q, k))
    outputs = []
    for t in range(q.shape[1]):
        operands = (wide(x[:, t]) for x in (q, k, v, g, beta))
        output, state = step(*operands, state)
        outputs.append(output * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1).to(v.dtype), state


def by_chunk(q, k, v, g, beta, state, size=16):
    """With the heads before the tokens, and a last chunk that may be short."""
    output = torch.empty_like(v)
    for start in range(0, q.shape[2], size):
        stop = min(start + size, q.shape[2])
        qs, ks, vs, gs, rates = (wide(x[:, :, start:stop]) for x in (q, k, v, g, beta))
        logs = gs.cumsum(-1)[..., None]
        decays = (logs - logs.mT).tril().exp().tril()
        system = (rates[..., None] * ks @ ks.mT * decays).tril(-1)
        alone = rates[..., None] * (vs - logs.exp() * ks @ state)
        written = torch.linalg.solve_triangular(system, alone, upper=False, unitriangular=True)
        output[:, :, start:stop] = logs.exp() * qs @ state + (qs @ ks.mT * decays) @ written
        last = logs[:, :, -1:]
        state = state * last.exp() + (ks * (last - logs).exp()).mT @ written
    return output, state


def scan(x, dt, A, B, C, D, state):
    dt = F.softplus(wide(dt)).clamp(min=0.4)
    B, C = (wide(y).repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (B, C))
    outputs = []
    for t in range(x.shape[1]):
        written = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], wide(x[:, t]), B[:, t])
        state = (dt[:, t] * A).exp()[..., None, None] * state + written
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1).to(x.dtype), state
