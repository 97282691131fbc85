"""Follow the axes of a recurrence back through the graph.

A `Layout` here is a node whose dimensions are made of those axes. Each axis has its own stride,
so far from the others that a digit's stride tells which axis it is a part of.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.layouts import SYMBOLIC, Digit, Layout, generic_shape
from ntcompile.fx.nodes import argument, aten, calls, shape, value
from ntcompile.fx.rule import Decline
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import holds, is_conversion, is_reshape, is_widening

# `SUMMED` runs over a key's elements too, inside a sum.
VALUE, KEY, SUMMED, HEAD, TOKEN, BATCH = (SYMBOLIC ** (8 * place) for place in range(6))
_AXES = BATCH, TOKEN, HEAD, SUMMED, KEY, VALUE


def _axis_of(digit: Digit) -> int:
    return next(axis for axis in _AXES if axis <= digit.stride)


def along(node: Node, *axes: int) -> Layout:
    """`node`, with one stride for each dimension."""
    sizes = generic_shape(node)
    return Layout(node, sizes, tuple((Digit(*pair),) * (pair[0] > 1) for pair in zip(sizes, axes)))


def axes_in(layout: Layout) -> set[int]:
    return {_axis_of(digit) for digits in layout.dims for digit in digits}


def on_axis(layout: Layout, old: int, new: int) -> Layout:
    def moved(digit: Digit) -> Digit:
        return Digit(digit.size, digit.stride // old * new) if _axis_of(digit) == old else digit

    return dataclasses.replace(layout, dims=tuple(tuple(map(moved, d)) for d in layout.dims))


def is_same(left: Layout, right: Layout) -> bool:
    return left.dims == right.dims and same_values(left.base, right.base)


def reshaped(layout: Layout, node: Node) -> Layout | None:
    """`node`, which has the same elements in the same order."""
    sizes = generic_shape(node)
    with contextlib.suppress(Decline):
        if math.prod(sizes) == math.prod(layout.shape) > 0:
            return dataclasses.replace(layout.reshaped(sizes), base=node)
    return None


def broadcast_from(layout: Layout, node: Node) -> Layout:
    sizes = generic_shape(node)
    dims = layout.dims[len(layout.dims) - len(sizes) :]
    return Layout(
        node, sizes, tuple(digits if size > 1 else () for size, digits in zip(sizes, dims))
    )


def assigned(node: Any) -> Node | None:
    """What `node` is, if it assigns to all of a tensor."""
    if not calls(node, aten.copy, aten.select_scatter, aten.slice_scatter):
        return None
    source = argument(node, 1)
    is_alike = value(source).device == value(node).device and value(source).is_floating_point()
    is_whole = known(value(source).numel() == value(node).numel())
    return source if is_alike and is_whole and value(node).is_floating_point() else None


def _moved_from(layout: Layout, may_round: bool) -> Layout | None:
    node = layout.base
    if (source := assigned(node)) is not None:
        is_exact = holds(value(node).dtype, value(source).dtype)
        return reshaped(layout, source) if may_round or is_exact else None
    if is_reshape(node) or is_widening(node) or (may_round and is_conversion(node)):
        return reshaped(layout, first_input(node))
    if calls(node, aten.expand):
        return broadcast_from(layout, first_input(node))
    if not calls(node, aten.permute):
        return None
    order = [dim % len(layout.dims) for dim in argument(node, 1)]
    back = layout.permuted([order.index(dim) for dim in range(len(order))])
    return dataclasses.replace(back, base=first_input(node))


def _sources(layout: Layout | None, may_round: bool) -> Iterator[Layout]:
    while layout is not None:
        yield layout
        layout = _moved_from(layout, may_round)


def computed(layout: Layout) -> Layout:
    """The node that computed these elements, before any rounding: what a formula should match."""
    *_, last = _sources(layout, may_round=True)
    return last


def _order(layout: Layout) -> list[int]:
    return sorted(range(len(layout.dims)), key=lambda d: [-x.stride for x in layout.dims[d][:1]])


@dataclasses.dataclass(frozen=True)
class Axes:
    """For each axis, a node and the dimension that has its size. A missing one has size one."""

    examples: dict[int, tuple[Node, int]]

    def size(self, axis: int, sizes_of: Callable[[Node], Any] = shape) -> Any:
        node, dim = self.examples.get(KEY if axis == SUMMED else axis, (None, 0))
        return 1 if node is None else sizes_of(node)[dim]

    def _digits(self, layout: Layout) -> dict[int, Digit] | None:
        """None unless a view has one dimension for each axis. Neighbouring heads may be one."""
        (digits,) = layout.permuted(_order(layout)).reshaped([math.prod(layout.shape)]).dims
        found = {_axis_of(digit): digit for digit in digits}
        for axis, (size, stride) in found.items():
            repeats = stride // axis if axis == HEAD and stride < HEAD * SYMBOLIC else 1
            if size * repeats != self.size(axis, generic_shape) or stride != axis * repeats:
                return None
        is_sorted = [*found] == sorted(found, reverse=True)
        return found if is_sorted and len(found) == len(digits) else None

    def stored(self, layout: Layout) -> Layout:
        """The earliest node with exactly these elements: what a kernel should read."""
        sources = reversed(list(_sources(layout, may_round=False)))
        return next(filter(self.is_viewable, sources), layout)

    def is_viewable(self, layout: Layout) -> bool:
        return self._digits(layout) is not None

    def heads(self, layout: Layout) -> Any:
        """How many it has that may differ."""
        digit = (self._digits(layout) or {}).get(HEAD)
        return 1 if digit is None else self.size(HEAD) // (digit.stride // HEAD)

    def view(self, edit: Editor, layout: Layout, axes: tuple[int, ...], heads: Any) -> Node:
        """With a dimension for each of `axes`, and this many heads."""
        present, place, own = axes_in(layout), axes.index(HEAD), self.heads(layout)
        sizes = [self.size(axis) if axis in present else 1 for axis in axes]
        wanted = [self.size(axis) for axis in axes]
        sizes[place], wanted[place] = own, heads
        node = edit.reshape(edit.permute(layout.base, _order(layout)), sizes)
        if not (known(own == heads) or known(own == 1)):
            node = edit.call(aten.unsqueeze.default, node, place + 1)
            node = edit.expand(node, [*wanted[:place], own, heads // own, *wanted[place + 1 :]])
            return edit.call(aten.reshape.default, node, edit.find_sizes(wanted))
        return node if equal(sizes, wanted) else edit.expand(node, wanted)
