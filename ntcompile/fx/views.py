"""Look through the nodes that move elements or change their type, and compute nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.nodes import (
    FLOATS,
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    item_of,
    prims,
    shape,
    value,
)
from ntcompile.fx.search import first_input, follow_single_user, search, skip_while
from ntcompile.fx.sizes import equal, known

_RESHAPES = (aten.view.default, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unbind)
_COPIES = (aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy)
_VIEWS = (*_RESHAPES, aten.alias, aten.detach, aten.permute, aten.expand, aten.slice, aten.select)
# How many nodes count as near. A look-alike that is further off gets no reason.
_NEARBY = 12


def is_cast(node: Any) -> bool:
    return calls(node, prims.convert_element_type)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has every value of `narrow`, both being types that the kernels take."""
    return narrow in FLOATS and wide in (narrow, torch.float32)


def _keeps_dtype(node: Node) -> bool:
    return dtype(node) == dtype(first_input(node))


def is_identity(node: Any) -> bool:
    """Whether `node` has the shape, the dtype and the values of its source."""
    if is_cast(node):
        return _keeps_dtype(node)
    if calls(node, *_RESHAPES, aten.expand, aten.slice):
        return equal(shape(node), shape(first_input(node)))
    if calls(node, aten.mul):  # Decompositions leave factors of one, as that of `addcmul` does.
        return argument(node, 1) == 1 and is_tensor(first_input(node)) and _keeps_dtype(node)
    return calls(node, *_COPIES)


def is_widening(node: Any) -> bool:
    return is_identity(node) or (is_cast(node) and holds(dtype(node), dtype(first_input(node))))


def is_conversion(node: Any) -> bool:
    """Whether `node` is its source, at most rounded to another floating-point type."""
    floats = is_cast(node) and value(node).is_floating_point()
    return is_identity(node) or (floats and value(first_input(node)).is_floating_point())


def is_reshape(node: Any) -> bool:
    """Whether `node` has the elements of its source, in the same order."""
    if calls(node, aten.permute):
        sizes = shape(first_input(node))
        moved = [dim % len(sizes) for dim in argument(node, 1) if not known(sizes[dim] == 1)]
        return moved == sorted(moved)
    if calls(node, aten.expand, aten.slice, aten.select):
        return known(value(node).numel() == value(first_input(node)).numel())
    return calls(node, *_RESHAPES) or is_identity(node)


def is_exact(node: Any) -> bool:
    """Whether `node` has the values of its source, in any shape."""
    return is_reshape(node) or is_widening(node)


def is_transparent(node: Any) -> bool:
    """The same, but it may round them."""
    return is_reshape(node) or is_conversion(node)


def keeps_columns(node: Any) -> bool:
    """Whether `node` is a reshape that leaves the last dimension alone."""
    return is_reshape(node) and equal(shape(node)[-1:], shape(first_input(node))[-1:])


def is_broadcast(node: Any) -> bool:
    """Whether `node` broadcasts to what its source broadcasts to."""
    if not (calls(node, aten.expand) or is_reshape(node)):
        return False
    sizes, before = shape(node), shape(first_input(node))
    return calls(node, aten.expand) or equal(sizes, [1] * (len(sizes) - len(before)) + before)


def widened(node: Any) -> Any:
    """The earliest node with exactly these values: what a kernel should read."""
    return skip_while(node, is_widening)


def uncast(node: Any) -> Any:
    """The node that computed these values, before any rounding: what a formula should match."""
    return skip_while(node, is_conversion)


def exact(node: Any) -> Any:
    """The earliest node with these elements in this order."""
    return skip_while(node, is_exact)


def flat(node: Any) -> Any:
    """The node that computed these elements, in this order and before any rounding."""
    return skip_while(node, is_transparent)


def is_elementwise(node: Node) -> bool:
    """Whether each element of `node` comes from one element of each operand."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or is_view(node) or is_reshape(node) or is_cast(node)


def nearby_sources(node: Node, through: Callable[[Node], Any] = is_tensor) -> Iterator[Node]:
    """`node`, and what a few elementwise steps compute it from: where to look for a near miss."""

    def sources(step: Node) -> Iterator[Node]:
        tensors = filter(is_tensor, step.all_input_nodes if is_elementwise(step) else ())
        return filter(through, map(exact, tensors))

    return search([node], sources, _NEARBY)


def with_rounding(node: Node) -> Node:
    """`node`, or the cast to a narrower type that is its only use."""
    same = follow_single_user(node, is_identity)[-1]
    chain = follow_single_user(same, is_conversion)
    return chain[1] if len(chain) > 1 and not is_widening(chain[1]) else node


def is_view(node: Any) -> bool:
    if calls(node, aten.reshape):  # It copies when it must.
        return value(node).untyped_storage() is value(first_input(node)).untyped_storage()
    return calls(node, *_VIEWS, *_SPLITS) or item_of(node, None, *_SPLITS) is not None


def view_root(node: Node) -> Node:
    """The tensor that `node` is a view of, or an exact widening of."""
    return skip_while(node, lambda node: is_view(node) or is_widening(node))
