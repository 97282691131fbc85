"""The ways that a cache write is nearly fused."""

import pytest
import torch
import torch.nn.functional as F
from compiled import check
from numerics import DEVICE, randn


def step(position=lambda at: at, view=lambda cache: cache, early=None, query=None):
    def decode(q, k, v, keys, values, at):
        keys.index_copy_(2, position(at), k)
        values.index_copy_(2, position(at), v)
        keys, values = view(keys), view(values)
        other = early and early(values)
        return F.scaled_dot_product_attention(query(keys) if query else q, keys, values), other

    return lambda *inputs: [x for x in decode(*inputs) if x is not None]


def inputs(tokens=1):
    new = [randn(1, 2, tokens, 16) for _ in range(3)]
    return *new, randn(1, 2, 8, 16), randn(1, 2, 8, 16), torch.arange(tokens, device=DEVICE) + 2


@pytest.mark.parametrize(
    "function",
    [step(), step(view=lambda cache: cache[:1]), step(lambda at: (at[None].T + at[0]).flatten())],
    ids=["plain", "sliced", "computed_position"],
)
def test_it_is_fused(function):
    assert check(function, *inputs()).report.fusions == {"cache_write": 1}


@pytest.mark.parametrize(
    ("function", "tokens", "reason"),
    [
        (step(view=lambda cache: cache[:1], early=lambda v: v.mean(2)), 1, "another reader"),
        (step(query=lambda keys: keys[:, :, 2:3]), 1, "another reader"),
        (step(), 3, "more than one token"),
    ],
    ids=["read_early", "read_as_the_query", "several_tokens"],
)
def test_a_near_miss(function, tokens, reason):
    report = check(function, *inputs(tokens), fused={"attention": 1}, declined=reason).report
    assert not report.fusions
