"""`_scaled_mm` of few rows in fp8  ->  ntcompile::gemm

The rounding of x to fp8 is part of the function, and stays in the graph. bfloat16 holds each such
value, so the kernel multiplies the same numbers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.checks import require_no_gradients, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.layouts import static_shape
from ntcompile.fx.nodes import argument, aten, dtype, shape, value
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import BUDGET, MAX_DEPTH, first_input
from ntcompile.fx.sizes import equal, hint, known
from ntcompile.fx.views import is_cast
from ntcompile.ops import Gemm
from ntcompile.ops.devices import runs_on
from ntcompile.ops.gemm.epilogues import Add, Multiply
from ntcompile.ops.gemm.gemm import FEW_ROWS, Projection
from ntcompile.ops.gemm.quantised import Float8


def _widened_once(edit: Editor, x: Node) -> Node:
    """Each layer quantises its input itself. Matmuls share a launch only if they share x."""
    earlier = edit.place
    for _ in range(BUDGET):
        if (earlier := earlier.prev).op == "root":
            break
        is_widening = is_cast(earlier) and dtype(earlier) == torch.bfloat16
        if is_widening and same_values(first_input(earlier), x, MAX_DEPTH):
            return earlier
    return edit.cast(x, torch.bfloat16)


@rule("linear", Stage.FUSION, aten._scaled_mm.default)
def match(matmul: Node) -> Match | None:
    x, transposed, row_scale, column_scale = (argument(matmul, index) for index in range(4))
    rows, columns = shape(matmul)
    if (hint(rows) or 0) > FEW_ROWS or not known(rows > 0) or not runs_on(value(x).device):
        return None
    require(known(rows <= FEW_ROWS), f"it may get over {FEW_ROWS} rows, where cuBLAS is faster")
    require_no_gradients(matmul)
    static_shape(transposed)
    is_e4m3 = dtype(x) == dtype(transposed) == torch.float8_e4m3fn
    require(is_e4m3, "an operand is not float8_e4m3fn")
    for scale, whole in ((row_scale, [rows, 1]), (column_scale, [1, columns])):
        is_plain = known(value(scale).numel() == 1) or equal(shape(scale), whole)
        require(is_plain, "its scales are for blocks")
    bias = argument(matmul, 4, "bias")
    require(argument(matmul, 5, "scale_result") is None, "its result is scaled")
    require_supported(matmul, row_scale, column_scale, bias)

    def rewrite(edit: Editor) -> None:
        scales = (
            edit.reshape(scale, [1]) if known(value(scale).numel() == 1) else scale
            for scale in (row_scale, column_scale)
        )
        epilogue: Any = (*map(Multiply, scales), *([Add(bias)] if bias else []))
        projection: Any = Projection(Float8(edit.permute(transposed, (1, 0))), epilogue)
        types: Any = {"dtype": dtype(matmul), "dot_dtype": torch.bfloat16}
        call = Gemm(x=_widened_once(edit, x), projections=(projection,), **types)
        edit.replace(matmul, *edit.op(call))

    return Match(root=matmul, rewrite=rewrite)
