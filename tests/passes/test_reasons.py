"""A near miss is never silent, and its reason is true."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled
from numerics import randn

CHANGES = "changes from call to call"


def mean_square(x, power=2):
    return x.pow(power).mean(-1, keepdim=True)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def update(x, w):
    return x @ w[:4].T @ w[:, :4].T


@torch.no_grad()
def reasons(pattern, function, *numbers, **options):
    """`function` takes a few rows, a square weight and the numbers."""
    inputs = randn(3, 32), torch.nn.Parameter(randn(32, 32, scale=0.2)), *numbers
    compiled = torch.compile(function, backend=(backend := Compiled()), **options)
    torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
    assert not backend.report.fused[pattern]
    return [miss.reason for miss in backend.report.declined if miss.pattern == pattern]


@pytest.mark.parametrize(
    ("pattern", "function", "number"),
    [
        ("rms_norm", lambda x, w, n: x * torch.rsqrt(mean_square(x, n) + 1), 2),
        ("rms_norm", lambda x, w, n: x * (mean_square(x) + 1) ** (-1 / n), 2),
        ("layer_norm", lambda x, w, n: (c := centred(x)) / mean_square(c, n).sqrt() + w[0], 2),
        ("silu_mul", lambda x, w, n: x * torch.sigmoid(x * n) * x.cos(), 1.7),
        ("matmul_nnz", lambda x, w, n: ((x @ w).relu() ** n).count_nonzero(0), 2),
        ("linear_epilogue", lambda x, w, n: x @ w * n, 0.3),
        ("linear_lora", lambda x, w, n: x @ w + update(x, w) * n, 0.3),
    ],
)
def test_a_number_that_may_change_is_named(pattern, function, number):
    (reason,) = reasons(pattern, function, number, dynamic=True)
    assert CHANGES in reason


NEAR_MISSES = [
    ("rms_norm", "exponent", lambda x, w: x * mean_square(x.abs(), w[0, 0].abs()).rsqrt()),
    ("rms_norm", "more than one added eps", lambda x, w: x / mean_square(x).clamp(min=1).sqrt()),
    ("rms_norm", "outside the root", lambda x, w: x / (mean_square(x).sqrt() + 1)),
    ("rms_norm", "scaled by a number", lambda x, w: x * (2 * mean_square(x).rsqrt())),
    ("layer_norm", "outside the root", lambda x, w: centred(x) / (x.std(-1, False, True) + 1)),
    ("layer_norm", "a correction of 2", lambda x, w: x / x.std(-1, correction=2, keepdim=True)),
    ("silu_mul", "its curve", lambda x, w: x * torch.sigmoid(x * w[0]) * x.cos()),
    ("silu_mul", "more factors", lambda x, w: F.silu(x) * 2 * x.cos()),
    ("gelu_mul", "its curve", lambda x, w: 0.5 * x * (1 + torch.tanh(0.8 * x)) * x.cos()),
    ("linear_norm", "eps", lambda x, w: x * (mean_square(x) + w[0, 0].abs()).rsqrt() @ w),
    ("linear_epilogue", "divides it", lambda x, w: x @ w / w[0].exp()),
    ("linear_epilogue", "not a graph input", lambda x, w: x @ w * w[0].exp()),
    ("linear_lora", "a quarter", lambda x, w: x @ w + x @ w[:16].T @ w[:, :16].T),
    ("linear_lora", "a constant scale", lambda x, w: x @ w + update(x, w) * w[0]),
    ("linear_lora", "a plain sum", lambda x, w: x @ w - update(x, w)),
]


@pytest.mark.parametrize(("pattern", "expected", "function"), NEAR_MISSES)
def test_a_near_miss_has_its_own_reason(pattern, expected, function):
    (reason,) = reasons(pattern, function)
    assert expected in reason


@pytest.mark.parametrize(
    ("pattern", "function"),
    [
        ("silu_mul", lambda x, w: x.sigmoid() * x.cos()),
        ("linear_lora", lambda x, w: x @ w + x @ w.T),
    ],
    ids=["glu", "two_matmuls"],
)
def test_another_formula_is_no_near_miss(pattern, function):
    assert not reasons(pattern, function)
