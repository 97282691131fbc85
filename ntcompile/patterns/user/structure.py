"""Lay the graph of a formula over a subgraph, with commutative operands in either order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from ntcompile._compat.fx import OpOverload, parameter_names
from ntcompile.fx.geometry import Geometry
from ntcompile.fx.nodes import (
    FLOATS,
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    shape,
    value,
)
from ntcompile.fx.scalars import as_stored, scalar, stored_item
from ntcompile.fx.search import BUDGET, skip_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_conversion, is_elementwise, is_identity, is_reshape

# The graph's node for each input of the formula.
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


def _precision(step: Node) -> torch.dtype:
    """That in which `step` reads its constants."""
    tensors = filter(is_tensor, (step, *step.all_input_nodes))
    is_single = all(dtype(node) in (*FLOATS, torch.bool) for node in tensors)
    return torch.float32 if is_single and is_elementwise(step) else torch.float64


def _layout(constant: Any) -> tuple[list[Any], torch.dtype | None]:
    """A tensor of no dimensions acts as a Python number does."""
    is_array = is_tensor(constant) and shape(constant)
    return (shape(constant), dtype(constant)) if is_array else ([], None)


def _is_minus_zero(constant: Any) -> bool:
    """sympy has one zero, but `x / 0.0` and `copysign` tell the two apart."""
    source = skip_while(constant, depends_on_sizes)
    if calls(source, aten.full, aten.scalar_tensor):
        source = source.args[-1]
    elif isinstance(source, Node) and source.op == "get_attr":
        source = stored_item(source)
    return isinstance(source, float) and source == 0 and math.copysign(1, source) < 0


def _is_same_constant(wanted: Any, found: Any, precision: torch.dtype) -> bool:
    (sizes, kind), (other_sizes, other_kind) = _layout(wanted), _layout(found)
    if kind != other_kind or not equal(sizes, other_sizes):
        return False
    ours, theirs = scalar(wanted), scalar(found)
    if ours.is_number and theirs.is_number and (ours.is_Float or theirs.is_Float):
        ours, theirs = as_stored(ours, precision), as_stored(theirs, precision)
    if _is_minus_zero(wanted) != _is_minus_zero(found):
        return False
    return ours == theirs or bool(sympy.simplify(ours - theirs).is_zero)


class Overlay:
    """A loose overlay finds the inputs. An exact one also compares shapes, dtypes and constants.

    Each step is laid over each node once, and gives only the ways that differ in their inputs.
    Otherwise every commutative step would double the work.
    """

    def __init__(self, exact: bool, given: Binding | None = None) -> None:
        self.exact = exact
        self.given = given or {}
        self.skipped = is_identity if exact else depends_on_sizes
        self.laid: dict[tuple[Node, Node], list[Binding]] = {}

    def bindings(self, wanted: Node, outer: Node) -> list[Binding]:
        wanted, found = skip_while(wanted, self.skipped), skip_while(outer, self.skipped)
        if wanted.op == "placeholder":
            fits = is_tensor(found) and self._is_same_input(self.given.get(wanted, outer), found)
            return [{wanted: outer}] if fits else []
        if (wanted, found) not in self.laid:
            ways = {frozenset(way.items()): way for way in self._steps(wanted, found)}
            self.laid[wanted, found] = list(ways.values())[:BUDGET]
        return self.laid[wanted, found]

    def _steps(self, wanted: Node, found: Node) -> Iterator[Binding]:
        if found.op != "call_function" or not self._is_same_step(wanted, found):
            return
        ours, theirs = _arguments(wanted), _arguments(found)
        yield from self._all([(ours.get(name), theirs.get(name)) for name in ours | theirs], found)
        if calls(wanted, *_COMMUTATIVE) and operands(wanted) and operands(found):
            yield from self._all(zip(operands(wanted), reversed(operands(found))), found)

    def _all(self, pairs: Iterable[tuple[Any, Any]], step: Node) -> list[Binding]:
        """The ways in which all these arguments of `step` agree at once."""
        ways: list[Binding] = [{}]
        for pair in pairs:
            both = itertools.product(ways, self._argument(*pair, step))
            agreeing = (later | earlier for earlier, later in both if self._agree(earlier, later))
            if not (ways := list(itertools.islice(agreeing, BUDGET))):
                break
        return ways

    def _argument(self, wanted: Any, found: Any, step: Node) -> list[Binding]:
        if isinstance(wanted, (list, tuple)) and isinstance(found, (list, tuple)):
            return self._all(zip(wanted, found), step) if len(wanted) == len(found) else []
        if scalar(wanted) is not None:
            fits = scalar(found) is not None
            fits = fits and (not self.exact or _is_same_constant(wanted, found, _precision(step)))
        elif isinstance(wanted, Node) and isinstance(found, Node):
            return self.bindings(wanted, found)
        else:
            is_loose = not (self.exact or isinstance(wanted, Node) or is_tensor(found))
            fits = is_loose or wanted == found
        return [{}] if fits else []

    def _agree(self, earlier: Binding, later: Binding) -> bool:
        return all(
            self._is_same_input(earlier[place], skip_while(later[place], self.skipped))
            for place in earlier.keys() & later.keys()
        )

    def _is_same_input(self, earlier: Node, found: Node) -> bool:
        earlier = skip_while(earlier, self.skipped)
        return earlier is found or Geometry.of(earlier).matches(Geometry.of(found))

    def _is_same_step(self, wanted: Node, found: Node) -> bool:
        if not (self.exact and is_tensor(wanted) and is_tensor(found)):
            return wanted.target == found.target
        alike = dtype(wanted) == dtype(found) and equal(shape(wanted), shape(found))
        return alike and wanted.target == found.target
