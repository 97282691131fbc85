"""Lay the graph of a formula over a subgraph, with commutative operands in either order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from ntcompile._compat.fx import OpOverload, parameter_names
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_tensor, operands, shape, value
from ntcompile.fx.scalars import as_stored, scalar
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import Geometry, is_conversion, is_identity, is_reshape, skip_while

# The graph's node for each of the formula's.
Binding = dict[Node, Node]

_COMMUTATIVE = (
    *(aten.add, aten.mul, aten.maximum, aten.minimum, aten.eq, aten.ne),
    *(aten.bitwise_and, aten.bitwise_or, aten.logical_and, aten.logical_or),
)
# The shapes of their results say all that their other arguments do.
_SHAPED = (aten.view.default, aten.reshape, aten.expand, aten.squeeze, aten.unsqueeze)


def depends_on_sizes(node: Any) -> bool:
    """Whether a trace at other sizes or dtypes may have this step or lack it."""
    return is_conversion(node) or is_reshape(node) or calls(node, aten.expand)


def _arguments(node: Node) -> dict[Any, Any]:
    names = parameter_names(node.target) if isinstance(node.target, OpOverload) else range(2)
    found = dict(zip(names, node.args[:1] if calls(node, *_SHAPED) else node.args)) | node.kwargs
    rank = value(first).ndim if is_tensor(first := argument(node, 0)) else 0
    if rank and isinstance(dims := found.get("dim"), (int, list)):
        found["dim"] = dims % rank if isinstance(dims, int) else [dim % rank for dim in dims]
    return found


class Overlay:
    """A loose overlay finds the inputs. An exact one also compares shapes, dtypes and constants."""

    def __init__(self, exact: bool, precision: torch.dtype = torch.float32) -> None:
        self.exact = exact
        self.precision = precision
        self.skipped = is_identity if exact else depends_on_sizes

    def bindings(self, wanted: Any, found: Any, bound: Binding) -> Iterator[Binding]:
        if isinstance(wanted, (list, tuple)) and isinstance(found, (list, tuple)):
            if len(wanted) == len(found):
                yield from self._all(list(zip(wanted, found)), bound)
        elif (number := scalar(wanted)) is not None:
            if self._is_number(number, scalar(found)):
                yield bound
        elif isinstance(wanted, Node) and isinstance(found, Node):
            yield from self._nodes(skip_while(wanted, self.skipped), found, bound)
        elif wanted == found or not (self.exact or isinstance(wanted, Node) or is_tensor(found)):
            yield bound

    def _is_number(self, wanted: Any, found: Any) -> bool:
        if found is None or not self.exact:
            return found is not None
        if wanted.is_Float or found.is_Float:
            wanted, found = (as_stored(number, self.precision) for number in (wanted, found))
        return wanted == found or bool(sympy.simplify(wanted - found).is_zero)

    def _all(self, pairs: list[tuple[Any, Any]], bound: Binding) -> Iterator[Binding]:
        if not pairs:
            yield bound
            return
        for extended in self.bindings(*pairs[0], bound):
            yield from self._all(pairs[1:], extended)

    def _nodes(self, wanted: Node, outer: Node, bound: Binding) -> Iterator[Binding]:
        found = skip_while(outer, self.skipped)
        if wanted.op == "placeholder":
            if is_tensor(found) and self._is_same_input(bound.get(wanted, outer), found):
                yield {wanted: outer} | bound
        elif bound.get(wanted) is found:
            yield bound
        elif found.op == "call_function" and self._is_same_step(wanted, found):
            ours, theirs = _arguments(wanted), _arguments(found)
            pairs = [(ours.get(name), theirs.get(name)) for name in ours | theirs]
            orders = [pairs]
            if calls(wanted, *_COMMUTATIVE) and operands(wanted) and operands(found):
                orders.append(list(zip(operands(wanted), reversed(operands(found)))))
            for order in orders:
                yield from self._all(order, bound | {wanted: found})

    def _is_same_input(self, earlier: Node, found: Node) -> bool:
        earlier = skip_while(earlier, self.skipped)
        return earlier is found or Geometry.of(earlier).matches(Geometry.of(found))

    def _is_same_step(self, wanted: Node, found: Node) -> bool:
        if not (self.exact and is_tensor(wanted) and is_tensor(found)):
            return wanted.target == found.target
        alike = dtype(wanted) == dtype(found) and equal(shape(wanted), shape(found))
        return alike and wanted.target == found.target
