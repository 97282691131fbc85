"""Calls in which each row has an adapter of its own."""

import functools

import torch
from numerics import DEVICE, randn

from ntcompile.ops import GatheredGemm, Gemm, Norm
from ntcompile.ops.gemm.epilogues import Activate, Add, Multiply
from ntcompile.ops.gemm.gathered import GatheredLowRank
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.weights import Dense

_SLOTS = 5


def _ids(rows):
    """In runs, and some from the end."""
    return (torch.arange(rows, device=DEVICE, dtype=torch.int32) * 7 // 3 % 7) - 2


def down(dtype, rows=3, width=72, rank=6, stacks=3, is_normed=False, stored=torch.float32):
    norm = Norm(eps=1e-5, weight=randn(width, dtype=dtype)) if is_normed else None
    weights = tuple(randn(_SLOTS, rank, width, dtype=stored or dtype) for _ in range(stacks))
    x = randn(rows, width, dtype=dtype)
    return GatheredGemm(x=x, norm=norm, ids=_ids(rows), stacks=weights, preload_weights=is_normed)


def up(dtype, rows=3, width=64, outputs=(40, 24), rank=6, is_gated=False):
    def adapted(count):
        factors = randn(rows, rank), randn(_SLOTS, count, rank)
        update = GatheredLowRank(*factors, 0.5, _ids(rows))
        return Projection(Dense(randn(count, width, dtype=dtype)), (Add(update),))

    projections = tuple(map(adapted, outputs))
    if is_gated:
        gate = adapted(outputs[0]).then(Activate("silu"))
        projections = (projections[0].then(Multiply(gate)),)
    x = randn(rows, width, dtype=dtype)
    return Gemm(x=x, projections=projections, dtype=dtype, preload_weights=True)


CASES = {
    "gathered": down,
    "gathered_normed": functools.partial(down, is_normed=True, stored=None),
    "gathered_long": functools.partial(down, rows=2, width=16400, rank=2, stacks=1),
    "gathered_many_rows": functools.partial(down, rows=131, stacks=2, is_normed=True),
    "gathered_update": up,
    "gathered_update_by_row": functools.partial(up, rows=2, is_gated=True),
    "gathered_update_high_rank": functools.partial(up, rows=17, rank=72, is_gated=True),
    "gathered_update_written_out": functools.partial(up, rows=131, outputs=(136,)),
}
