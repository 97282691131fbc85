"""Look through the nodes that move elements or change their type, and compute nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile.fx.nodes import (
    FLOATS,
    argument,
    aten,
    calls,
    dtype,
    follow_single_user,
    is_pure,
    is_tensor,
    prims,
    shape,
    users,
    value,
)
from ntcompile.fx.sizes import equal, hint, known
from ntcompile.ops.base import strides_in_order

_RESHAPES = (aten.view.default, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unbind)
_COPIES = (aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy)
_VIEWS = (*_RESHAPES, aten.alias, aten.detach, aten.permute, aten.expand, aten.slice, aten.select)
_MAX_SEARCHED = 12


def first_input(node: Node) -> Any:
    return node.args[0]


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


def keeps_columns(node: Any) -> bool:
    """Whether `node` is a reshape that leaves the last dimension alone."""
    return is_reshape(node) and equal(shape(node)[-1:], shape(first_input(node))[-1:])


def is_broadcast(node: Any) -> bool:
    """Whether `node` broadcasts to what its source broadcasts to."""
    if not (calls(node, aten.expand) or is_reshape(node)):
        return False
    sizes, before = shape(node), shape(first_input(node))
    return calls(node, aten.expand) or equal(sizes, [1] * (len(sizes) - len(before)) + before)


def walk_while(node: Any, through: Any) -> Iterator[Any]:
    """`node`, its source, and so on, ending with the first that `through` rejects."""
    yield node
    while through(node):
        node = first_input(node)
        yield node


def skip_while(node: Any, through: Any) -> Any:
    *_, last = walk_while(node, through)
    return last


def widened(node: Any) -> Any:
    """The earliest node with exactly these values: what a kernel should read."""
    return skip_while(node, is_widening)


def uncast(node: Any) -> Any:
    """The node that computed these values, before any rounding: what a formula should match."""
    return skip_while(node, is_conversion)


def exact(node: Any) -> Any:
    """The earliest node with these elements in this order."""
    return skip_while(node, lambda node: is_reshape(node) or is_widening(node))


def is_elementwise(node: Node) -> bool:
    """Whether each element of `node` comes from one element of each operand."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or is_view(node) or is_reshape(node) or is_cast(node)


def nearby_sources(node: Node, through: Callable[[Node], Any] = is_tensor) -> Iterator[Node]:
    """`node`, and what a few elementwise steps compute it from: where to look for a near miss."""
    pending = [node]
    for node in pending:
        yield node
        if len(pending) < _MAX_SEARCHED and is_elementwise(node):
            pending += filter(through, map(exact, filter(is_tensor, node.all_input_nodes)))


def with_rounding(node: Node) -> Node:
    """`node`, or the cast to a narrower type that is its only use."""
    same = follow_single_user(node, is_identity)[-1]
    chain = follow_single_user(same, is_conversion)
    return chain[1] if len(chain) > 1 and not is_widening(chain[1]) else node


def is_view(node: Any) -> bool:
    if calls(node, operator.getitem):
        return calls(first_input(node), *_SPLITS)
    if calls(node, aten.reshape):  # It copies when it must.
        return value(node).untyped_storage() is value(first_input(node)).untyped_storage()
    return calls(node, *_VIEWS, *_SPLITS)


def view_root(node: Node) -> Node:
    """The tensor that `node` is a view of, or an exact widening of."""
    return skip_while(node, lambda node: is_view(node) or is_widening(node))


def view_chain(node: Node) -> list[Node]:
    """`node` and the tensors that it is a view of. The last owns the memory."""
    return [view for view in walk_while(node, is_view) if is_tensor(view)]


class Geometry(NamedTuple):
    """Where a view's elements lie in the node that owns them."""

    base: Node
    shape: list[Any]
    strides: list[Any]
    offset: Any

    @classmethod
    def of(cls, node: Node) -> Geometry:
        tensor = value(node)
        return cls(
            view_chain(node)[-1], shape(node), list(tensor.stride()), tensor.storage_offset()
        )

    def matches(self, other: Geometry) -> bool:
        return (
            self.base is other.base
            and equal([self.offset, *self.shape], [other.offset, *other.shape])
            and same_strides(self.shape, self.strides, other.strides)
        )


def same_strides(sizes: Sequence[Any], left: Sequence[Any], right: Sequence[Any]) -> bool:
    return all(known(size == 1) or known(a == b) for size, a, b in zip(sizes, left, right))


def is_dense(node: Node, order: Sequence[int]) -> bool:
    """Whether `node` lies in memory in `order`, with no gaps. Asking adds no guard."""
    return same_strides(shape(node), value(node).stride(), strides_in_order(shape(node), order))


def simplest(node: Node) -> Node:
    """The earliest node that is the same view."""
    geometry = Geometry.of(node)
    return next(view for view in reversed(view_chain(node)) if Geometry.of(view).matches(geometry))


def same_rows(left: Node, right: Node) -> bool:
    """Whether two tensors are one reshape of one node."""
    same_source = skip_while(left, is_reshape) is skip_while(right, is_reshape)
    return same_source and equal(shape(left), shape(right))


def readers(tensor: Node) -> list[Node]:
    """The users of `tensor` and of its reshapes."""
    pending = [tensor]
    found: list[Node] = []
    for node in pending:
        for user in users(node):
            (pending if is_reshape(user) else found).append(user)
    return found


def same_values(left: Any, right: Any, depth: int = 2) -> bool:
    """Whether two tensors are one view of one node, or the same few steps from the same nodes."""
    if not (is_tensor(left) and is_tensor(right)):
        return False
    left, right = widened(left), widened(right)
    if left is right or Geometry.of(left).matches(Geometry.of(right)):
        return True
    if (
        depth == 0
        or left.target != right.target
        or not is_pure(left)
        or dtype(left) != dtype(right)
    ):
        return False
    return left.kwargs == right.kwargs and _same_arguments(left.args, right.args, depth - 1)


def _same_arguments(left: Any, right: Any, depth: int) -> bool:
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        pairs = zip(left, right)
        return len(left) == len(right) and all(_same_arguments(a, b, depth) for a, b in pairs)
    return left == right or same_values(left, right, depth)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions of a dense tensor, outermost first."""

    def extent(dim: int) -> tuple[float, bool]:
        stride = hint(tensor.stride(dim))
        return math.inf if stride is None else stride, not known(tensor.shape[dim] == 1)

    return sorted(range(tensor.ndim), key=extent, reverse=True)


def dims_in(view: Geometry, whole: Geometry) -> list[int] | None:
    """The dimension of `whole` for each of `view`, if one is a permutation of the other.

    Dimensions of size one are left out.
    """

    def spanning(geometry: Geometry) -> dict[int, tuple[Any, Any]]:
        dims = enumerate(zip(geometry.shape, geometry.strides))
        return {dim: pair for dim, pair in dims if not known(pair[0] == 1)}

    unused, dims = spanning(whole), []
    for pair in spanning(view).values():
        dim = next((dim for dim, other in unused.items() if equal(pair, other)), None)
        if dim is None:
            return None
        dims.append(dim)
        del unused[dim]
    return dims if not unused and known(view.offset == whole.offset) else None
