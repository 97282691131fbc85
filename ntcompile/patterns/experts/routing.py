"""How the pairs of a token and an id meet their experts: by a gather, or by a sort."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.layouts import generic_shape
from ntcompile.fx.nodes import (
    GROUPED_MM_FALLBACK,
    argument,
    aten,
    calls,
    dtype,
    item_of,
    shape,
    value,
)
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, skip_while
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import flat, is_reshape
from ntcompile.patterns.experts.operands import count, indexed, is_range, repeating, sources

UNSORTED = "its tokens are grouped in a way that is new to us"


def is_grouped_matmul(node: Any) -> bool:
    if calls(node, aten._grouped_mm):
        return not any(node.args[3:]) and not any(node.kwargs.values())
    return calls(node, GROUPED_MM_FALLBACK)


def _limited(ids: Node, clamp: Any, limit: int) -> Node | None:
    ids = skip_while(ids, is_reshape)
    return first_input(ids) if calls(ids, clamp) and constant(argument(ids, 1)) == limit else None


def unclamped(ids: Node, num_experts: int) -> tuple[Node, str]:
    """The ids of a gather, and what becomes of those that are out of bounds."""
    below = _limited(ids, aten.clamp_max, num_experts - 1)
    inside = below and _limited(below, aten.clamp_min, 0)
    return (inside, "clamp") if inside and dtype(inside) == dtype(ids) else (ids, "wrap")


def _item(node: Any, index: int, producer: Any) -> Node | None:
    return item_of(skip_while(node, is_reshape), index, producer)


class Sorting(NamedTuple):
    """The pairs in the order of their ids, as a grouped matmul wants them."""

    sort: Node

    @classmethod
    def undone_by(cls, node: Node) -> tuple[Sorting, Node] | None:
        """The sorting and the sorted rows, if `node` has those rows back in their places."""
        sort = None
        if pair := indexed(node):
            rows, inverse = pair
            if again := _item(inverse, 1, aten.sort):
                sort = _item(first_input(again), 1, aten.sort) if _is_ascending(again) else None
            elif (scattered := cls.undone_by(inverse)) and is_range(scattered[1]):
                sort = scattered[0].sort
        elif calls(node, aten.index_put) and len(argument(node, 1)) == 1:
            rows = argument(node, 2)
            if not argument(node, 3, "accumulate") and equal(shape(rows), shape(node)):
                sort = _item(argument(node, 1)[0], 1, aten.sort)
        return (cls(sort), rows) if sort and _is_plain(sort) else None

    @classmethod
    def of_tokens(cls, index: Node) -> tuple[Sorting, int] | None:
        """The sorting and the count of ids a token, if `index` is each sorted pair's token."""
        index = skip_while(index, is_reshape)
        if calls(index, aten.div.Tensor_mode, aten.floor_divide):
            order, top_k = first_input(index), argument(index, 1)
        elif pair := indexed(index):
            tokens, order = pair
            origin = [*sources(tokens)][-1].base
            top_k = count(tokens) // count(origin)
            sizes = count(origin), top_k
            if not is_range(origin) or repeating(sources(tokens), sizes, repeated=1) is not origin:
                return None
        else:
            return None
        sort = _item(order, 1, aten.sort)
        return (cls(sort), top_k) if sort and _is_plain(sort) and type(top_k) is int else None

    @property
    def ids(self) -> Node:
        return first_input(self.sort)

    def is_order(self, node: Any) -> bool:
        return _item(node, 1, aten.sort) is self.sort

    def is_sorted_ids(self, node: Any) -> bool:
        if pair := indexed(skip_while(node, is_reshape)):
            return flat(pair[0]) is flat(self.ids) and self.is_order(pair[1])
        return _item(node, 0, aten.sort) is self.sort

    def chooses_by(self, node: Node, num_experts: int) -> bool:
        return self.is_sorted_ids(_limited(node, aten.clamp_max, num_experts - 1) or node)

    def before(self, node: Node) -> Node:
        """The tensor that `node` has in sorted order."""
        tensor, order = require(indexed(flat(node)), UNSORTED)
        require(self.is_order(order), UNSORTED)
        return tensor

    def tokens(self, rows: Node, top_k: int) -> Node:
        """x, if `rows` is its token for each sorted pair."""
        x, index = require(indexed(flat(rows)), UNSORTED)
        if Sorting.of_tokens(index) == (self, top_k):
            return x
        pairs = count(self.ids)
        sizes = pairs // top_k, top_k, count(x) // pairs
        require(self.is_order(index) and generic_shape(x)[0] == pairs, UNSORTED)
        return require(repeating(sources(x), sizes, repeated=1), UNSORTED)

    def unmasked(self, node: Node) -> tuple[Node, Any]:
        """What `node` is for ids below some number, and that number, if it is zero for others."""
        if calls(node, aten.where) and constant(argument(node, 1)) == 0:
            test = skip_while(first_input(node), is_reshape)
            is_by_row = known(shape(first_input(node))[-1] == 1)
            if is_by_row and calls(test, aten.ge) and self.is_sorted_ids(first_input(test)):
                return argument(node, 2), constant(argument(test, 1))
        return node, None

    def is_in_bounds(self, num_experts: int) -> bool:
        ids = skip_while(self.ids, is_reshape)
        if calls(ids, aten.remainder):  # As in routing by a hash.
            return 0 < (constant(argument(ids, 1)) or 0) <= num_experts
        if (top_k := _item(ids, 1, aten.topk)) is None:
            return False
        return known(shape(first_input(top_k))[argument(top_k, 2, "dim", -1)] <= num_experts)


def _is_ascending(sort: Node) -> bool:
    return not argument(sort, 2, "descending")


def _is_plain(sort: Node) -> bool:
    return _is_ascending(sort) and value(first_input(sort)).ndim == 1
