"""Read a counted tensor as `relu(a @ b + bias) ** 2 * factor`. All but the matmul is optional."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.algebra import either_order, square_of
from ntcompile.fx.matmuls import Matmul
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_tensor, shape
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, search, walk_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_cast, is_exact, is_reshape, widened


class Counted(NamedTuple):
    matmul: Matmul
    # The value before the square and the factor.
    unsquared: Node
    is_rectified: bool
    is_squared: bool = False
    factor: Node | None = None


def _rows(node: Any, through: Any = is_reshape) -> Any:
    """The earliest node with these rows. An `einsum` reaches it through other shapes."""
    if not is_tensor(node):
        return node
    sources = walk_while(node, through)
    return [source for source in sources if equal(shape(source)[-1:], shape(node)[-1:])][-1]


def _exact(node: Any) -> Any:
    return _rows(node, is_exact)


def _rectified(node: Node) -> Node | None:
    """The x of `relu(x)`."""
    if calls(node, aten.relu):
        return first_input(node)
    # A clamp of 16-bit values is traced in float32, and cast back.
    if (
        is_cast(node)
        and not is_cast(first_input(node))
        and (x := _rectified(first_input(node))) is not None
    ):
        return x if dtype(widened(x)) == dtype(node) else None
    is_clamp = calls(node, aten.clamp_min) and constant(argument(node, 1)) == 0
    return first_input(node) if is_clamp else None


def _affine(node: Node) -> Matmul | None:
    """The matmul that `node` is, with its bias."""
    if matmul := Matmul.of(node):
        require(not matmul.is_scaled, "the matmul is scaled")
        return matmul
    for term, bias in either_order(node, aten.add):
        if (matmul := Matmul.of(_rows(term))) and not matmul.bias and is_tensor(bias):
            added = "what is added to the matmul"
            require(dtype(node) == dtype(term), f"{added} has a wider type")
            require(equal(shape(node), shape(term)), f"{added} is larger than the matmul")
            return matmul._replace(bias=bias)
    return None


def feeds_only(matmul: Node, result: Node) -> bool:
    """Whether nothing but `result` needs the steps from `matmul` to it."""

    def later_steps(node: Node) -> Iterator[Node]:
        return (
            user for user in node.users if node is not result and not calls(user, aten.sym_size)
        )

    return all(node <= result for node in search([matmul], later_steps, math.inf))


def _ungated(y: Node) -> Counted | None:
    squared = square_of(y)
    relu = y if squared is None else _exact(squared)
    inner = _rectified(relu)
    if inner is None and squared is not None:
        return None
    affine = _affine(y if inner is None else _exact(inner))
    return Counted(affine, relu, inner is not None, squared is not None) if affine else None


def read_counted(y: Node) -> Counted | None:
    if counted := _ungated(y):
        return counted
    for gate, factor in either_order(y, aten.mul):
        is_whole = all(is_tensor(n) and equal(shape(n), shape(y)) for n in (gate, factor))
        if is_whole and (counted := _ungated(_exact(gate))) and counted.is_rectified:
            return counted._replace(factor=factor)
    return None
