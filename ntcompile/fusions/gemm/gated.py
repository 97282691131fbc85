"""gate(x @ w1.T, x @ w2.T)  ->  one launch, from separate or packed weights"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, same_rows, same_strides
from ntcompile.fx.nodes import aten, shape, value
from ntcompile.fx.our_ops import call_at, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import readers, skip_while
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import is_reshape, is_view, keeps_columns
from ntcompile.ops import GatedActivation, Gemm
from ntcompile.ops.base import strides_in_order
from ntcompile.ops.gemm.epilogues import LowRank
from ntcompile.ops.gemm.gemm import Projection, gated
from ntcompile.ops.parts import map_operands


class _Columns(NamedTuple):
    """Some columns of every row of a matmul."""

    matmul: Node
    part: slice

    def of(self, edit: Editor, projection: Projection[Node]) -> Projection[Node]:
        """The projection that makes only these columns."""
        part, width = self.part, shape(self.matmul)[1]

        def take(dim: int, operand: Any) -> Any:
            if isinstance(operand, LowRank):
                return dataclasses.replace(operand, right=take(-2, operand.right))
            if len(range(width)[part]) == width or not equal(shape(operand)[dim:][:1], [width]):
                return operand
            return edit.call(aten.slice.Tensor, operand, dim, part.start, part.stop, part.step)

        def take_blocks(operand: Node) -> Node:
            if (block := width // shape(operand)[0]) in (1, width):
                return take(0, operand)
            return edit.call(aten.slice.Tensor, operand, 0, part.start // block, part.stop // block)

        block = projection.weight.row_block
        is_whole = len(range(width)[part]) == width
        is_between = part.step == 1 and not any(n % block for n in (part.start, part.stop, width))
        require(block == 1 or is_whole or is_between, "gate and up share blocks of the weight")
        weight = projection.weight if is_whole else projection.weight.map(take_blocks)
        epilogue = map_operands(projection.epilogue, functools.partial(take, -1), LowRank)
        return Projection(weight, epilogue)


def _columns(tensor: Node) -> _Columns | None:
    """`tensor` as columns of a matmul."""
    geometry = Geometry.of(skip_while(tensor, keeps_columns))
    if producer(geometry.base, Gemm) is None or not geometry.shape:
        return None
    numbers = [static(n) for n in (geometry.offset, geometry.strides[-1], geometry.shape[-1])]
    if None in numbers:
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
    )
    return _Columns(geometry.base, slice(start, last + 1, step)) if fits else None


@rule("linear_gate", Stage.FUSION, GatedActivation)
def match(node: Node) -> Match | None:
    op = call_at(node)
    halves = [half for tensor in (op.gate, op.up) if (half := _columns(tensor))]
    if len(halves) != 2:
        return None
    gemms: list[Any] = [producer(half.matmul, Gemm) for half in halves]
    if not same_rows(gemms[0].x, gemms[1].x):
        return None  # The gate's matmul takes the other as an operand.
    require(gemms[0].dot_dtype == gemms[1].dot_dtype, "the two matmuls differ in dtype")
    require(not any(call.projections[0].inner for call in gemms), "a matmul is gated already")
    for half in halves:
        ends = readers(half.matmul, lambda user: is_view(user) or is_reshape(user))
        require(all(end is node for end in ends), "a matmul is also used elsewhere")

    def rewrite(edit: Editor) -> None:
        gate, up = (half.of(edit, call.projections[0]) for half, call in zip(halves, gemms))
        call = dataclasses.replace(gemms[0], projections=(gated(op, gate, up),), dtype=op.dtype)
        edit.replace_call(node, call)

    return Match(root=node, rewrite=rewrite)
