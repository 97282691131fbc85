"""Read a tensor as a sum of terms, each a product of gates, vectors and a state.

Products and sums of broadcasts, `einsum` and `matmul` all read the same.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Container
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.algebra import square_of
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import SYMBOLIC, Digit, Layout, generic_shape
from ntcompile.fx.nodes import (
    FLOATS,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduced_dims,
    value,
)
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import MAX_DEPTH, first_input
from ntcompile.fx.sizes import known
from ntcompile.ops.recurrent.gates import FUNCTIONS, ONE, Formula, Gates, number, product
from ntcompile.patterns.recurrent.axes import (
    BATCH,
    HEAD,
    KEY,
    SUMMED,
    TOKEN,
    VALUE,
    Axes,
    axes_in,
    broadcast_from,
    computed,
    is_same,
    on_axis,
)

_GATE_AXES = BATCH, TOKEN, HEAD
_FUNCTIONS = {getattr(aten, name): name for name in FUNCTIONS if name != "softplus"}
# A larger formula is cut short, and Inductor computes its first steps.
_MAX_LEAVES = 24
_MAX_TERMS = 4


class Term(NamedTuple):
    """`sums` is how many sums over `SUMMED` it is inside of."""

    coefficient: float = 1.0
    gates: tuple[Layout, ...] = ()
    divisors: tuple[Layout, ...] = ()
    tensors: tuple[Layout, ...] = ()
    sums: int = 0

    def times(self, other: Term) -> Term:
        rest: Any = (mine + theirs for mine, theirs in zip(self[1:], other[1:]))  # type: ignore[operator]
        return Term(self.coefficient * other.coefficient, *rest)

    def with_axes(self, *axes: int) -> list[Layout]:
        """The tensors that have these axes beside a gate's."""
        return [x for x in self.tensors if axes_in(x) - {*_GATE_AXES} == {*axes}]


def _summed(layout: Layout) -> Layout | None:
    """The operand of a sum over one dimension."""
    node, dims = layout.base, reduced_dims(layout.base)
    sizes = generic_shape(first_input(node))
    if len(dims) != 1:
        return None
    digits = list(layout.dims)
    digits[dims[0] : dims[0] + (len(digits) == len(sizes))] = [(Digit(sizes[dims[0]], SUMMED),)]
    return Layout(first_input(node), sizes, tuple(digits)) if sizes[dims[0]] > 1 else None


@dataclasses.dataclass
class Reader:
    """It knows the summed squares of the query and the key, if it is given those."""

    axes: Axes
    vectors: dict[str, Layout] = dataclasses.field(default_factory=dict)
    _gates: dict[Layout, Formula | None] = dataclasses.field(default_factory=dict)

    def gate(self, layout: Layout, depth: int = MAX_DEPTH) -> Formula | None:
        """None if it may differ within a head. Its inputs are layouts."""
        if layout not in self._gates:
            inner = computed(layout)
            found = self._computed(inner, depth) or self._input(layout) or self._input(inner)
            self._gates[layout] = found
        return self._gates[layout]

    def _input(self, layout: Layout) -> Formula | None:
        stored, (example, _) = self.axes.stored(layout), self.axes.examples[VALUE]
        is_read = (
            dtype(stored.base) in FLOATS and value(stored.base).device == value(example).device
        )
        is_gate = axes_in(stored) <= {*_GATE_AXES} and self.axes.is_viewable(stored)
        return Formula("input", stored) if is_read and is_gate else None

    def _operand(self, layout: Layout, operand: Any, depth: int) -> Formula | None:
        if is_tensor(operand):
            return self.gate(broadcast_from(layout, operand), depth - 1)
        return None if (found := constant(operand)) is None else number(found)

    def _computed(self, layout: Layout, depth: int) -> Formula | None:
        node = layout.base
        if axes_in(layout) <= {*_GATE_AXES} and (found := constant(node)) is not None:
            return number(found)
        if calls(node, aten.sum, aten.mean):
            return self._squares(layout)
        packet = getattr(node.target, "overloadpacket", None)
        is_known = packet in _FUNCTIONS or packet in (aten.neg, aten.reciprocal, aten.pow)
        is_known = is_known and (packet is aten.gt or value(node).is_floating_point())
        if not (depth and is_known and (operands(node) or not node.kwargs)):
            return None
        terms: Any = []
        for operand in node.args:
            terms.append(self._operand(layout, operand, depth))
            if terms[-1] is None:
                return None
        formula = _applied(packet, *terms)
        return formula if formula and len(list(formula.leaves())) <= _MAX_LEAVES else None

    def _squares(self, layout: Layout) -> Formula | None:
        squares = self.vectors and _summed(layout)
        squares = squares and computed(squares)
        if not squares or (root := square_of(squares.base)) is None:
            return None
        vector = on_axis(self.axes.stored(broadcast_from(squares, root)), SUMMED, KEY)
        count = self.axes.size(KEY, generic_shape) if calls(layout.base, aten.mean) else 1
        for name, known_vector in self.vectors.items():
            if is_same(vector, known_vector) and count < SYMBOLIC:
                return product(Formula("squares", name), number(1 / count))
        return None

    def terms(
        self, layout: Layout, opened: Container[Node] = (), depth: int = MAX_DEPTH
    ) -> list[Term]:
        """Matrices and `opened` nodes are multiplied out. A vector only sheds its gates."""
        if self.gate(layout) is not None:
            return [Term(gates=(layout,))]
        inner = computed(layout)
        is_open = inner.base in opened or {KEY, VALUE} <= axes_in(inner)
        found = self._expanded(inner, opened, depth - 2, is_open) if depth > 0 else None
        if found and (is_open or (len(found) == 1 and len(found[0].tensors) == 1)):
            return found
        return [Term(tensors=(self.axes.stored(layout),))]

    def _expanded(
        self, layout: Layout, opened: Container[Node], depth: int, is_open: bool
    ) -> list[Term] | None:
        node = layout.base

        def read(operand: Any) -> list[Term]:
            if is_tensor(operand):
                return self.terms(broadcast_from(layout, operand), opened, depth)
            return [] if (found := constant(operand)) is None else [Term(found)]

        if calls(node, aten.neg):
            return _times([Term(-1.0)], read(first_input(node)))
        if calls(node, aten.mul, aten.div) and operands(node):
            left, right = map(read, operands(node))
            return _times(left, right if calls(node, aten.mul) else _inverse(right))
        if not is_open:
            return None
        if calls(node, aten.add, aten.sub) and operands(node):
            left, right = map(read, operands(node))
            return _plus(left, _times([Term(1.0 if calls(node, aten.add) else -1.0)], right))
        if calls(node, aten.sum) and (summed := _summed(layout)):
            return _times([Term(sums=1)], self.terms(summed, opened, depth))
        if not calls(node, aten.bmm, aten.baddbmm) or node.kwargs:
            return None
        (*addend, left, right), (batch, rows, columns) = node.args, layout.dims
        size = generic_shape(left)[2]  # type: ignore[arg-type]
        inner = (Digit(size, SUMMED),) * (size > 1)
        sides: Any = (left, (batch, rows, inner)), (right, (batch, inner, columns))
        factors = (
            self.terms(Layout(x, generic_shape(x), dims), opened, depth) for x, dims in sides
        )
        matmul = _times([Term(sums=len(inner))], _times(*factors))
        return _plus(read(addend[0]), matmul) if addend else matmul

    def coefficient(self, term: Term) -> Formula:
        """All of a term but its tensors."""
        above, below = (product(*map(self.gate, side)) for side in (term.gates, term.divisors))  # type: ignore[arg-type]
        above = product(number(term.coefficient), above)
        return above if below == ONE else Formula("div", above, below)


def _applied(packet: Any, first: Formula, *others: Formula) -> Formula | None:
    if all(term.function == "number" for term in (first, *others)):
        return None
    if packet in (aten.neg, aten.reciprocal):
        return product(number(-1), first) if packet is aten.neg else Formula("div", ONE, first)
    if packet is aten.pow:
        function = {number(0.5): "sqrt", number(-0.5): "rsqrt"}.get(others[0])
        return Formula(function, first) if function else None
    is_clamp = packet in (aten.clamp_min, aten.clamp_max)
    if is_clamp and (others[0].function != "number" or math.isnan(others[0].first)):
        return None
    return Formula(_FUNCTIONS[packet], first, *others)


# No terms stand for a tensor that cannot be read.
def _times(left: list[Term], right: list[Term]) -> list[Term]:
    pairs = list(itertools.product(left, right))
    return [a.times(b) for a, b in pairs] if len(pairs) <= _MAX_TERMS else []


def _plus(left: list[Term], right: list[Term]) -> list[Term]:
    return left + right if left and right else []


def _inverse(terms: list[Term]) -> list[Term]:
    if len(terms) != 1 or terms[0].tensors or terms[0].sums or not terms[0].coefficient:
        return []
    return [Term(1 / terms[0].coefficient, terms[0].divisors, terms[0].gates)]


@dataclasses.dataclass
class Operands:
    """Those of a recurrence. The inputs of its gates are layouts too."""

    axes: Axes
    query: Layout
    key: Layout
    value: Layout
    gates: dict[str, Formula]

    @property
    def nodes(self) -> list[Node]:
        leaves = (leaf for formula in self.gates.values() for leaf in formula.leaves())
        inputs = (leaf.first for leaf in leaves if leaf.function == "input")
        return [layout.base for layout in (self.value, self.query, self.key, *inputs)]

    def fields(self, edit: Editor) -> dict[str, Any]:
        axes, heads = self.axes, self.axes.size(HEAD)
        shared = axes.heads(self.key)
        shared = shared if known(shared == axes.heads(self.query)) else heads
        return {
            "query": axes.view(edit, self.query, (*_GATE_AXES, KEY), shared),
            "key": axes.view(edit, self.key, (*_GATE_AXES, KEY), shared),
            "value": axes.view(edit, self.value, (*_GATE_AXES, VALUE), heads),
            "gates": Gates.of(self.gates, lambda gate: axes.view(edit, gate, _GATE_AXES, heads)),
        }
