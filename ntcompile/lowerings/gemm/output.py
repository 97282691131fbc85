"""How a tile of a product of many rows is rounded, stored and counted."""

from __future__ import annotations

from dataclasses import dataclass, field

import ninetoothed.language as ntl

from ntcompile.lowerings.arithmetic import Tile, f32, rounded
from ntcompile.lowerings.arranging import as_pointer, broadcast, tiled
from ntcompile.lowerings.gemm.binding import BoundEpilogue
from ntcompile.runtime import Config, Operands


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Config):
    block_m: int
    block_n: int
    epilogue: BoundEpilogue = field(default_factory=BoundEpilogue)
    squared: bool = False
    counted: str = "nothing"


def arrange_output(config: OutputConfig, tensors: Operands) -> Operands:
    """A program for each tile of `y`. The other tensors have its shape, or one row of it."""
    one_row = [load.operand.name for load in config.epilogue.loads if not load.has_rows]
    arranged = {
        name: as_pointer(tensor)
        if name == "counts"
        else tiled(tensor, 1 if name in one_row else config.block_m, config.block_n)
        for name, tensor in tensors.items()
    }
    return arranged | {name: broadcast(arranged[name], arranged["y"].shape) for name in one_row}


def round_tile(config: OutputConfig, values: Tile, like: Tile, y: Tile) -> tuple[Tile, Tile]:
    """The values as the operand `like` holds them, and what `y` gets."""
    unsquared = rounded(values, like)
    return unsquared, rounded(f32(unsquared) * f32(unsquared) if config.squared else values, y)


def is_counted(config: OutputConfig, stored: Tile) -> Tile:
    if config.counted == "nonzero":
        return f32(stored) != 0
    return (f32(stored) if config.counted == "positive" else ntl.abs(f32(stored))) > 0


def add_counts(counts: Tile, columns: Tile, flags: Tile, axis: int) -> None:
    sums = ntl.cast(ntl.sum(ntl.cast(flags, ntl.int32), axis), ntl.int64)
    inside = columns < counts.source.shape[0]
    ntl.atomic_add(counts.source.data_ptr() + columns, sums, mask=inside, sem="relaxed")


def store_tile(
    config: OutputConfig, values: Tile, like: Tile, y: Tile, counts: Tile, unsquared: Tile
) -> None:
    before, stored = round_tile(config, values, like, y)
    y = stored
    if unsquared is not None:
        unsquared = before
    if config.counted != "nothing":
        inside = y.offsets(0)[:, None] < y.source.shape[0]
        add_counts(counts, y.offsets(1), is_counted(config, stored) & inside, 0)
