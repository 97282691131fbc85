"""The indices with which a pool of pages is read or written."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.fx import is_erased
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.memo import shared_by_layers
from ntcompile.fx.nodes import argument, aten, is_index, prims, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.search import MAX_DEPTH, first_input
from ntcompile.fx.sizes import equal, unify


@dataclasses.dataclass
class Indexing:
    """`indices` pick from the dimensions `dims` of a tensor, which have `sizes`."""

    indices: list[Node]
    dims: list[int]
    sizes: list[Any]

    @classmethod
    def of(cls, node: Node) -> Indexing:
        """Of an `index` or an `index_put`."""
        pool = first_input(node)
        given = {dim: index for dim, index in enumerate(argument(node, 1)) if index is not None}
        for index in given.values():
            require(is_index(index), "an index is no integer")
            require(value(index).device == value(pool).device, "an index is on another device")
        return cls(list(given.values()), list(given), [shape(pool)[dim] for dim in given])

    @property
    def shape(self) -> list[Any]:
        return list(torch.broadcast_shapes(*map(shape, self.indices)))

    @property
    def result_dims(self) -> range:
        """Where `shape` stands in the result: first, unless the indices are neighbours."""
        first = self.dims[0] if self.dims[-1] - self.dims[0] < len(self.dims) else 0
        return range(first, first + len(self.shape))

    def is_same_as(self, other: Indexing) -> bool:
        pairs = zip(self.indices, other.indices)
        alike = all(equal(shape(a), shape(b)) and same_values(a, b, MAX_DEPTH) for a, b in pairs)
        return alike and unify(self.sizes, other.sizes)

    def flat(self, edit: Editor, place: Node) -> Node:
        """One int32 index into the flattened dimensions, which a kernel can trust."""
        made = shared_by_layers(place.graph, "page tables")
        identity = (*self.indices, *map(as_sympy, self.sizes))
        if identity in made and not is_erased(made[identity]):
            return made[identity]
        edit, flat = edit.at(place, shared=True), None
        for index, size in zip(self.indices, edit.find_sizes(self.sizes)):
            options = {"dtype": torch.int32, "device": value(index).device, "requires_grad": False}
            numbers = edit.call(prims.iota.default, size, start=0, step=1, **options)
            # Inductor never builds `numbers`, but wraps a negative index and checks its range.
            checked = edit.call(aten.index.Tensor, numbers, [index])
            if flat is not None:
                checked = edit.call(
                    aten.add.Tensor, edit.call(aten.mul.Tensor, flat, size), checked
                )
            flat = made[identity] = checked
        return made[identity]
