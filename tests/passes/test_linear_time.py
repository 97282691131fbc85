"""The work of the passes grows with the graph, and no faster, whatever its shape."""

import pytest
import torch.nn.functional as F
from numerics import randn
from work import python_calls


def adapters(x, weights):
    y = F.linear(x, weights[0])
    for weight in weights:
        y = y + F.linear(F.linear(x, weight[:4]), weight[:, :4])
    return y


def steps(x, weights):
    y = F.linear(x, weights[0])
    for weight in weights:
        y = y + weight[:1]
    return y


def heads(x, weights):
    return [F.linear(x, weight) for weight in weights]


def readers(x, weights):
    y = F.linear(x, weights[0])
    return [y.view(2, 16) + weight[:2, :16] for weight in weights]


@pytest.mark.parametrize(
    ("function", "fusion"),
    [
        (adapters, "linear_lora"),
        (steps, "linear_residual"),
        (heads, "linear_group"),
        (readers, "linear"),
    ],
)
def test_four_times_the_graph_is_four_times_the_work(function, fusion):
    def work(count):
        calls, report = python_calls(function, randn(1, 32), [randn(32, 32) for _ in range(count)])
        assert report.fusions[fusion]
        return calls

    work(2)  # It imports and caches.
    assert work(80) < 5 * work(20)
