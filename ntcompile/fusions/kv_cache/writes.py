"""The spellings of a write of new tokens to a cache."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.indices import formula, shifts_by_one
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_index, is_tensor, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import scalar, stored_item
from ntcompile.fx.search import MAX_DEPTH, first_input, skip_while
from ntcompile.fx.sizes import equal, known, spanning_dims, unify
from ntcompile.fx.views import is_reshape

BATCH, HEADS, SLOTS, SIZE = range(4)


@dataclasses.dataclass
class Write:
    """`tokens` broadcasts to `sizes`, whose dimensions have `roles`. Any other has one element."""

    tokens: Node
    sizes: list[Any]
    roles: list[int | None]
    # None is the last slot. It has an element for each of `rows` and, unless `consecutive`, token.
    position: Node | None
    rows: Any = 1
    consecutive: bool = False
    rolls: bool = False

    def size_of(self, role: int) -> Any:
        return self.sizes[self.roles.index(role)] if role in self.roles else 1

    def has_the_position_of(self, other: Write) -> bool:
        alike = (self.consecutive, self.rolls) == (other.consecutive, other.rolls)
        alike &= equal([self.rows, self.size_of(SLOTS)], [other.rows, other.size_of(SLOTS)])
        if self.position is None or other.position is None:
            return alike and self.position is other.position
        return alike and same_values(self.position, other.position, MAX_DEPTH)

    @property
    def has_a_head_in_each_row(self) -> bool:
        return self.roles[-1] == SIZE and equal(shape(self.tokens)[-1:], self.sizes[-1:])

    def as_heads(self, edit: Editor, tokens: Node) -> Node:
        """`self.tokens`, or a table with a row for each of its, as [batch, heads, tokens, size]."""
        sizes, result = list(self.sizes), list(map(self.size_of, range(4)))
        if self.has_a_head_in_each_row:
            sizes[-1] = result[-1] = shape(tokens)[-1]
        if not known(value(tokens).numel() == math.prod(sizes)):
            leading = [1] * (value(tokens).ndim - len(sizes))
            tokens = edit.expand(tokens, leading + sizes)
        if not equal(shape(tokens), sizes):
            tokens = edit.call(aten.reshape.default, tokens, edit.find_sizes(sizes))
        order = sorted(range(len(self.roles)), key=lambda dim: self.roles[dim] or 0)
        tokens = edit.call(aten.permute.default, tokens, order)
        return edit.call(aten.reshape.default, tokens, edit.find_sizes(result))

    def positions(self, edit: Editor) -> Node | None:
        if self.position is None:
            return None
        sizes = [self.rows, 1 if self.consecutive else self.size_of(SLOTS)]
        position = self.position
        if not known(value(position).numel() == sizes[0] * sizes[1]):  # A scatter's, broadcast.
            for dim, role in enumerate(self.roles):
                if role != SLOTS and (role != BATCH or known(self.rows == 1)):
                    position = edit.call(aten.slice.Tensor, position, dim, 0, 1)
        return edit.reshape(position, sizes)


def _counts_up(index: Node, dim: int) -> bool:
    """Whether each element of `index` is its place along `dim`, which counts from the end."""
    places = [
        sympy.Dummy(integer=True, nonnegative=True) for _ in range(max(value(index).ndim, -dim))
    ]
    sizes = [1] * (len(places) - value(index).ndim) + shape(index)
    return formula(index, places) == (0 if known(sizes[dim] == 1) else places[dim])


def _simplified(write: Write) -> Write:
    """`arange(count) + length` needs no kernel to compute it."""
    assert write.position is not None
    position = skip_while(write.position, is_reshape)
    write.position = position
    for steps, first in either_order(position, aten.add):
        if not (is_tensor(steps) and is_tensor(first)) or dtype(first) != dtype(position):
            continue
        is_one = known(value(first).numel() == 1) and value(first).device == value(position).device
        is_line = known(value(steps).numel() == write.size_of(SLOTS)) and known(write.rows == 1)
        if is_one and is_line and _counts_up(skip_while(steps, is_reshape), -1):
            return dataclasses.replace(
                write, position=skip_while(first, is_reshape), consecutive=True
            )
    return write


def _indexed(node: Node, roles: list[int | None]) -> Write:
    require(not argument(node, 3, "accumulate", False), "it adds to the cache")
    indices = {dim: index for dim, index in enumerate(argument(node, 1)) if index is not None}
    slots, sizes = roles.index(SLOTS), shape(node)
    others = [dim for dim in indices if dim != slots]
    by_row = len(others) == 1 and others[0] < slots
    by_row = by_row and (roles[others[0]] == BATCH or known(sizes[others[0]] == 1))
    require(slots in indices and (by_row or not others), "it indexes more than rows and positions")
    position, tokens = indices[slots], argument(node, 2)
    require(all(map(is_index, indices.values())), "an index is no integer")
    if not by_row:
        require(len(spanning_dims(shape(position))) <= 1, "its positions are a matrix")
        wanted = [*sizes[:slots], *shape(position), *sizes[slots + 1 :]]
        middle = [None if known(size == 1) else SLOTS for size in shape(position)]
        return Write(tokens, wanted, [*roles[:slots], *middle, *roles[slots + 1 :]], position)

    (batch,) = others
    grid = list(torch.broadcast_shapes(shape(indices[batch]), shape(position)))
    is_plain = len(grid) in (1, 2) and known(grid[0] == sizes[batch])
    is_plain = is_plain and known(value(indices[batch]).numel() == grid[0])
    require(
        is_plain and _counts_up(indices[batch], -len(grid)),
        "it writes only some rows, or in another order",
    )
    rest = [dim for dim in range(len(sizes)) if dim not in indices]
    # The indexed dimensions come first, unless they are neighbours.
    place = batch if slots == batch + 1 else 0
    wanted, new_roles = [sizes[dim] for dim in rest], [roles[dim] for dim in rest]
    wanted[place:place], new_roles[place:place] = grid, [BATCH, SLOTS][: len(grid)]
    own = [1] * (len(grid) - value(position).ndim) + shape(position)
    require(equal(own[1:], grid[1:]), "several tokens go to one slot")
    return Write(tokens, wanted, new_roles, position, rows=own[0])


def _scattered(node: Node, roles: list[int | None]) -> Write:
    _, dim, index, tokens = node.args
    assert isinstance(dim, int) and isinstance(index, Node) and isinstance(tokens, Node)
    slots, sizes = roles.index(SLOTS), shape(node)
    require(dim % len(sizes) == slots, "it does not scatter along the positions")
    sizes[slots] = shape(index)[slots]
    require(
        unify(shape(index), sizes) and unify(shape(tokens), sizes), "it writes a part of each token"
    )
    varies = {
        role
        for role, size, stride in zip(roles, sizes, value(index).stride())
        if not (known(size == 1) or known(stride == 0))
    }
    require(varies <= {BATCH, SLOTS}, "its positions differ within a token")
    in_order = BATCH not in varies or roles.index(BATCH) < slots or known(sizes[slots] == 1)
    require(in_order, "its positions are transposed")
    return Write(tokens, sizes, roles, index, sizes[roles.index(BATCH)] if BATCH in varies else 1)


def _is_last_slot(position: Node) -> bool:
    position = skip_while(position, is_reshape)
    if position.op == "get_attr" and known(value(position).numel() == 1):
        return stored_item(position) == -1
    return scalar(position) == -1


def _appended(node: Node, roles: list[int | None]) -> Write:
    """`cat([cache[1:], token])`"""
    (kept, token), slots = first_input(node), roles.index(SLOTS)
    dims = {argument(n, 1, "dim", 0) % len(roles) for n in (node, kept)}
    drops_first = dims == {slots} and argument(kept, 2) == 1 and argument(kept, 4, "step", 1) == 1
    require(drops_first and equal(shape(token)[slots:][:1], [1]), "it does not shift by one token")
    return Write(token, shape(token), roles, None, rolls=True)


def read(updates: Sequence[Node], roles: list[int | None]) -> Write:
    """The updates of one cache. `roles` has the attention's dimension for each of the cache's."""
    *earlier, last = updates
    rolls = len(earlier) == 1 and shifts_by_one(earlier[0], roles.index(SLOTS))
    require(rolls or not earlier, "the cache is written more than once")
    require(not calls(last, aten.index), "the cache is only reordered")
    if calls(last, aten.cat):
        require(not rolls, "the cache is shifted twice")
        write = _appended(last, roles)
    else:
        write = (_indexed if calls(last, aten.index_put) else _scattered)(last, roles)
        assert write.position is not None
        on_device = value(write.position).device == value(last).device
        if known(write.size_of(SLOTS) == 1) and _is_last_slot(write.position):
            write.position = None
        else:
            require(on_device, "the position is on another device")
            is_dense = known(value(write.position).numel() == write.rows * write.size_of(SLOTS))
            write = _simplified(write) if is_dense else write
        write.rolls = rolls
    require(dtype(write.tokens) == dtype(last), "the new tokens have another dtype than the cache")
    require(
        value(write.tokens).device == value(last).device, "the new tokens are on another device"
    )
    pairs = zip(reversed(shape(write.tokens)), reversed(write.sizes))
    require(
        all(known(a == 1) or unify([a], [b]) for a, b in pairs), "the new tokens may be broadcast"
    )
    return write
