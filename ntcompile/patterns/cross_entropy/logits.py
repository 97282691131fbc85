"""Read the logits of a loss back to their product, in Dynamo's graph.

That graph has the program's own calls, so one step has several spellings, some of them in place.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ntcompile.fx.nodes import argument, dtype, is_tensor, operands, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import first_input, holds, same_strides

# A string is the name of a method.
_MATMULS = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")
_RESHAPES = (torch.reshape, torch.flatten, torch.squeeze, "view", "reshape", "flatten", "squeeze")
_COPIES = ("contiguous", "clone", "float", "double", "half", "bfloat16", "to", "type", "type_as")
_TRANSPOSES = (torch.transpose, torch.permute, torch.movedim, "transpose", "permute", "movedim")
_TIMES = (operator.mul, operator.imul, torch.mul, "mul", "mul_")
_OVER = (operator.truediv, operator.itruediv, torch.div, "div", "div_")
_PLUS = (operator.add, operator.iadd, torch.add, "add", "add_")
_TANH = (torch.tanh, F.tanh, "tanh", "tanh_")
_LAYOUT_QUERIES = ("size", "numel", "stride")
_MAX_STEPS = 16


def spells(node: Any, *targets: Any) -> bool:
    is_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    return is_call and node.target in targets and bool(node.args) and "out" not in node.kwargs


@dataclasses.dataclass
class Logits:
    """`softcap * tanh(scale * (x @ weight.T + bias))`, with its rows reshaped or sliced."""

    # From the product to the logits, each the operand of the next.
    steps: list[Node]
    x: Node
    weight: Node
    is_transposed: bool
    bias: Node | None = None
    bias_step: Node | None = None
    scale: float = 1.0
    softcap: float | None = None
    # The steps that move rows, which may move those of `x` instead.
    moves: list[Node] = dataclasses.field(default_factory=list)
    obstacle: str | None = None

    def times(self, factor: float | None) -> None:
        if factor is None or not math.isfinite(factor):
            self.obstacle = "its logits are scaled by a tensor, or by a number that may change"
        elif self.softcap is None:
            self.scale *= factor
        else:
            self.softcap *= factor

    def require_private(self, loss: Node) -> None:
        for step, following in zip(self.steps, [*self.steps[1:], loss]):
            others = (user for user in step.users if user is not following)
            require(
                all(spells(user, *_LAYOUT_QUERIES) for user in others),
                "the logits are also returned or used elsewhere, so they are kept whole; "
                "compile a function that returns the loss alone to save their memory",
            )


def _product(node: Node) -> Logits | None:
    if spells(node, F.linear):
        x, weight, bias = (argument(node, *p) for p in enumerate(("input", "weight", "bias")))
    elif spells(node, *_MATMULS) and (pair := operands(node)):
        (x, weight), bias = pair, None
    else:
        return None
    is_plain = is_tensor(x) and value(weight).ndim == 2
    return Logits([], x, weight, not spells(node, F.linear), bias, node) if is_plain else None


def _slices_rows(node: Node) -> bool:
    index = argument(node, 1) if isinstance(argument(node, 1), tuple) else (argument(node, 1),)
    is_basic = all(isinstance(part, slice) or type(part) is int or part is ... for part in index)
    reaches_columns = ... in index or len(index) == value(first_input(node)).ndim
    return is_basic and (not reaches_columns or index[-1] in (..., slice(None)))


def _take_step(logits: Logits, node: Node, source: Node) -> None:
    others = [side for side in operands(node) if side is not source]
    is_first = first_input(node) is source
    if spells(node, *_RESHAPES, operator.getitem):
        keeps_columns = equal(shape(node)[-1:], shape(source)[-1:]) and dtype(node) == dtype(source)
        if not keeps_columns or (spells(node, operator.getitem) and not _slices_rows(node)):
            logits.obstacle = "its logits are indexed or reshaped in more than their rows"
        logits.moves.append(node)
    elif spells(node, *_COPIES):
        if not holds(dtype(node), dtype(source)) or value(node).device != value(source).device:
            logits.obstacle = f"its logits are converted to {dtype(node)} on {value(node).device}"
    elif spells(node, *_TANH) and logits.softcap is None:
        logits.softcap = 1.0
    elif spells(node, *_TIMES) and len(others) == 1:
        logits.times(None if is_tensor(others[0]) else constant(others[0]))
    elif spells(node, *_OVER) and len(others) == 1 and is_first:
        divisor = None if is_tensor(others[0]) else constant(others[0])
        logits.times(1 / divisor if divisor else None)
    elif spells(node, *_PLUS) and len(others) == 1 and len(logits.steps) == 1 and not logits.bias:
        logits.bias, logits.bias_step = others[0], node
        if not (is_tensor(others[0]) and dtype(others[0]) == dtype(source)):
            logits.obstacle = "its bias is not a tensor of the product's type"
    else:
        logits.obstacle = "its logits are more than scaled and capped"


def read_logits(node: Any, depth: int = _MAX_STEPS) -> Logits | None:
    if not is_tensor(node) or depth == 0:
        return None
    logits = _product(node)
    if logits is None:
        is_arithmetic = spells(node, *_TIMES, *_OVER, *_PLUS)
        if not (is_arithmetic or spells(node, *_RESHAPES, operator.getitem, *_COPIES, *_TANH)):
            return None
        sources = (read_logits(side, depth - 1) for side in node.args[: 1 + is_arithmetic])
        if (logits := next(filter(None, sources), None)) is None:
            return None
        _take_step(logits, node, logits.steps[-1])
    logits.steps.append(node)
    return logits


def read_classes(scores: Node) -> Logits | None:
    """The logits of `scores`, which has its classes in the second dimension."""
    if value(scores).ndim <= 2:
        return read_logits(scores)
    is_transposed = spells(scores, *_TRANSPOSES) or (
        spells(scores, getattr) and scores.args[1] == "mT"
    )
    if not is_transposed or (logits := read_logits(first_input(scores))) is None:
        return None
    given, source = value(scores), value(first_input(scores))
    order = [0, *range(2, given.ndim), 1]
    sizes, strides = ([of[dim] for dim in order] for of in (given.shape, given.stride()))
    if not (equal(sizes, source.shape) and same_strides(sizes, strides, source.stride())):
        logits.obstacle = "its classes are not the product's columns"
    logits.steps.append(scores)
    return logits
