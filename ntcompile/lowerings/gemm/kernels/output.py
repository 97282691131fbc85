"""How a tile of a matmul of many rows is rounded, stored and counted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, broadcast, power_of_two, tiled
from ntcompile.lowerings.binding import Binding, BoundEpilogue, apply_epilogue, load_operands
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops import MatmulNnz
from ntcompile.ops.arithmetic import Tile, f32, rounded
from ntcompile.ops.matmul_nnz import Count
from ntcompile.runtime import Config, DeviceInfo, Operands, Symbol


@dataclass(frozen=True)
class BoundCount:
    """Its operands are reached through their pointers."""

    count: Count[Symbol]
    sums: Symbol
    thresholds: Symbol | None = None

    @property
    def operands(self) -> list[Symbol]:
        return [s for s in (self.sums, self.thresholds, self.count.row_weights) if s is not None]


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Config):
    block_m: int
    block_n: int
    epilogue: BoundEpilogue = field(default_factory=BoundEpilogue)
    after_rounding: BoundEpilogue = field(default_factory=BoundEpilogue)
    counts: tuple[BoundCount, ...] = ()


def _bind_count(binding: Binding, count: Count[Any], sums: Tensor) -> BoundCount:
    thresholds = None
    if isinstance(count.threshold, Tensor):
        thresholds = binding.operand(count.threshold, "n", "thresholds")
        count = replace(count, threshold=None)
    if count.row_weights is not None:
        count = replace(count, row_weights=binding.operand(count.row_weights, "m", "row_weights"))
    shape = {"row": "m", "column": "n", "all": "_"}[count.per]
    return BoundCount(count, binding.operand(sums, shape, "counts"), thresholds)


def counting_fields(binding: Binding, call: MatmulNnz[Tensor], outputs: list[Tensor]) -> Any:
    """The fields of an `OutputConfig` that follow from the call."""
    width = call.b.shape[1]
    return {
        "counts": tuple(_bind_count(binding, *pair) for pair in zip(call.counts, outputs[1:])),
        "epilogue": binding.epilogue(call.epilogue, width),
        "after_rounding": binding.epilogue(call.after_rounding, width),
    }


def arrange_output(config: OutputConfig, tensors: Operands) -> Operands:
    """A program for each tile of `y`. The other tensors have its shape, or one row of it."""
    loads = (*config.epilogue.loads, *config.after_rounding.loads)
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
    kept = rounded(values, like)
    if config.after_rounding.parts:
        values = apply_epilogue(config.after_rounding, f32(kept))
    return kept, rounded(values, y)


def store_tile(config: OutputConfig, values: Tile, like: Tile, y: Tile, kept: Tile) -> None:
    load_operands(config.after_rounding)
    before, stored = round_tile(config, values, like, y)
    y = stored
    if kept is not None:
        kept = before
    for count in config.counts:
        add_count(count, stored, y, y.offsets(0), y.offsets(1), row_axis=0, ragged=True)


def add_count(
    bound: BoundCount, stored: Tile, y: Tile, rows: Tile, columns: Tile, row_axis: int, ragged: bool
) -> None:
    """`stored` is a tile of `y`, with `rows` along `row_axis`. If `ragged`, some don't exist."""
    tested = ntl.abs(f32(stored)) if bound.count.absolute else f32(stored)
    if bound.thresholds is None:
        flags = bound.count.passes(tested, bound.count.threshold)
    else:
        thresholds = ntl.expand_dims(f32(_gathered(bound.thresholds, columns)), row_axis)
        flags = bound.count.passes(tested, thresholds)
    if bound.count.per == "row":
        flags &= ntl.expand_dims(columns < y.source.shape[1], row_axis)
    elif ragged:
        flags &= ntl.expand_dims(rows < y.source.shape[0], 1 - row_axis)
    terms = ntl.cast(flags, ntl.int32)
    weights = None if bound.count.row_weights is None else _gathered(bound.count.row_weights, rows)
    if bound.count.per == "row":
        if row_axis == 1 and terms.shape[0] < 256:
            sums = _sum_in_bytes(terms)
        else:
            sums = ntl.sum(terms, 1 - row_axis)
        _add_at(bound.sums, rows, sums if weights is None else sums * weights)
    else:
        if weights is not None:
            terms *= ntl.expand_dims(weights, 1 - row_axis)
        sums = ntl.sum(terms, row_axis)
        if bound.count.per == "column":
            _add_at(bound.sums, columns, sums)
        else:
            _add_all(bound.sums, ntl.where(columns < y.source.shape[1], sums, 0))


def _gathered(vector: Tile, places: Tile) -> Tile:
    pointers = vector.source.data_ptr() + places * vector.source.stride(0)
    return ntl.load(pointers, mask=places < vector.source.shape[0], other=0)


def _add_at(vector: Tile, places: Tile, terms: Tile) -> None:
    inside, wide = places < vector.source.shape[0], ntl.cast(terms, ntl.int64)
    ntl.atomic_add(vector.source.data_ptr() + places, wide, mask=inside, sem="relaxed")


def _add_all(total: Tile, terms: Tile) -> None:
    ntl.atomic_add(total.source.data_ptr(), ntl.sum(ntl.cast(terms, ntl.int64)), sem="relaxed")


def _sum_in_bytes(flags: Tile) -> Tile:
    """`sum(flags, 0)`, which crosses threads. So four sums that one thread holds share a word."""
    shifts = (ntl.arange(0, 2)[:, None, None] * 16 + ntl.arange(0, 2)[None, None, :] * 8)[None]
    fields = ntl.reshape(flags, (flags.shape[0], flags.shape[1] // 16, 2, 4, 2)) << shifts[None]
    words = ntl.sum(ntl.sum(ntl.sum(fields, 4), 2), 0)
    return ntl.reshape(words[:, None, :, None] >> shifts & 255, (flags.shape[1],))


def output_tile(gpu: DeviceInfo, y: Tensor) -> dict[str, Any]:
    """The config fields of a kernel that only finishes the results of others."""
    block_n = power_of_two(y.shape[1], least=16, most=512)
    return row_tile(gpu, len(y), block_n) | {"block_n": block_n, "pdl": False}
