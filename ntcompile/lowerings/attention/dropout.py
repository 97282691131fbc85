"""Dropout of one block of attention weights."""

from __future__ import annotations

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.attention.attention import Attending
from ntcompile.ops.attention.dropout import is_kept, threshold
from ntcompile.runtime import Operands


def dropout_constants(call: Attending[Tensor]) -> Operands:
    if not call.dropout:
        return {}
    return {"least_kept": threshold(call.dropout), "rescale": 1 / (1 - call.dropout)}


def kept_in_block(held_words: Tile, swept_noise: Tile, block: Tile, least_kept: Tile) -> Tile:
    if swept_noise is None:
        return None
    return is_kept(held_words[:, None], swept_noise[block][None, :], least_kept)


def dropped(values: Tile, kept: Tile, rescale: Tile = None) -> Tile:
    if kept is None:
        return values
    return ntl.where(kept, values if rescale is None else values * rescale, 0.0)
