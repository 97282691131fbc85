"""Read the parts that a module has declared."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.layouts import Layout, static_shape
from ntcompile.fx.nodes import argument, aten, calls, shape
from ntcompile.fx.rule import require
from ntcompile.fx.search import MAX_DEPTH, first_input
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import flat
from ntcompile.ops.declared import ROUND_INPUT
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import unflatten


def first_alike(x: Node) -> Node:
    """Each layer rounds and reorders its input itself. Matmuls share a launch if they share x."""
    if not calls(x, ROUND_INPUT, aten.index.Tensor):
        return x
    others = sorted(first_input(x).users)
    return next(other for other in others if same_values(other, x, MAX_DEPTH))


def before_rounding(rows: Node) -> tuple[Node, Rounding[Node] | None]:
    """What `rows` are a rounding of, and that rounding. Or themselves, and None."""
    source = flat(rows)
    if not (calls(source, ROUND_INPUT) and equal(shape(source)[-1:], shape(rows)[-1:])):
        return rows, None
    return first_input(source), unflatten(argument(source, 1), argument(source, 2))


def declared_rows(edit: Editor, layout: Layout) -> Weight[Node]:
    """The weight that some neighbouring rows of a call of `unpack` are."""
    sizes, count = static_shape(layout.base), layout.shape[-2]
    parts: Any = unflatten(argument(layout.base, 0), argument(layout.base, 1))
    n, first = sizes[-2] // len(parts), layout.offset // sizes[-1]
    index, start = divmod(first, n)
    is_rows = layout == Layout.whole(layout.base, sizes).sliced(-2, first, count)
    require(is_rows and start + count <= n, "it takes other than whole rows of a packed weight")
    if count == n:
        return parts[index]
    is_between = not any(number % parts[index].row_block for number in (start, count, n))
    require(is_between, "it takes a part of a packed weight's blocks")

    def rows_of(operand: Node) -> Node:
        if (block := n // static_shape(operand)[-2]) == n:
            return operand
        return edit.call(aten.slice.Tensor, operand, -2, start // block, (start + count) // block)

    return parts[index].map(rows_of)
