"""A block mask for programs that hold two of its lines of queries.

For each pair of lines, it has the number of partial blocks, that of the full ones, and then those
blocks in that order. A block is full if it is so in both lines. The first full one counts as
partial, since long attention takes its shift from the partial ones.
"""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.attention.masking import FULL, PARTIAL, TILE
from ntcompile.runtime import Config, DeviceInfo, Kernel, Launch, Operands

HEIGHT = 2 * TILE
_COUNTS = 2


@dataclass(frozen=True, kw_only=True)
class PairConfig(Config):
    blocks: int

    @property
    def halvings(self) -> int:
        return self.blocks.bit_length()


def arrangement(config: PairConfig, tensors: Operands) -> Operands:
    arranged = {"counts": tiled(tensors.pop("counts"), _COUNTS).squeeze(2)}
    return arranged | {name: as_pointer(tensor) for name, tensor in tensors.items()}


def _is_listed(config: PairConfig, block_mask: Tile, batch: Tile, line: Tile, kind: int) -> Tile:
    """For each block. A list is sorted, so this is a binary search."""
    start = block_mask.source.data_ptr() + batch * block_mask.source.stride(0)
    start += line * block_mask.source.stride(1) + kind * block_mask.source.stride(2)
    count, blocks = ntl.load(start), ntl.arange(0, config.blocks)
    places = ntl.zeros((config.blocks,), ntl.int32)
    for power in ntl.static_range(config.halvings):
        further = places + (config.blocks >> power)
        is_reached = ntl.load(start + further, further <= count, config.blocks) <= blocks
        places = ntl.where(is_reached, further, places)
    return ntl.load(start + places, places > 0, -1) == blocks


def application(config, counts, entries, block_mask) -> None:
    pdl_begin(config)
    batch, pair = counts.offsets(0), counts.offsets(1)
    upper, lower = 2 * pair, ntl.minimum(2 * pair + 1, block_mask.source.shape[1] - 1)
    full_above = _is_listed(config, block_mask, batch, upper, FULL)
    full_below = _is_listed(config, block_mask, batch, lower, FULL)
    visible = full_above | _is_listed(config, block_mask, batch, upper, PARTIAL)
    visible |= full_below | _is_listed(config, block_mask, batch, lower, PARTIAL)
    full = ntl.cast(full_above & full_below, ntl.int32)
    partial = ntl.cast(visible, ntl.int32) - full
    partial_count, full_count = ntl.sum(partial), ntl.sum(full)
    places = ntl.where(full > 0, partial_count + ntl.cumsum(full, 0), ntl.cumsum(partial, 0)) - 1
    start = entries.source.data_ptr() + batch * entries.source.stride(0)
    ntl.store(
        start + pair * entries.source.stride(1) + places, ntl.arange(0, config.blocks), visible
    )
    moved = ntl.minimum(full_count, 1)
    counts = ntl.where(ntl.arange(0, _COUNTS) == 0, partial_count + moved, full_count - moved)


KERNEL = Kernel(
    "pair_block_mask",
    arrangement,
    application,
    counts="batch pairs _",
    entries="batch pairs blocks",
    block_mask="batch lines _ listed",
)


def pair_lines(gpu: DeviceInfo, block_mask: Tensor, queries: int) -> tuple[Launch, Tensor]:
    batch, blocks = len(block_mask), block_mask.shape[3] - 1
    paired = block_mask.new_empty((batch, triton.cdiv(queries, HEIGHT), _COUNTS + blocks))
    counts, entries = paired.split([_COUNTS, blocks], 2)
    config = PairConfig(blocks=power_of_two(blocks, least=128), pdl=gpu.has_pdl)
    return KERNEL(config, counts=counts, entries=entries, block_mask=block_mask), paired


def tall_blocks(paired: Tile, batch: Tile, first: Tile, step: int) -> tuple[Tile, ...]:
    """Kernel: `visible_blocks`, for the program whose queries begin at `first`."""
    line = paired.source.data_ptr() + batch * paired.source.stride(0)
    line += first // HEIGHT * paired.source.stride(1)
    partial_count, full_count = ntl.load(line), ntl.load(line + 1)
    partial = line + _COUNTS
    return (
        partial + partial_count,
        full_count * (TILE // step),
        partial,
        partial_count * (TILE // step),
    )
