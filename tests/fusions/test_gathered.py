"""Matmuls in which each row has a weight of its own."""

import pytest
import torch
from compiled import check, wide
from numerics import DEVICE, randn
from torch.nn import functional as F

from ntcompile.ops.gemm.gathered import gathered_product

IDS = torch.tensor([2, 0, -1], device=DEVICE)


@pytest.mark.parametrize("shares_ids", [True, False])
def test_a_gated_pair_with_a_norm(shares_ids):
    def block(x, ids, norm, *weights):
        x = F.rms_norm(x, x.shape[1:], norm, 1e-5)

        def adapted(ids, weight, down, up):
            update = gathered_product(gathered_product(x, down, ids), up, ids)
            return (F.linear(x, weight) + update).to(x.dtype)

        return F.silu(adapted(ids, *weights[:3])) * adapted(
            ids if shares_ids else 1 - ids, *weights[3:]
        )

    x, norm = randn(3, 32, dtype=torch.bfloat16), randn(32, dtype=torch.bfloat16)
    weights = [
        each
        for _ in range(2)
        for each in (randn(24, 32, dtype=torch.bfloat16), randn(3, 4, 32), randn(3, 24, 4))
    ]
    calls = check(block, x, IDS, norm, *weights, gone=["aten.index", "ntcompile.norm"]).calls
    assert (calls["ntcompile.gathered_gemm"], calls["ntcompile.gemm"]) == (2 - shares_ids, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, stack, ids: (wide(stack[ids]) * x[:, :, None]).sum(-1),
        lambda x, stack, ids: (wide(stack[ids]) * x[:, None]).sum(1),
        lambda x, stack, ids: (wide(stack[ids]) * x[None, :1]).sum(-1),
        lambda x, stack, ids: (wide(stack[:, ids]) * x[:, None]).sum(-1),
    ],
    ids=["by_output", "over_outputs", "one_x", "another_dimension"],
)
def test_what_only_looks_alike(function):
    check(function, randn(3, 3), randn(3, 3, 3), IDS, fused={})


def test_weights_that_are_used_again():
    def function(x, stack, ids):
        return ((weights := stack[ids]) * x[:, None]).sum(-1), weights

    check(function, randn(3, 8), randn(3, 4, 8), IDS, fused={}, declined="also used elsewhere")
