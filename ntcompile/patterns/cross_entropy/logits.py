"""Read the logits of a loss back to their matmul, in Dynamo's graph."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ntcompile.fx.nodes import argument, dtype, is_tensor, operands, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import MAX_DEPTH
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import holds
from ntcompile.patterns.cross_entropy import spellings
from ntcompile.patterns.cross_entropy.moves import Move, is_move, read_move
from ntcompile.patterns.cross_entropy.spellings import input_of, name_of, spells

_ARITHMETIC = (*spellings.TIMES, *spellings.OVER, *spellings.PLUS)
_KNOWN = (*_ARITHMETIC, *spellings.COPIES, *spellings.TANH, *spellings.LOG_SOFTMAX)
NOT_A_BIAS = "what is added to its matmul is not one row, with a number for each class"
# A matmul behind many unknown steps is no near miss.
_COST_OF_AN_UNKNOWN_STEP = 5


@dataclasses.dataclass
class Logits:
    """`softcap * tanh(scale * (x @ weight.T + bias))`, or its log-softmax, with its rows moved."""

    # From the matmul to the logits, each the operand of the next.
    steps: list[Node]
    x: Node
    weight: Node
    is_transposed: bool
    bias: Node | None = None
    bias_step: Node | None = None
    scale: float = 1.0
    softcap: float | None = None
    is_normalised: bool = False
    moves: list[Move] = dataclasses.field(default_factory=list)
    obstacle: str | None = None

    @property
    def class_dim(self) -> int:
        return self.moves[-1].class_dim if self.moves else value(self.steps[0]).ndim - 1

    def has_classes_in(self, dim: Any) -> bool:
        return constant(dim) in (self.class_dim, self.class_dim - value(self.steps[-1]).ndim)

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
                all(spells(user, *spellings.LAYOUT_QUERIES) for user in others),
                "the logits are also returned or used elsewhere, so they are kept whole; "
                "compile a function that returns the loss alone to save their memory",
            )


def _matmul(node: Node) -> Logits | None:
    def arguments(*names: str) -> list[Any]:
        return [argument(node, *named) for named in enumerate(names)]

    obstacle = None
    if spells(node, F.linear):
        x, weight, bias = arguments("input", "weight", "bias")
    elif spells(node, *spellings.MATMULS) and (pair := operands(node)):
        (x, weight), bias = pair, None
    elif spells(node, *spellings.ADDMM):
        bias, x, weight = arguments("input", "mat1", "mat2")
        is_plain = node.kwargs.get("alpha", 1) == node.kwargs.get("beta", 1) == 1
        obstacle = None if is_plain and len(node.args) <= 3 else "its matmul is scaled"
    elif spells(node, torch.einsum) and len(node.all_input_nodes) == 2:
        # Autograd gives its factors' gradients other strides than a matmul's.
        (x, weight), bias = node.all_input_nodes, None
        obstacle = "its matmul is an einsum; write it as a Linear or a matmul"
    else:
        return None
    if not (is_tensor(x) and is_tensor(weight) and value(weight).ndim == 2):
        return None
    return Logits([], x, weight, not spells(node, F.linear), bias, node, obstacle=obstacle)


def _compute(logits: Logits, node: Node, source: Node) -> None:
    others = [side for side in operands(node) if side is not source]
    if logits.is_normalised:
        logits.obstacle = f"its log-softmax is followed by `{name_of(node)}`"
    elif spells(node, *spellings.TANH) and logits.softcap is None:
        logits.softcap = 1.0
    elif spells(node, *spellings.TIMES) and len(others) == 1:
        logits.times(None if is_tensor(others[0]) else constant(others[0]))
    elif spells(node, *spellings.OVER) and len(others) == 1 and input_of(node) is source:
        divisor = None if is_tensor(others[0]) else constant(others[0])
        logits.times(1 / divisor if divisor else None)
    elif spells(node, *spellings.PLUS) and others and len(logits.steps) == 1 and not logits.bias:
        logits.bias, logits.bias_step = others[0], node
        if not (is_tensor(others[0]) and equal(shape(node), shape(source))):
            logits.obstacle = NOT_A_BIAS
        elif dtype(others[0]) != dtype(source):
            logits.obstacle = "what is added to its matmul has another dtype"
    else:
        logits.obstacle = f"its logits are more than scaled and capped, by `{name_of(node)}`"


def _take_step(logits: Logits, node: Node) -> None:
    source = logits.steps[-1]
    if is_move(node):
        if move := read_move(node, logits.class_dim):
            logits.moves.append(move)
        else:
            logits.obstacle = "its logits are indexed or reshaped in more than their rows"
    elif not spells(node, *spellings.COPIES, *spellings.LOG_SOFTMAX):
        _compute(logits, node, source)
    elif not holds(dtype(node), dtype(source)) or value(node).device != value(source).device:
        logits.obstacle = f"its logits are converted to {dtype(node)} on {value(node).device}"
    elif spells(node, *spellings.LOG_SOFTMAX) and not logits.has_classes_in(
        argument(node, 1, "dim")
    ):
        logits.obstacle = "its classes are not the matmul's columns"


def read_logits(node: Node, budget: int = MAX_DEPTH) -> Logits | None:
    if budget <= 0 or not isinstance(value(node), (torch.Tensor, list, tuple)):
        return None
    if (logits := _matmul(node)) is None:
        is_known = is_move(node) or spells(node, *_KNOWN)
        is_unary = is_known and not spells(node, *_ARITHMETIC)
        budget -= 1 if is_known else _COST_OF_AN_UNKNOWN_STEP
        sources = [input_of(node)] if is_unary else node.all_input_nodes
        found = filter(None, (read_logits(source, budget) for source in sources))
        if (logits := min(found, key=lambda each: bool(each.obstacle), default=None)) is None:
            return None
        if logits.obstacle is None:
            _take_step(logits, node)
        logits.is_normalised |= spells(node, *spellings.LOG_SOFTMAX)
    logits.steps.append(node)
    return logits
