"""activation((x @ weight.T + bias) * scale), in any order  ->  the matmul's epilogue"""

from __future__ import annotations

import itertools
import math
from typing import Any

from torch.fx import Node

from ntcompile.fusions.gemm.outputs import GemmOutput
from ntcompile.fx.algebra import square_of
from ntcompile.fx.checks import require_same_precision, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import FLOATS, aten, calls, dtype, is_tensor, operands, shape, value
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, skip_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_conversion, is_reshape, is_widening
from ntcompile.ops.gemm.epilogues import Activate, Add, Multiply, Square, Tanh
from ntcompile.patterns.activation import SPECIAL_FUNCTIONS, lone_activation

_ANCHORS = (*SPECIAL_FUNCTIONS, aten.relu, aten.pow, aten.mul, aten.div, aten.add, aten.sub)


def _activation(root: Node, x: Node, part: Any) -> Match | None:
    if (matmul := GemmOutput.of(x)) is None:
        return None
    found = Match(root=root, inputs=[x], rewrite=lambda edit: matmul.extend(edit, root, part))
    require(matmul.feeds_only({root, *found.interior()}), "the matmul is also used elsewhere")
    require_supported(root)
    require_same_precision(found)
    return found


def _stored(operand: Node, matmul: GemmOutput) -> Node:
    """A kernel reads a scale as it is stored, and skips its rounding to the matmul's type."""

    def is_skipped(node: Node) -> bool:
        rounds = is_conversion(node) and dtype(first_input(node)) in FLOATS
        is_rounding = rounds and dtype(node) == dtype(matmul.output)
        return is_reshape(node) or is_widening(node) or is_rounding

    return skip_while(operand, is_skipped)


def _is_one_row(operand: Any, result: Node, matmul: GemmOutput) -> bool:
    width = shape(matmul.output)[1:]
    # Another matmul of one row is a residual or a gate, which has a rule of its own.
    if not (is_tensor(operand) and _stored(operand, matmul).op == "placeholder"):
        return False
    if value(operand).ndim == 0:  # One on the CPU is a number that changes from call to call.
        return value(operand).device == value(result).device and dtype(operand) in FLOATS
    is_row = equal(shape(operand), width) and equal(shape(result)[-1:], width)
    return is_row or equal(shape(operand), [1])


def _require_no_other_row(node: Node) -> None:
    """A step with one row is a near miss. `linear_residual` gives the reasons for a sum."""
    if calls(node, aten.add):
        return
    pairs = list(itertools.permutations(filter(is_tensor, operands(node)), 2))
    for result, operand in pairs if calls(node, aten.mul) else pairs[:1]:
        matmul = GemmOutput.of(result)
        if not (matmul and matmul.has_few_rows) or equal(shape(operand), shape(result)):
            continue
        width = shape(matmul.output)[1]
        if equal([value(operand).numel(), *shape(operand)[-1:]], [width, width]):
            require(calls(node, aten.mul), "a row is subtracted from the matmul, or divides it")
            require(matmul.feeds_only([node]), "the matmul is also used elsewhere")
            raise Decline("its scale is not a graph input of one dimension")


def _affine(node: Node) -> Match | None:
    pairs = list(itertools.permutations(operands(node), 2))
    for result, operand in pairs[:1] if calls(node, aten.div) else pairs:
        matmul = GemmOutput.of(result)
        # With many rows Inductor may fuse the step into another, and we would launch a kernel.
        if matmul and matmul.has_few_rows and matmul.feeds_only([node]):
            number = constant(operand)
            is_finite = number is not None and math.isfinite(number)
            if is_finite and (number or not calls(node, aten.div)):
                break
            if not calls(node, aten.div) and _is_one_row(operand, result, matmul):
                require_supported(matmul.output, operand)
                break
    else:
        _require_no_other_row(node)
        return None
    if not equal(shape(node), shape(result)):
        return None
    require_supported(node)

    def rewrite(edit: Editor) -> None:
        if number is None:
            given: Any = edit.reshape(_stored(operand, matmul), [value(operand).numel()])
        else:
            given = 1 / number if calls(node, aten.div) else number
        matmul.extend(edit, node, Add(given) if calls(node, aten.add) else Multiply(given))

    return Match(root=node, rewrite=rewrite)


@rule("linear_epilogue", Stage.FUSION, *_ANCHORS)
def match(node: Node) -> Match | None:
    if found := lone_activation(node):
        return _activation(*found)
    if calls(node, aten.sub):
        _require_no_other_row(node)
        return None
    if calls(node, aten.relu):
        return _activation(node, first_input(node), Activate("relu"))
    if base := square_of(node):
        matmul = GemmOutput.of(base)
        return _activation(node, base, Square()) if matmul and matmul.feeds_only([node]) else None
    if calls(node, aten.tanh) and (matmul := GemmOutput.of(x := first_input(node))):
        is_taken = matmul.has_few_rows and matmul.feeds_only([node])
        return _activation(node, x, Tanh()) if is_taken else None
    return _affine(node) if calls(node, aten.mul, aten.div, aten.add) else None
