"""The online softmax that the forward attention kernels run."""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.attention.config import AttentionConfig
from ntcompile.lowerings.attention.dropout import dropped
from ntcompile.lowerings.attention.grid import load_block
from ntcompile.ops.arithmetic import INFINITY, LOG2_E, Tile, dot, f32, finite, rounded
from ntcompile.ops.attention.attention import SOFTPLUS_THRESHOLD


def matmul(config: AttentionConfig, left: Tile, right: Tile, addend: Tile) -> Tile:
    if not config.transposed:
        return dot(left, right, addend, config.tf32)
    turned = None if addend is None else ntl.trans(addend)
    return ntl.trans(dot(ntl.trans(right), ntl.trans(left), turned, config.tf32))


def start(config: AttentionConfig) -> tuple[Tile, Tile, Tile]:
    """Each row's greatest score, its sum of exponentials, and its sum of weighted values."""
    return (
        ntl.full((config.block_m,), -INFINITY, ntl.float32),
        ntl.zeros((config.block_m,), ntl.float32),
        ntl.zeros((config.block_m, config.value_size), ntl.float32),
    )


def exponentials(config: AttentionConfig, scores: Tile, shift: Tile, scale: Tile) -> Tile:
    if config.unscaled:  # One fused multiply-add.
        return ntl.exp2(scores * (scale * LOG2_E) - (shift * (scale * LOG2_E))[:, None])
    # Subtracting first keeps a bias of `finfo.min` from overflowing.
    return ntl.exp2((scores - shift[:, None]) * LOG2_E)


def advance(
    config: AttentionConfig, scores: Tile, scale: Tile, row_max: Tile, row_sum: Tile, acc: Tile
) -> tuple[Tile, Tile, Tile, Tile]:
    """The state after a block, but for the block's values, and then their weights."""
    factor = scale * LOG2_E if config.unscaled else LOG2_E
    new_max = ntl.maximum(row_max, ntl.max(scores, 1))
    shift = finite(new_max)
    probs = exponentials(config, scores, shift, scale)
    decay = ntl.exp2((row_max - shift) * factor)
    new_sum = row_sum * decay + ntl.sum(probs, 1)
    decayed = acc * decay[:, None]
    return new_max, new_sum, decayed, probs


def accumulate(
    config: AttentionConfig,
    scores: Tile,
    value: Tile,
    block: Tile,
    scale: Tile,
    row_max: Tile,
    row_sum: Tile,
    acc: Tile,
    kept: Tile = None,
    descriptor: Tile = None,
    pool: Tile = None,
    page_table: Tile = None,
) -> tuple[Tile, Tile, Tile]:
    new_max, new_sum, decayed, probs = advance(config, scores, scale, row_max, row_sum, acc)
    weights = rounded(dropped(probs, kept), value)
    values = load_block(value, descriptor, block, config.block_n, pool, page_table)
    return new_max, new_sum, dot(weights, values, decayed, config.tf32)


def gated(config: Any, values: Tile, gate: Tile) -> Tile:
    if gate is None:
        return values
    gates = f32(gate)
    if not config.softplus:
        return values / (1 + ntl.exp(-gates))
    # The quotient undoes the rounding of the sum, which would lose a small power.
    power = ntl.exp(gates)
    total = 1 + power
    small = ntl.where(total == 1, power, ntl.log(total) * (power / (total - 1)))
    return values * ntl.where(gates > SOFTPLUS_THRESHOLD, gates, small)


def epilogue(
    config: Any,
    row_max: Tile,
    row_sum: Tile,
    acc: Tile,
    sinks: Tile,
    gate: Tile,
    output: Tile,
    maxes: Tile,
    log_sums: Tile,
) -> None:
    """Count the sinks, divide, gate, and store. `row_max` is scaled by now."""
    if sinks is not None:
        sink = f32(sinks)
        shift = finite(ntl.maximum(row_max, sink))
        decay = ntl.exp(row_max - shift)
        row_sum = row_sum * decay + ntl.exp(sink - shift)
        acc *= decay[:, None]
        row_max = shift
    if not config.empty_is_nan:
        row_sum = ntl.where(row_sum == 0, INFINITY, row_sum)
    output = gated(config, acc * (1 / row_sum)[:, None], gate)
    if maxes is not None:
        maxes = finite(row_max)
        log_sums = ntl.log2(row_sum)
