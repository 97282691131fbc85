"""Inductor's own attention rewrite gets what we decline, but only where it is right."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled
from numerics import DEVICE, randn
from torch._dynamo.utils import counters

DECLINE = {"ntops.disable": ["attention"]}
# On a GPU it leaves full float32 alone.
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32


def dropout(weights):
    return F.dropout(weights, 1e-12)  # So low a rate that nothing is dropped.


def by_heads(q, k, v):
    return (x.permute(0, 2, 1, 3) for x in (q, k, v))


def padded(q, k, v, mask, fill=-math.inf):
    q, k, v = by_heads(q, k, v)
    scores = (q @ k.mT) / 3.0
    hidden = (mask == 0).view(2, 1, 1, 8).expand_as(scores)
    return scores.masked_fill(hidden, q.new_full((), fill)).softmax(-1) @ v


def bias():
    return randn(8, 8, dtype=DTYPE)


def counts():
    return torch.tensor([[0, 1, 2, 1] * 2, [1, 1, 3, 0] * 2], device=DEVICE)


def run(function, extras, trained):
    inputs = [randn(2, 8, 8, 8, dtype=DTYPE).requires_grad_(trained) for _ in range(3)]
    inputs += [extra() for extra in extras]
    backend = Compiled()
    counters.clear()
    results = []
    for way in (torch.compile(function, backend=backend, options=DECLINE), function):
        output = way(*inputs)
        results.append(
            [output, *(torch.autograd.grad(output.sum(), inputs[:3]) if trained else ())]
        )
    tolerance = 100 * torch.finfo(DTYPE).eps if torch.float32 == DTYPE else 2e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    return bool(counters["inductor"]["fuse_attention"])


@pytest.mark.parametrize(
    ("function", "extras", "trained"),
    [
        (lambda q, k, v: (q @ k.mT / 3).softmax(-2) @ v, [], False),
        (lambda q, k, v: (q @ k.permute(0, 2, 1, 3) / 3).softmax(-1) @ v, [], False),
        (
            lambda q, k, v, b, t: (q @ k.mT / t + b).softmax(-1) @ v,
            [bias, lambda: torch.tensor(0.7, device=DEVICE)],
            False,
        ),
        (lambda q, k, v, mask: padded(q, k, v, mask, fill=-1.0), [counts], False),
    ],
    ids=["axis", "keys_permuted", "tensor_scale", "finite_fill"],
)
def test_a_look_alike_keeps_its_value(function, extras, trained):
    assert not run(function, extras, trained)


@pytest.mark.parametrize("trained", [False, True])
def test_a_scale_beside_a_bias_keeps_its_value(trained):
    def attend(q, k, v, b):
        weights = (q @ k.mT / 1.5 + b).softmax(-1)
        return (dropout(weights) if trained else weights) @ v

    # `run` compares the values: some releases rewrite this rightly, and the others must not try.
    run(attend, [bias], trained)


@pytest.mark.parametrize(
    ("function", "extras", "trained"),
    [
        (lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v, [], False),
        (lambda q, k, v: dropout((q @ k.mT * 0.3).softmax(-1)) @ v, [], True),
        (lambda q, k, v, b: (q @ k.mT / math.sqrt(8) + b).softmax(-1) @ v, [bias], False),
        (padded, [counts], False),
    ],
    ids=["any_scale", "dropout", "default_scale_and_bias", "padding"],
)
def test_a_true_attention_is_still_rewritten(function, extras, trained):
    assert run(function, extras, trained)
