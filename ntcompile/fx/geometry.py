"""Where a view's elements lie in memory, and whether two nodes have the same ones."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ntcompile.fx.nodes import dtype, is_pure, is_tensor, shape, value
from ntcompile.fx.search import skip_while, walk_while
from ntcompile.fx.sizes import equal, hint, known, spanning_dims
from ntcompile.fx.views import is_reshape, is_view, widened
from ntcompile.ops.base import strides_in_order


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
        return cls.within(view_chain(node)[-1], value(node))

    @classmethod
    def within(cls, base: Node, view: torch.Tensor) -> Geometry:
        return cls(base, list(view.shape), list(view.stride()), view.storage_offset())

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
        return {d: (geometry.shape[d], geometry.strides[d]) for d in spanning_dims(geometry.shape)}

    unused, dims = spanning(whole), []
    for pair in spanning(view).values():
        dim = next((dim for dim, other in unused.items() if equal(pair, other)), None)
        if dim is None:
            return None
        dims.append(dim)
        del unused[dim]
    return dims if not unused and known(view.offset == whole.offset) else None


def inputs_by_storage(graph: Graph) -> dict[Any, list[Node]]:
    found = collections.defaultdict(list)
    for node in filter(is_tensor, graph.find_nodes(op="placeholder")):
        if value(node).layout == torch.strided:
            found[value(node).untyped_storage()].append(node)
    return found
