"""Multiply by a weight's codes, and apply its scales once for each run of columns.

`sum((a * code + b) * x)` is `a * sum(code * x) + b * sum(x)` only for finite values, and only as
accurate while the two terms do not cancel. They do where an outlier of x meets weights of zero. In
either case a program computes its result again, weight by weight.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.gemm.weight_tiles import WeightConfig
from ntcompile.ops import Gemm
from ntcompile.ops.arithmetic import INFINITY, Tile, dot, f32
from ntcompile.ops.gemm.quantised import Quantised

# The columns of one step on the tensor cores.
DOT_RUN = 128
# Terms this many times larger than their sum round, in float32, by less than a 16-bit result does.
_FLOAT16_ROOM, _BFLOAT16_ROOM = 2.0**8, 2.0**11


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


def _room(config: WeightConfig) -> float:
    return _FLOAT16_ROOM if config.dot_dtype == "torch.float16" else _BFLOAT16_ROOM


def without_padding(config: WeightConfig, by_output: Tile, outputs: Tile) -> Tile:
    """The codes past a weight's last row are zeros, which need not stand for weights of zero."""
    if outputs is None:
        return by_output
    return ntl.where(ntl.arange(0, config.block_n)[:, None] < outputs, by_output, 0.0)


def row_sums(config: WeightConfig, weight: Any, tile: Tile, x: Tile) -> tuple[Tile, Tile]:
    """What `partial_sums` gives for the decoded tile times `x`, and a margin for each sum.

    Margins add up, and their total is negative if too much has cancelled.
    """
    codes, a, b = weight.fold(tile, config, 3)
    if weight.group:
        a, b = _for_each_load(config, a, weight.group), _for_each_load(config, b, weight.group)
    products, totals, sizes = weight.innermost.sums_by_load(codes, config, x)
    sums = products * a + totals * b if weight.has_offset else products * a
    if not weight.may_cancel:
        return sums, ntl.abs(sums)
    offset = ntl.abs(f32(b)) if weight.has_offset else -0.0
    if weight.innermost.sign_bit:
        offset += ntl.abs(f32(a)) * weight.innermost.sign_bit
    return sums, ntl.abs(sums) - sizes * (1 / _room(config)) * offset


def is_unsound(margins: Tile, inner_margins: Tile) -> Tile:
    """Whether one row's sums are not finite, or have lost too much."""
    if inner_margins is None:
        totals = ntl.sum(ntl.reshape(margins, (margins.numel, 1)), 0)
    else:
        totals = ntl.sum(ntl.reshape(ntl.join(margins, inner_margins), (margins.numel, 2)), 0)
    return ntl.min(ntl.cast((totals >= 0) & (totals < INFINITY), ntl.int32)) == 0


def _upper_rows(config: WeightConfig, tile: Tile, columns: int) -> Tile:
    """A thread holds rows `r` and `r + 8` of a product, so taking the first costs nothing."""
    by_pair = ntl.reshape(tile, (config.tile_rows // 16, 2, 8, columns))
    upper, _ = ntl.split(ntl.permute(by_pair, (0, 2, 3, 1)))
    return upper


def _greatest_term(config: Any, totals: Tile, b: Tile) -> Tile:
    """About the greatest `totals * b` that each thread holds. The rows of `totals` are equal."""
    rows = _upper_rows(config, ntl.abs(totals), config.chunks * config.block_m)
    by_thread = ntl.reshape(
        rows, (config.tile_rows // 16, 8, config.chunks * config.block_m // 8, 4, 2)
    )
    offsets = ntl.abs(b * ntl.full((config.tile_rows, 1), 1.0, ntl.float32))
    return ntl.max(ntl.max(by_thread, 4), 2) * _upper_rows(config, offsets, 1)


def no_terms(config: WeightConfig) -> Tile:
    return ntl.zeros((config.tile_rows // 16, 8, 4), ntl.float32)


def add_scaled_dot(
    config: WeightConfig, weight: Any, tile: Tile, x: Tile, acc: Tile, terms: Tile
) -> tuple[Tile, Tile]:
    """What `add_dot` gives, and the greatest terms so far that may have cancelled."""
    codes, a, b = weight.fold(tile, config, 2)
    scaled = acc + dot(weight.innermost.as_halves(codes, config), x, None, False) * a
    if not weight.has_offset:
        return scaled, terms
    # A product with ones leaves the sums of x where `acc` needs them.
    totals = dot(ntl.full(config.tile_shape, 1.0, x.dtype), x, None, False)
    return scaled + totals * b, ntl.maximum(terms, _greatest_term(config, totals, b))


def is_dot_unsound(config: WeightConfig, weight: Any, sums: Tile, terms: Tile) -> Tile:
    """Whether several rows' sums are not finite, or have lost too much."""
    greatest = ntl.max(ntl.where(ntl.abs(sums) < INFINITY, ntl.abs(sums), INFINITY))
    if not weight.has_offset:
        return greatest == INFINITY
    return (greatest == INFINITY) | (ntl.max(terms) > greatest * _room(config))
