"""relu(h) @ weight, for few rows  ->  a matmul that skips the weight's rows where that is zero"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from ntcompile.fx.algebra import square_of
from ntcompile.fx.nodes import argument, aten, calls, dtype, operands, shape, value
from ntcompile.fx.our_ops import call_at, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.sizes import hint, known
from ntcompile.fx.views import flat
from ntcompile.ops import Gemm, MatmulNnz
from ntcompile.ops.gemm.epilogues import Activate, Multiply, Square
from ntcompile.ops.gemm.gemm import FEW_ROWS, MAX_SPARSE_ROWS
from ntcompile.ops.gemm.weights import Dense


def _ends_rectified(epilogue: tuple[Any, ...]) -> bool:
    last = next((p for p in reversed(epilogue) if not isinstance(p, (Square, Multiply))), None)
    return last == Activate("relu")


def _has_zeros(node: Any, depth: int = 3) -> bool:
    """Whether `node` is a ReLU, or a power or a multiple of one."""
    node = flat(node)
    if not isinstance(node, Node) or depth == 0:
        return False
    if gemm := producer(node, Gemm):
        return _ends_rectified(gemm.projections[0].epilogue)
    if counted := producer(node, MatmulNnz):
        return _ends_rectified(counted.epilogue)
    if calls(node, aten.mul):
        return any(_has_zeros(side, depth - 1) for side in operands(node))
    if base := square_of(node):
        return _has_zeros(base, depth - 1)
    is_clamp = calls(node, aten.clamp_min) and constant(argument(node, 1)) == 0
    return is_clamp or calls(node, aten.relu)


@rule("linear_skip_zeros", Stage.FUSION, Gemm)
def match(node: Node) -> Match | None:
    call = call_at(node)
    rows = hint(shape(call.x)[0]) or 0
    if call.prologue is not None or rows > FEW_ROWS or not _has_zeros(call.x):
        return None
    weight, *others = call.weights
    require(not (others or call.has_adapter), "the matmul shares its launch with others")
    is_plain = type(weight) is Dense and dtype(weight.matrix) == dtype(call.x) == call.compute_dtype
    require(is_plain, "the weight or its input is quantised or cast")
    require(
        known(value(weight.matrix).stride(0) == 1),
        "the weight is laid out as (N, K), so no row of it belongs to one input; to store an "
        "nn.Linear's as (K, N), set `weight.data = weight.data.T.contiguous().T`",
    )
    require(rows <= MAX_SPARSE_ROWS, f"few inputs are zero in all of over {MAX_SPARSE_ROWS} rows")
    skipping = dataclasses.replace(call, skips_zeros=True)
    return Match(root=node, rewrite=lambda edit: edit.replace_call(node, skipping))
