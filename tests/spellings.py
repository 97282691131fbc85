"""The ways that people write each pattern."""

import math

import torch
import torch.nn.functional as F
from compiled import wide


def _normed(x, eps=1e-3):
    x = wide(x)
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _mean_square(x):
    return wide(x).pow(2).mean(-1, keepdim=True)


RMS_NORMS = {
    "llama": lambda x, w: w * _normed(x).to(x.dtype),
    "cast_last": lambda x, w: (w * _normed(x)).to(x.dtype),
    "wide_weight": lambda x, w: (wide(w) * _normed(x)).to(x.dtype),
    "gemma": lambda x, w: (_normed(x) * (1.0 + wide(w))).to(x.dtype),
    "no_weight": lambda x, w: _normed(x).to(x.dtype),
    "functional": lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
    "swapped": lambda x, w: (torch.rsqrt(1e-3 + _mean_square(x)) * x).to(x.dtype) * w,
    "times_itself": lambda x, w: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3) * w,
    "sum": lambda x, w: x * torch.rsqrt(x.square().sum(-1, True) / x.shape[-1] + 1e-3) * w,
    "divided": lambda x, w: (x / torch.sqrt(_mean_square(x) + 1e-3)).to(x.dtype) * w,
    "power": lambda x, w: (x * torch.pow(_mean_square(x) + 1e-3, -0.5)).to(x.dtype) * w,
    "weight_first": lambda x, w: (w * x * torch.rsqrt(_mean_square(x) + 1e-3)).to(x.dtype),
    "unsqueezed": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-3)[..., None] * w,
}


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def _rotate_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def _turned(a, b, cos, sin):
    cos, sin = cos[..., : a.shape[-1]], sin[..., : a.shape[-1]]
    return [a * cos - b * sin, b * cos + a * sin]


def _pairs(x):
    return x.reshape(*x.shape[:-1], -1, 2)


def _partial(x, cos, sin):
    width = x.shape[-1] // 4 * 2
    turned = x[..., :width] * cos[..., :width] + rotate_half(x[..., :width]) * sin[..., :width]
    return torch.cat([turned, x[..., width:]], -1)


def _complex(x, cos, sin):
    half = x.shape[-1] // 2
    table = torch.complex(wide(cos[..., :half]), wide(sin[..., :half]))
    numbers = torch.view_as_complex(_pairs(wide(x).contiguous()))
    return torch.view_as_real(numbers * table).flatten(-2).to(x.dtype)


def _assigned(x, cos, sin):
    out = torch.empty_like(x)
    out[..., ::2], out[..., 1::2] = _turned(x[..., ::2], x[..., 1::2], cos, sin)
    return out


ROPES = {
    "halves": lambda x, c, s: x * c + rotate_half(x) * s,
    "swapped": lambda x, c, s: s * rotate_half(x) + c * x,
    "upcast": lambda x, c, s: (wide(x) * wide(c) + rotate_half(wide(x)) * wide(s)).to(x.dtype),
    "half_tables": lambda x, c, s: torch.cat(_turned(*x.chunk(2, -1), c, s), -1),
    "neighbours": lambda x, c, s: x * c + _rotate_neighbours(x) * s,
    "stepped": lambda x, c, s: torch.stack(_turned(x[..., ::2], x[..., 1::2], c, s), -1).flatten(
        -2
    ),
    "viewed": lambda x, c, s: torch.stack(_turned(*_pairs(x).unbind(-1), c, s), -1).flatten(-2),
    "neighbours_to_halves": lambda x, c, s: torch.cat(_turned(x[..., ::2], x[..., 1::2], c, s), -1),
    "partial": _partial,
    "complex": _complex,
    "assigned": _assigned,
    "addcmul": lambda x, c, s: torch.addcmul(x * c, rotate_half(x), s),
}


def _clamped(g, u):
    g = g.clamp(max=1.0)
    return (u.clamp(-1.5, 1.5) + 1) * (g * torch.sigmoid(g * 1.702))


def _new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


SILU_GATES = {
    "silu": lambda g, u: F.silu(g) * u,
    "swapped": lambda g, u: u * F.silu(g),
    "sigmoid": lambda g, u: g * torch.sigmoid(g) * u,
    "regrouped": lambda g, u: torch.sigmoid(g) * (u * g),
    "exponential": lambda g, u: g / (1 + torch.exp(-g)) * u,
    "upcast": lambda g, u: (F.silu(wide(g)) * wide(u)).to(g.dtype),
    "clamped": _clamped,
}
GELU_GATES = {
    "erf": lambda g, u: F.gelu(g) * u,
    "tanh": lambda g, u: u * F.gelu(g, approximate="tanh"),
    "spelled_erf": lambda g, u: g * 0.5 * (1 + torch.erf(g / math.sqrt(2))) * u,
    "spelled_tanh": lambda g, u: _new_gelu(g) * u,
}


def causal(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()


def _scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


def _additive(q, k, v):
    bias = torch.where(causal(q, k), q.new_zeros(()), torch.finfo(q.dtype).min)
    return wide(_scores(q, k) + bias).softmax(-1).to(q.dtype) @ v


def _einsum(q, k, v):
    weights = (torch.einsum("bhqd,bhkd->bhqk", q, k) * 0.2).softmax(-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights, v)


def _sinks(q, k, v):
    sinks = v[:1, :, :1, :1].expand(*q.shape[:3], 1)
    return torch.cat([_scores(q, k), sinks], -1).softmax(-1)[..., :-1] @ v


def _by_hand(q, k, v):
    scores = _scores(q, k)
    shares = (scores - scores.amax(-1, keepdim=True)).exp()
    return shares / shares.sum(-1, keepdim=True) @ v


ATTENTIONS = {
    "sdpa": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    "sdpa_causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa_masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, causal(q, k), scale=0.3),
    "matmul": lambda q, k, v: _scores(q, k).softmax(-1) @ v,
    "scaled_first": lambda q, k, v: ((q * 0.3) @ k.mT).softmax(-1) @ v,
    "masked_fill": lambda q, k, v: (
        _scores(q, k).masked_fill(~causal(q, k), -math.inf).softmax(-1) @ v
    ),
    "finite_fill": lambda q, k, v: (
        _scores(q, k).masked_fill(causal(q, k) == 0, -1e4).softmax(-1) @ v
    ),
    "additive": _additive,
    "softcap": lambda q, k, v: (torch.tanh(_scores(q, k) / 2) * 2).softmax(-1) @ v,
    "einsum": _einsum,
    "sinks": _sinks,
    "upcast_scores": lambda q, k, v: _scores(wide(q), wide(k)).softmax(-1).to(v.dtype) @ v,
    "by_hand": _by_hand,
}

COUNTS = {
    "count_nonzero": lambda y: torch.count_nonzero(y, 0),
    "not_equal": lambda y: (y != 0).sum(0),
    "positive": lambda y: (y > 0).sum(0),
    "magnitude": lambda y: (y.abs() > 0).sum(0),
    "bool": lambda y: y.bool().sum(0),
    "cast": lambda y: (y != 0).float().sum(0),
    "dtype": lambda y: (y != 0).sum(0, dtype=torch.int32),
    "density": lambda y: (y != 0).float().mean(0),
    "keepdim": lambda y: (y != 0).sum(0, keepdim=True),
}
PRODUCTS = {
    "bare": lambda a, b, bias: a @ b,
    "linear": lambda a, b, bias: F.linear(a, b.T, bias),
    "relu": lambda a, b, bias: torch.relu(bias + a @ b),
    "clamp": lambda a, b, bias: (a @ b).clamp(min=0),
    "squared": lambda a, b, bias: F.relu(F.linear(a, b.T, bias)).square(),
    "times_itself": lambda a, b, bias: (r := (a @ b).relu()) * r,
}
