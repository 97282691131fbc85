"""A write of new tokens to a pool: `pool[page, place] = new`, or `pool[slot] = new`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from torch.fx import Node

from ntcompile.fusions.kv_cache.slots import Indexing
from ntcompile.fusions.kv_cache.versions import Version, Versions
from ntcompile.fusions.kv_cache.writes import BATCH, HEADS, SIZE, SLOTS, Write
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry
from ntcompile.fx.nodes import argument, aten, calls, dtype, value
from ntcompile.fx.rule import require
from ntcompile.fx.sizes import equal, known, unify

_ANOTHER_PART = "it attends to another part of the pool than is written"


@dataclasses.dataclass(kw_only=True)
class PagedWrite(Write):
    indexing: Indexing

    def has_the_position_of(self, other: Any) -> bool:
        return self.indexing.is_same_as(other.indexing)

    def positions(self, edit: Editor) -> Node:
        sizes = self.size_of(BATCH), self.size_of(SLOTS)
        return edit.reshape(self.indexing.flat(edit, edit.place), sizes)


def _merged(geometry: Geometry, dims: list[int]) -> list[Any]:
    """The size and the stride of each of `dims`, with neighbours in memory merged."""
    merged: list[Any] = []
    for size, stride in ((geometry.shape[dim], geometry.strides[dim]) for dim in dims):
        if known(size == 1):
            continue
        if merged and known(merged[-1] == size * stride):
            merged[-2:] = merged[-2] * size, stride
        else:
            merged += size, stride
    return merged


def _role(written: Geometry, dim: int, pool: Geometry) -> int | None:
    """Which of the pool's dimensions a dimension that has no index is."""
    if known(written.shape[dim] == 1):
        return None
    roles = (
        role for role in (HEADS, SIZE) if equal(_merged(written, [dim]), _merged(pool, [role]))
    )
    return require(next(roles, None), _ANOTHER_PART)


def read(pool: Version, versions: Versions, batch: Any, count: Any) -> tuple[Write, list[Node]]:
    """The write of `count` tokens in each of `batch` rows, and the update that makes it."""
    geometries = {update: versions.of(update).geometry for update in pool.updates}  # type: ignore[union-attr]
    own = [
        u for u, geometry in geometries.items() if known(geometry.offset == pool.geometry.offset)
    ]
    require(own, _ANOTHER_PART)
    require(len(own) == 1, "the pool is written more than once")
    update, written = own[0], geometries[own[0]]
    require(calls(update, aten.index_put), "the pool is not written by index")
    require(not argument(update, 3, "accumulate", False), "it adds to the pool")

    indexing, tokens = Indexing.of(update), argument(update, 2)
    require(equal(_merged(written, indexing.dims), _merged(pool.geometry, [0, 2])), _ANOTHER_PART)
    others = [dim for dim in range(len(written.shape)) if dim not in indexing.dims]
    roles = [_role(written, dim, pool.geometry) for dim in others]
    sizes = [written.shape[dim] for dim in others]
    require(known(math.prod(written.shape) == math.prod(pool.geometry.shape)), _ANOTHER_PART)
    has_all = unify([math.prod(indexing.shape)], [batch * count])
    require(has_all, "it has more or fewer queries than new tokens")
    first = indexing.result_dims.start
    sizes[first:first], roles[first:first] = [batch, count], [BATCH, SLOTS]
    counts = [value(tokens).numel()], [math.prod(sizes)]
    require(unify(*counts) and equal(*counts), "the new tokens may be broadcast")
    require(dtype(tokens) == dtype(update), "the new tokens have another dtype than the pool")
    require(value(tokens).device == value(update).device, "the new tokens are on another device")
    return PagedWrite(tokens, sizes, roles, None, indexing=indexing), own
