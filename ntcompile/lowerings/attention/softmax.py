"""The online softmax that both forward attention kernels run."""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.arithmetic import INFINITY, LOG2_E, Tile, dot, f32, rounded
from ntcompile.lowerings.attention.config import AttentionConfig


def start(config: AttentionConfig) -> tuple[Tile, Tile, Tile]:
    """Each row's greatest score, its sum of exponentials, and its sum of weighted values."""
    return (
        ntl.full((config.rows,), -INFINITY, ntl.float32),
        ntl.zeros((config.rows,), ntl.float32),
        ntl.zeros((config.rows, config.value_size), ntl.float32),
    )


def finite(peak: Tile) -> Tile:
    """A row that has seen nothing has no peak to subtract."""
    return ntl.where(peak == -INFINITY, 0.0, peak)


def accumulate(
    config: AttentionConfig,
    scores: Tile,
    value: Tile,
    block: Tile,
    scale: Tile,
    peak: Tile,
    total: Tile,
    weighted: Tile,
) -> tuple[Tile, Tile, Tile]:
    factor = scale * LOG2_E if config.unscaled else LOG2_E
    new_peak = ntl.maximum(peak, ntl.max(scores, 1))
    origin = finite(new_peak)
    if config.unscaled:  # One fused multiply-add.
        shares = ntl.exp2(scores * factor - (origin * factor)[:, None])
    else:  # Subtracting first keeps a bias of `finfo.min` from overflowing.
        shares = ntl.exp2((scores - origin[:, None]) * factor)
    decay = ntl.exp2((peak - origin) * factor)
    new_total = total * decay + ntl.sum(shares, 1)
    decayed = weighted * decay[:, None]
    return new_peak, new_total, dot(rounded(shares, value), value[block], decayed, config.tf32)


def epilogue(
    config: Any,
    peak: Tile,
    total: Tile,
    weighted: Tile,
    sinks: Tile,
    output: Tile,
    peaks: Tile,
    log_totals: Tile,
) -> None:
    """Count the sinks, divide, and store. `peak` is scaled by now."""
    if sinks is not None:
        sink = f32(sinks)
        origin = finite(ntl.maximum(peak, sink))
        decay = ntl.exp(peak - origin)
        total = total * decay + ntl.exp(sink - origin)
        weighted *= decay[:, None]
        peak = origin
    if not config.empty_is_nan:
        total = ntl.where(total == 0, INFINITY, total)
    output = weighted * (1 / total)[:, None]
    if peaks is not None:
        peaks = finite(peak)
        log_totals = ntl.log2(total)
