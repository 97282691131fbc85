"""The two sums of an RMSNorm's backward  ->  ntcompile::rms_norm_backward

For `v = mean(x ** 2) + eps`, the output's gradient `g`, and `s = g * weight`:

    s / sqrt(v) - x * mean(s * x) / v ** 1.5
    (g * x / sqrt(v)).sum(rows)

Both are checked as formulas, since a hook or a custom function can give a norm another backward.
"""

from __future__ import annotations

import itertools
from typing import Any

import sympy
from torch.fx import Node

from ntcompile.fx.algebra import close, is_mul
from ntcompile.fx.checks import require_ready, require_same_precision, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import memory_order
from ntcompile.fx.nodes import (
    aten,
    calls,
    dtype,
    is_tensor,
    is_training,
    operands,
    reduced_dims,
    shape,
    value,
)
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.scalars import ARITHMETIC, as_sympy, scalar
from ntcompile.fx.search import MAX_DEPTH, downstream, first_input
from ntcompile.fx.sizes import equal, hint
from ntcompile.fx.training import may_be_overwritten
from ntcompile.fx.views import is_conversion, uncast, widened
from ntcompile.ops import Normalize, RmsNormBackward
from ntcompile.ops.norm import MAX_BACKWARD_ROW, MAX_OUTPUT_GRADS
from ntcompile.patterns.norm import exponent, is_weight, split_eps

X, V = sympy.Symbol("x"), sympy.Symbol("v", positive=True)
_POWERS = (-1.5, -1, -0.5, 0.5, 1, 2, 3)


class _Formulas:
    """Nodes as formulas of `X` and `V`. Any other tensor is a symbol."""

    def __init__(self, call: Normalize[Node]) -> None:
        self.x, self.eps, self.column = call.x, call.norm.eps, [*shape(call.x)[:-1], 1]
        self.nodes: dict[Any, Node] = {}
        self.known: dict[Node, Any] = {call.x: X}

    def symbol(self, node: Node) -> Any:
        symbol = sympy.Symbol(f"_{widened(node).name}")
        self.nodes[symbol] = widened(node)
        return symbol

    def of(self, node: Any, depth: int = MAX_DEPTH) -> Any:
        if (number := scalar(node)) is not None:
            return number
        if (node := widened(node)) not in self.known:
            formula = self._expanded(node, depth - 1) if depth and is_tensor(node) else None
            self.known[node] = self.symbol(node) if formula is None else formula
        return self.known[node]

    def _expanded(self, node: Node, depth: int) -> Any:
        if calls(node, aten.neg):
            return -self.of(first_input(node), depth)
        if equal(shape(node), self.column) and split_eps(node) == (self.x, self.eps):
            return V
        if is_conversion(node) or calls(node, aten.expand):
            formula = self.of(first_input(node), depth)
            is_rounded = is_conversion(node) and formula in self.nodes
            return None if is_rounded else formula
        if calls(node, aten.rsqrt, aten.sqrt, aten.pow) and exponent(node) in _POWERS:
            formula = self.of(first_input(node), depth) ** sympy.Rational(exponent(node))
        elif calls(node, *ARITHMETIC) and (pair := operands(node)):
            apply = ARITHMETIC[node.target.overloadpacket]  # type: ignore[union-attr]
            formula = apply(*(self.of(side, depth) for side in pair))
        else:
            return None
        # Upstream gradients stay whole. A later layer's has `X` in it, as a part of its own input.
        if calls(node, aten.add, aten.sub):
            return formula if formula.has(V) else None
        return formula if formula.has(X, V) or equal(shape(node), self.column) else None


def _is_pointwise(node: Node) -> bool:
    return is_mul(node) or calls(node, aten.pow, aten.expand, aten.add, aten.sub)


def _is_one(ratio: Any) -> bool:
    return close(sympy.cancel(ratio), 1)


def _x_grad(formulas: _Formulas, row_sum: Node) -> tuple[Node, Node, Node | None] | None:
    """The last node that is the first formula plus at most one tensor, its `s`, and that tensor."""
    x, summand = formulas.x, formulas.of(first_input(row_sum))
    if len(others := summand.free_symbols & formulas.nodes.keys()) != 1:
        return None
    (scaled,) = others
    by_row = summand / (scaled * X)
    if by_row.has(scaled, X) or not equal(shape(formulas.nodes[scaled]), shape(x)):
        return None
    mean = formulas.symbol(row_sum) / by_row / as_sympy(shape(x)[-1])
    found = None
    for node in downstream(row_sum, _is_pointwise, MAX_DEPTH):
        if not (calls(node, *ARITHMETIC) or is_conversion(node)):
            continue
        terms = sympy.Add.make_args(sympy.expand(formulas.of(node)))
        passed = [formulas.nodes[term] for term in terms if term in formulas.nodes]
        pairs = itertools.permutations(term for term in terms if term not in formulas.nodes)
        is_whole = len(terms) == 2 + len(passed) <= 3 and any(
            _is_one(direct * sympy.sqrt(V) / scaled)
            and _is_one(-through_mean * sympy.sqrt(V) ** 3 / (X * mean))
            for direct, through_mean in pairs
        )
        is_ready = all(part < row_sum for part in passed)  # A later one is an earlier layer's.
        if is_whole and is_ready and all(equal(shape(part), shape(x)) for part in (node, *passed)):
            found = node, formulas.nodes[scaled], next(iter(passed), None)
    return found


def _split_weight(scaled: Node, x: Node) -> tuple[Node, Node] | None:
    sides = operands(mul) if calls(mul := uncast(scaled), aten.mul) else []
    for grad, weight in itertools.permutations(map(widened, filter(is_tensor, sides)), 2):
        if equal(shape(grad), shape(x)) and is_weight(weight, x):
            return grad, weight
    return None


def _summands(grad: Node, most: int) -> list[Node]:
    """A norm that feeds several matmuls gets a gradient from each."""
    sides = operands(grad) if calls(grad, aten.add) and most > 1 else []
    if not sides or not all(is_tensor(side) and equal(shape(side), shape(grad)) for side in sides):
        return [grad]
    first, last = map(widened, sides)
    return [*(_summands(first, most - 1) if len(first.users) == 1 else [first]), last]


@rule("rms_norm_backward", Stage.FUSION, Normalize)
def match(node: Node) -> Match | None:
    if not (is_training(node.graph) and (call := call_at(node)).is_plain):
        return None
    x, formulas = call.x, _Formulas(call)
    sums = [n for n in downstream(x, is_mul, 6) if calls(n, aten.sum)]
    sums = [total for total in sums if equal(shape(first_input(total)), shape(x))]
    *rows, last = range(value(x).ndim)
    by_column = [total for total in sums if reduced_dims(total) == rows]
    by_row = [n for n in sums if reduced_dims(n) == [last] and equal(shape(n), formulas.column)]
    if not by_column or not by_row:  # One gradient alone is a single pass for Inductor too.
        return None

    for row_sum, weight_grad in itertools.product(by_row, by_column):
        if (found := _x_grad(formulas, row_sum)) and (factors := _split_weight(found[1], x)):
            (x_grad, _, residual_grad), (grad, weight) = found, factors
            if _is_one(
                formulas.of(first_input(weight_grad)) * sympy.sqrt(V) / (formulas.of(grad) * X)
            ):
                break
    else:
        raise Decline("its backward is not the plain one")
    width = hint(shape(x)[-1])
    require(width and width <= MAX_BACKWARD_ROW, f"its rows are wider than {MAX_BACKWARD_ROW}")
    require(not may_be_overwritten(x, node), "its input may be overwritten before the backward")
    grads = _summands(grad, MAX_OUTPUT_GRADS)
    inputs = [x, weight, residual_grad, *grads]
    first = min(x_grad, weight_grad)
    late = require_ready(
        inputs, first, "one of its gradients is needed before the other can be made"
    )

    def rewrite(edit: Editor) -> None:
        edit = edit.at(first, late=late)
        call = RmsNormBackward(
            x=x,
            weight=edit.reshape(weight, [edit.size(weight, -1)]),
            output_grads=grads,
            residual_grad=residual_grad,
            eps=formulas.eps,
            dtype=dtype(x_grad),
            weight_dtype=dtype(weight_grad),
            order=memory_order(value(x_grad)),
        )
        for old, new in zip((x_grad, weight_grad), edit.op(call)):
            edit.replace(old, new)

    require_supported(x_grad, weight_grad, *inputs)
    require_same_precision(
        Match(root=x_grad, inputs=inputs, gradients=[weight_grad], rewrite=rewrite)
    )
    return Match(root=first, rewrite=rewrite)
