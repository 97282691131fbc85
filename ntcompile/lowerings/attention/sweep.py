"""Which tiles an attention program visits, and how it hides keys within one.

A sweep has two parts. Full tiles need no masking. Mixed ones do, as do those on the last edge.
"""

from __future__ import annotations

import math
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.arithmetic import INFINITY, Tile, f32
from ntcompile.ops.attention.masking import FULL, PARTIAL, TILE, Masked
from ntcompile.runtime import Operands


def masking_operands(call: Masked[Tensor], queries: int, keys: int) -> Operands:
    lower, upper = call.band(queries, keys)
    selects = call.mask is not None and call.mask.dtype == torch.bool
    return {
        "fill": -math.inf if selects and call.fill is None else call.fill,
        "lower": None if call.lower is None else lower,
        "upper": None if call.upper is None else upper,
    }


def apply_mask(
    config: Any,
    scores: Tile,
    mask: Tile,
    tile: Tile,
    fill: Tile,
    distance: Tile,
    lower: Tile,
    upper: Tile,
    inside: Tile,
) -> Tile:
    """Apply tile `tile` of the mask, the band of `distance = key - query`, and the edge."""
    if mask is not None and config.additive:
        bias = f32(mask[tile])
        scores = scores + bias if fill is None else ntl.where(bias <= fill, bias, scores + bias)
    elif mask is not None:
        scores = ntl.where(mask[tile] != 0, scores, fill)
    if lower is not None:
        inside &= distance >= lower
    if upper is not None:
        inside &= distance <= upper
    return ntl.where(inside, scores, -INFINITY)


def _clamp(value: Tile, low: Tile, high: Tile) -> Tile:
    return ntl.minimum(ntl.maximum(value, low), high)


def sweep(
    lists: Tile,
    batch: Tile,
    first: Tile,
    span: Tile,
    step: int,
    length: Tile,
    lower: Tile,
    upper: Tile,
    all_mixed: bool,
) -> tuple[Tile, Tile, Tile, Tile]:
    """Where the full tiles start and their number, then the same for the mixed ones.

    The program owns `span` positions from `first`. It goes along `length` others, `step` at a
    time, and each of its positions sees those from `lower` to `upper` ahead of it.
    """
    if lists is not None:
        line = lists.source.data_ptr() + batch * lists.source.stride(0)
        line += first // TILE * lists.source.stride(1)
        full = line + FULL * lists.source.stride(2)
        mixed = line + PARTIAL * lists.source.stride(2)
        return (
            full + 1,
            ntl.load(full) * (TILE // step),
            mixed + 1,
            ntl.load(mixed) * (TILE // step),
        )

    last = first + span - 1
    start = 0 if lower is None else _clamp(first + lower, 0, length) // step
    stop = ntl.cdiv(length if upper is None else _clamp(last + upper + 1, 0, length), step)
    stop = ntl.maximum(stop, start)
    if all_mixed:
        return stop, 0, start, stop - start
    full = 0 if lower is None else _clamp(ntl.cdiv(last + lower, step), start, stop)
    full_stop = (length if upper is None else _clamp(first + upper + 1, 0, length)) // step
    full_count = _clamp(full_stop, full, stop) - full
    return full, full_count, start, stop - start - full_count


def tile_at(
    lists: Tile, index: Tile, step: int, masked: bool, full: Tile, full_count: Tile, mixed: Tile
) -> Tile:
    """The tile that a sweep visits at `index` of its mixed part, or of its full part."""
    if lists is None and masked:
        return mixed + index + ntl.where(mixed + index < full, 0, full_count)
    if lists is None:
        return full + index
    entries = mixed if masked else full
    if step == TILE:
        return ntl.load(entries + index)
    return ntl.load(entries + index // (TILE // step)) * (TILE // step) + index % (TILE // step)
