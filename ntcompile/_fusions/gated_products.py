"""gate(x @ w1.T, x @ w2.T)  ->  one launch, from separate or packed weights"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from .._graph.editing import Editor
from .._graph.nodes import (
    FLOATS,
    as_op,
    aten,
    calls,
    calls_of,
    dtype,
    outputs_of,
    producer,
    shape,
    users,
    value,
)
from .._graph.sizes import equal, hint, known, static
from .._graph.views import Geometry, beneath, is_reshape, is_view, keeps_columns, same_strides
from .._ops import Gate, GatedMatmul, Linear
from .._ops.base import strides_in_order
from .._runtime import card_of

# With a smaller output for each processor, cuBLAS and the small kernel are faster.
_MIN_ELEMENTS_PER_PROCESSOR = 4 * 128 * 128
_MIN_ROWS = 512


class _Columns(NamedTuple):
    """Some columns of every row of a product."""

    product: Node
    part: slice

    def of(self, edit: Editor, parameter: Any) -> Any:
        """The rows of a weight, or the entries of a bias, that make these columns."""
        part = self.part
        if parameter is None or known(shape(parameter)[0] == len(range(part.stop)[part])):
            return parameter
        return edit.call(aten.slice.Tensor, parameter, 0, part.start, part.stop, part.step)


def _ends_in(node: Node, last: Callable[[Node], bool]) -> bool:
    """Whether every use of `node`, through any views, is one that `last` accepts."""
    return all(
        _ends_in(user, last) if is_view(user) or is_reshape(user) else last(user)
        for user in users(node)
    )


def _columns(tensor: Node, gate: Node) -> _Columns | None:
    """`tensor` as columns of a matrix that only `gate` uses."""
    geometry = Geometry.of(beneath(tensor, keeps_columns))
    numbers = [static(n) for n in (geometry.offset, geometry.strides[-1], geometry.shape[-1])]
    if value(geometry.base).ndim != 2 or None in numbers:
        return None
    start, step, count = (number or 0 for number in numbers)
    rows, width = shape(geometry.base)
    leading, last = geometry.shape[:-1], start + (count - 1) * step
    row_strides = [stride * width for stride in strides_in_order(leading, range(len(leading)))]
    fits = (
        known(value(tensor).numel() == rows * count)
        and same_strides(leading, geometry.strides, row_strides)
        and step > 0
        and known(last < width)
        and _ends_in(geometry.base, lambda user: user is gate)
    )
    return _Columns(geometry.base, slice(start, last + 1, step)) if fits else None


def same_rows(left: Any, right: Any) -> bool:
    return beneath(left, is_reshape) is beneath(right, is_reshape) and equal(
        shape(left), shape(right)
    )


def _plain_gates(graph: Graph) -> Iterator[tuple[Node, str, list[_Columns]]]:
    """Each gate that has no clamp, slope or cast, with its activation and its operands."""
    for node in calls_of(graph, Gate.overload):
        gate: Any = as_op(node, Gate)
        fields = {name: getattr(gate, name) for name in ("gate", "up", "activation", "order")}
        halves = [half for tensor in (gate.gate, gate.up) if (half := _columns(tensor, node))]
        if gate == Gate(**fields, dtype=dtype(gate.up)) and len(halves) == 2:
            yield node, gate.activation, halves


def fuse_few_rows(graph: Graph) -> None:
    for node, activation, halves in _plain_gates(graph):
        first, second = (producer(half.product, Linear) for half in halves)
        if first and second and not (first.gate or second.gate) and same_rows(first.x, second.x):
            edit = Editor(node)
            call = dataclasses.replace(
                first,
                weights=[half.of(edit, c.weights[0]) for half, c in zip(halves, (first, second))],
                biases=[half.of(edit, c.biases[0]) for half, c in zip(halves, (first, second))],
                gate=activation,
            )
            edit.replace(outputs_of(node)[0], *edit.op(call))


def _suits_tma(half: _Columns) -> bool:
    if not calls(half.product, aten.mm.default) or dtype(half.product) not in FLOATS[:2]:
        return False
    x, transposed = (value(operand) for operand in half.product.args)  # type: ignore[arg-type]
    card, rows = card_of(x.device), hint(x.shape[0]) or 0
    columns = len(range(half.part.stop)[half.part])
    lengths = (x.shape[1], columns, x.stride(0), transposed.stride(1))
    offsets = (x.storage_offset(), transposed.storage_offset())
    return (
        (card.capability == 90 or card.interpreted)
        and rows >= _MIN_ROWS
        and rows * columns >= _MIN_ELEMENTS_PER_PROCESSOR * card.processors
        and equal([x.stride(1), transposed.stride(0)], [1, 1])
        and all(known(length % 8 == 0) for length in (*lengths, *offsets))
    )


def fuse_many_rows(graph: Graph) -> None:
    for node, activation, halves in _plain_gates(graph):
        first, second = (half.product.args for half in halves)
        if all(map(_suits_tma, halves)) and same_rows(first[0], second[0]):
            edit = Editor(node)
            gate_weight, up_weight = (
                half.of(edit, edit.permute(half.product.all_input_nodes[-1], (1, 0)))
                for half in halves
            )
            call = GatedMatmul(
                x=first[0], gate_weight=gate_weight, up_weight=up_weight, activation=activation
            )
            edit.replace(outputs_of(node)[0], *edit.op(call))
