"""How a kernel hides keys within one block of scores."""

from __future__ import annotations

import math
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import INFINITY, Tile, f32
from ntcompile.ops.attention.masking import Masked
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
    block: Tile,
    fill: Tile,
    distance: Tile,
    lower: Tile,
    upper: Tile,
    inside: Tile,
) -> Tile:
    """Apply one block of the mask, the band of `distance = key - query`, and the edge."""
    if mask is not None and config.additive:
        bias = f32(mask[block])
        scores = scores + bias if fill is None else ntl.where(bias <= fill, bias, scores + bias)
    elif mask is not None:
        scores = ntl.where(mask[block] != 0, scores, fill)
    if lower is not None:
        inside &= distance >= lower
    if upper is not None:
        inside &= distance <= upper
    return ntl.where(inside, scores, -INFINITY)
