"""gate(x @ w1.T, x @ w2.T)  ->  one launch, from separate or packed weights"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import as_op, aten, dtype, outputs_of, producer, shape, users, value
from ntcompile.fx.rule import Match
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import (
    Geometry,
    is_reshape,
    is_view,
    keeps_columns,
    same_strides,
    skip_while,
)
from ntcompile.ops import GatedActivation, Linear
from ntcompile.ops.base import strides_in_order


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
    geometry = Geometry.of(skip_while(tensor, keeps_columns))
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


def _same_rows(left: Any, right: Any) -> bool:
    return skip_while(left, is_reshape) is skip_while(right, is_reshape) and equal(
        shape(left), shape(right)
    )


def match_gate(node: Node) -> Match | None:
    gate: Any = as_op(node, GatedActivation)
    fields = {name: getattr(gate, name) for name in ("gate", "up", "activation", "order")}
    halves = [half for tensor in (gate.gate, gate.up) if (half := _columns(tensor, node))]
    if gate != GatedActivation(**fields, dtype=dtype(gate.up)) or len(halves) != 2:
        return None
    first, second = (producer(half.product, Linear) for half in halves)
    if not (first and second) or first.gate or second.gate or not _same_rows(first.x, second.x):
        return None

    def rewrite(edit: Editor) -> None:
        call = dataclasses.replace(
            first,
            weights=[half.of(edit, c.weights[0]) for half, c in zip(halves, (first, second))],
            biases=[half.of(edit, c.biases[0]) for half, c in zip(halves, (first, second))],
            gate=gate.activation,
        )
        edit.replace(outputs_of(node)[0], *edit.op(call))

    return Match(root=node, rewrite=rewrite)
