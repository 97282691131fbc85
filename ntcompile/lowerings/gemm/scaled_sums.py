"""Multiply by a weight's codes, and apply its scales once for each run of columns.

`sum((a * code + b) * x)` is `a * sum(code * x) + b * sum(x)` only for finite values. So a program
whose result is not finite computes it again, weight by weight.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.arithmetic import INFINITY, Tile, dot
from ntcompile.lowerings.gemm.codes import Quantised
from ntcompile.lowerings.gemm.weight_tiles import WeightConfig
from ntcompile.ops import Gemm

# The columns of one step on the tensor cores.
DOT_RUN = 128


def _quantised(call: Gemm[Tensor]) -> list[Any]:
    """The weights, if all are codes that run along K, in a product of 16 bits."""
    fit = call.compute_dtype != torch.float32 and all(
        isinstance(weight, Quantised) and weight.operands[0].stride(-1) == 1
        for weight in call.weights
    )
    return call.weights if fit else []


def suits_one_row(call: Gemm[Tensor]) -> bool:
    """Whether each load of a thread has one scale."""
    weights = _quantised(call)
    return len({weight.columns_per_load for weight in weights}) == 1 and all(
        (reach := weight.innermost.reach_of_load) and weight.group % reach == 0
        for weight in weights
    )


def suits_several_rows(call: Gemm[Tensor]) -> bool:
    """Whether each step has one scale, and its codes need no layout of their own."""
    weights = _quantised(call)
    return bool(weights) and all(
        weight.innermost.has_nibble_pairs
        and weight.group % DOT_RUN == 0
        and weight.min_block_k <= DOT_RUN
        for weight in weights
    )


def _for_each_load(config: WeightConfig, by_run: Tile, run: int) -> Tile:
    """Reshaping the sums into runs instead would make Triton sum x across threads."""
    ones = ntl.full((config.tile_rows, config.block_k // run, run // config.fold), 1.0, ntl.float32)
    return ntl.reshape(by_run * ones, (config.block_n, config.num_sums))


def row_sums(config: WeightConfig, weight: Any, tile: Tile, x: Tile) -> Tile:
    """What `partial_sums` gives for the decoded tile times `x`."""
    codes, a, b = weight.split(tile, config, 3, 1.0, -0.0)
    if weight.group:
        a, b = _for_each_load(config, a, weight.group), _for_each_load(config, b, weight.group)
    sums, totals = weight.innermost.sums_by_load(codes, config, x)
    return sums * a + totals * b if weight.has_offset else sums * a


def add_scaled_dot(config: WeightConfig, weight: Any, tile: Tile, x: Tile, acc: Tile) -> Tile:
    """What `add_dot` gives."""
    codes, a, b = weight.split(tile, config, 2, 1.0, -0.0)
    scaled = acc + dot(weight.innermost.as_halves(codes, config), x, None, False) * a
    if weight.has_offset:  # A product with ones leaves the sums of x where `acc` needs them.
        return scaled + dot(ntl.full(config.tile_shape, 1.0, x.dtype), x, None, False) * b
    return scaled


def is_not_finite(values: Tile) -> Tile:
    """Whether any of them is not."""
    return ntl.min(ntl.cast(ntl.abs(values) < INFINITY, ntl.int32)) == 0
