"""Read the tensors around the experts' matmuls, whatever shapes they are given on the way."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ntcompile.fx.layouts import Layout, generic_shape, is_move, moved_from
from ntcompile.fx.nodes import argument, aten, calls, is_tensor, prims, shape, value
from ntcompile.fx.rule import Decline
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_widening


def count(node: Node) -> int:
    return math.prod(generic_shape(node))


def sources(node: Node) -> Iterator[Layout]:
    """The layouts of `node` over itself, and over each tensor that it is a move of."""
    moves: list[Node] = []
    while True:
        layout = Layout.whole(node, generic_shape(node))
        try:
            for move in reversed(moves):
                layout = layout.moved(move)
        except Decline:
            return
        yield layout
        if not (is_move(node) or is_widening(node)):
            return
        moves += [node] if is_move(node) else []
        node = moved_from(node)


def repeating(
    layouts: Iterator[Layout], sizes: tuple[int, ...], repeated: int | None
) -> Node | None:
    """The earliest source that, with dimension `repeated` put into it, gives those `sizes`."""
    own = tuple(1 if dim == repeated else size for dim, size in enumerate(sizes))
    found = None
    for layout in layouts:
        if math.prod(layout.shape) == math.prod(sizes) and count(layout.base) == math.prod(own):
            wanted = Layout.whole(layout.base, own).repeated(sizes)
            if layout.reshaped((math.prod(sizes),)) == wanted.reshaped((math.prod(sizes),)):
                found = layout.base
    return found


def broadcast_sources(operand: Any, result: Node) -> Iterator[Layout]:
    """`sources` of an operand of an elementwise `result`, in the shape of that."""
    if is_tensor(operand):
        yield from (layout.repeated(generic_shape(result)) for layout in sources(operand))


def is_range(node: Any, start: int = 0, length: Any = None) -> bool:
    is_iota = calls(node, prims.iota) and (node.kwargs["start"], node.kwargs["step"]) == (start, 1)
    return is_iota and (length is None or equal(shape(node), [length]))


def _row_indices(node: Node) -> Node | None:
    """The indices of a `gather` or a `scatter_add` that takes whole rows."""
    tensor, dim, index = first_input(node), argument(node, 1), argument(node, 2)
    if dim not in (0, -value(tensor).ndim) or not equal(shape(index)[1:], shape(tensor)[1:]):
        return None
    rows, *others = generic_shape(index)
    return repeating(sources(index), (rows, math.prod(others)), repeated=1)


def indexed(node: Any) -> tuple[Node, Node] | None:
    """The tensor and the indices of `tensor[indices]`."""
    if calls(node, aten.index.Tensor) and len(node.args[1]) == 1:
        return node.args[0], node.args[1][0]
    if calls(node, aten.gather) and (index := _row_indices(node)):
        return node.args[0], index
    return None


def scattered_sum(node: Any) -> tuple[Node, Node, Node] | None:
    """The operands of `start.index_add(0, index, terms)`."""
    index = None
    if calls(node, aten.index_put) and argument(node, 3, "accumulate") and len(node.args[1]) == 1:
        index, terms = node.args[1][0], node.args[2]
    elif calls(node, aten.index_add) and node.args[1] == 0 and node.kwargs.get("alpha", 1) == 1:
        index, terms = node.args[2:4]
    elif calls(node, aten.scatter_add) and equal(shape(node.args[2]), shape(node.args[3])):
        index, terms = _row_indices(node), node.args[3]
    return (first_input(node), index, terms) if index else None
