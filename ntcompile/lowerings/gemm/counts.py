"""How a kernel counts a tile, and adds that to what other programs have counted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, f32
from ntcompile.lowerings.gemm.binding import Binding
from ntcompile.ops.matmul_nnz import Count
from ntcompile.runtime import Symbol


@dataclass(frozen=True)
class BoundCount:
    """Its operands are reached through their pointers."""

    count: Count[Symbol]
    sums: Symbol
    thresholds: Symbol | None = None

    @property
    def operands(self) -> list[Symbol]:
        return [s for s in (self.sums, self.thresholds, self.count.row_weights) if s is not None]


def bind_count(binding: Binding, count: Count[Any], sums: Tensor) -> BoundCount:
    thresholds = None
    if isinstance(count.threshold, Tensor):
        thresholds = binding.operand(count.threshold, "n", "thresholds")
        count = replace(count, threshold=None)
    if count.row_weights is not None:
        count = replace(count, row_weights=binding.operand(count.row_weights, "m", "row_weights"))
    return BoundCount(
        count, binding.operand(sums, "m" if count.by_row else "n", "counts"), thresholds
    )


def _gathered(vector: Tile, places: Tile) -> Tile:
    pointers = vector.source.data_ptr() + places * vector.source.stride(0)
    return ntl.load(pointers, mask=places < vector.source.shape[0], other=0)


def _add_at(vector: Tile, places: Tile, terms: Tile) -> None:
    inside = places < vector.source.shape[0]
    ntl.atomic_add(vector.source.data_ptr() + places, terms, mask=inside, sem="relaxed")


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
    if bound.count.by_row:
        flags &= ntl.expand_dims(columns < y.source.shape[1], row_axis)
    elif ragged:
        flags &= ntl.expand_dims(rows < y.source.shape[0], 1 - row_axis)
    terms = ntl.cast(flags, ntl.int32)
    if bound.count.row_weights is not None:
        terms *= ntl.expand_dims(_gathered(bound.count.row_weights, rows), 1 - row_axis)
    places = rows if bound.count.by_row else columns
    sums = ntl.cast(ntl.sum(terms, 1 - row_axis if bound.count.by_row else row_axis), ntl.int64)
    _add_at(bound.sums, places, sums)
