"""How a tile of a product of many rows is rounded, stored and counted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, broadcast, tiled
from ntcompile.lowerings.binding import Binding, BoundEpilogue, apply_epilogue, load_operands
from ntcompile.lowerings.gemm.counts import BoundCount, add_count, bind_count
from ntcompile.ops import MatmulNnz
from ntcompile.ops.arithmetic import Tile, f32, rounded
from ntcompile.runtime import Config, Operands


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Config):
    block_m: int
    block_n: int
    epilogue: BoundEpilogue = field(default_factory=BoundEpilogue)
    squared: bool = False
    gating: BoundEpilogue = field(default_factory=BoundEpilogue)
    counts: tuple[BoundCount, ...] = ()

    @property
    def is_gated(self) -> bool:
        return bool(self.gating.parts)


def counting_fields(binding: Binding, call: MatmulNnz[Tensor], outputs: list[Tensor]) -> Any:
    """The fields of an `OutputConfig` that follow from the call."""
    width = call.b.shape[1]
    return {
        "counts": tuple(bind_count(binding, *pair) for pair in zip(call.counts, outputs[1:])),
        "epilogue": binding.epilogue(call.epilogue, width),
        "squared": call.squared,
        "gating": binding.epilogue(call.gating, width),
    }


def arrange_output(config: OutputConfig, tensors: Operands) -> Operands:
    """A program for each tile of `y`. The other tensors have its shape, or one row of it."""
    loads = (*config.epilogue.loads, *config.gating.loads)
    one_row = [load.operand.name for load in loads if not load.has_rows]
    scattered = [operand.name for count in config.counts for operand in count.operands]
    arranged = {
        name: as_pointer(tensor)
        if name in scattered
        else tiled(tensor, 1 if name in one_row else config.block_m, config.block_n)
        for name, tensor in tensors.items()
    }
    return arranged | {name: broadcast(arranged[name], arranged["y"].shape) for name in one_row}


def round_tile(config: OutputConfig, values: Tile, like: Tile, y: Tile) -> tuple[Tile, Tile]:
    """The values as the operand `like` holds them, and what `y` gets."""
    unsquared = rounded(values, like)
    if not config.is_gated:
        return unsquared, rounded(f32(unsquared) * f32(unsquared) if config.squared else values, y)
    gate = f32(unsquared) * f32(unsquared) if config.squared else f32(unsquared)
    return unsquared, rounded(apply_epilogue(config.gating, gate), y)


def store_tile(config: OutputConfig, values: Tile, like: Tile, y: Tile, unsquared: Tile) -> None:
    load_operands(config.gating)
    before, stored = round_tile(config, values, like, y)
    y = stored
    if unsquared is not None:
        unsquared = before
    for count in config.counts:
        add_count(count, stored, y, y.offsets(0), y.offsets(1), row_axis=0, ragged=True)
