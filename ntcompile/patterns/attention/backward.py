"""The three matmuls that end a spelled-out attention's backward  ->  ntcompile::attention_backward

For weights `p`, and the output's gradient `g`:

    t = (g @ v.T) * p
    d = (t - p * t.sum(-1)) * scale
    d @ k, q.T @ d, p.T @ g

Dropout scales `g @ v.T`, sinks add a column to `t`, and a softcap scales `d` by its slope.
All of that is checked, since a hook or a custom function can give a forward another backward.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from ntcompile.fx.algebra import close, scaled
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_backward,
    is_last_dim,
    operands,
    prims,
    reduces_rows,
    shape,
    slice_of,
)
from ntcompile.fx.scalars import constant, divided
from ntcompile.fx.search import first_input, skip_while
from ntcompile.fx.selections import Selection
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import flat, is_transparent, uncast
from ntcompile.ops import Attention, AttentionBackward
from ntcompile.ops.attention.attention import Attending
from ntcompile.patterns.attention.dropout import Dropout
from ntcompile.patterns.attention.scores import Scores, run_time_scaled, with_factors


class Softmax(NamedTuple):
    """The forward's weights, and what it does beside them."""

    weights: Node
    has_sinks: bool
    dropout: Dropout | None


class Gradients(NamedTuple):
    output_grad: Node
    # By the place of their operand among the query, the key, the value and the sinks.
    matmuls: dict[int, Node]


def is_differentiable(scores: Scores) -> bool:
    """The backward kernel lets a gradient through any finite score, as an addition does."""
    fills = (mask.fill for mask in scores.masks if isinstance(mask, Selection))
    return scores.floor is None and set(fills) <= {-math.inf}


def _is_transposed(node: Any, original: Any) -> bool:
    return calls(node, aten.permute) and first_input(node) is original and node.args[1] == [0, 2, 1]


def _matmuls_with_transposed(operand: Any, side: int) -> list[Node]:
    transposes = (user for user in operand.users if _is_transposed(user, operand))
    return [
        user
        for transposed in transposes
        for user in transposed.users
        if is_backward(user) and calls(user, aten.bmm) and user.args[side] is transposed
    ]


def _unmasked(node: Node, scores: Scores) -> Node | None:
    """What `node` passes on, if it only zeroes the gradients of scores that have no weight."""
    if not calls(node, aten.where):
        return None
    for mask, sizes in zip(scores.masks, scores.masked_shapes):
        if isinstance(mask, Selection) and mask.condition is first_input(node):
            kept, other = node.args[1:] if mask.keeps else node.args[:0:-1]
            alike = isinstance(kept, Node) and equal(shape(kept), sizes)
            if alike and equal(shape(node), sizes) and constant(other) == 0:
                return kept  # type: ignore[return-value]
    return None


def _pair(node: Any, operator: Any) -> list[Any]:
    return (calls(node, operator) and operands(node)) or [None, None]


def _before_tanh(node: Node, tanh: Node) -> Node | None:
    """The `g` of `g * (1 - tanh * tanh)`."""
    grad, slope = _pair(node, aten.mul)
    one, square = _pair(slope, aten.sub)
    is_square = [uncast(side) for side in _pair(square, aten.mul)] == [tanh, tanh]
    return grad if is_square and constant(one) == 1 else None


def _before_scale_and_masks(node: Any, scores: Scores) -> Node | None:
    total, unmet, tanh = sympy.S.One, list(scores.factors), scores.tanh
    while True:
        node = flat(node)
        factor, inner = scaled(node)
        inner = _unmasked(node, scores) or inner
        if tanh is not None and (grad := _before_tanh(node, tanh)):
            factor, inner, tanh = sympy.S.One, grad, None
        for (tensor, found), wanted in itertools.product(run_time_scaled(node), unmet):
            if found.is_same(wanted):
                factor, inner = sympy.S.One, tensor
                unmet.remove(wanted)
                break
        if inner is node or not equal(shape(inner), shape(node)):
            is_whole = not unmet and tanh is None
            return (
                node
                if is_whole and close(sympy.simplify(divided(total, scores.scale)), 1)
                else None
            )
        total, node = total * factor, inner


def _before_shift(grad: Any) -> Any:
    """Subtracting a row's maximum gives its place the sum of the row's gradients, which is zero."""
    inner, moved = _pair(grad, aten.add)
    if not calls(moved, aten.scatter.src) or constant(first_input(moved)) != 0:
        return grad
    total = argument(moved, 3)
    negated: Any = first_input(total) if calls(total, aten.sum) and reduces_rows(total) else None
    return inner if calls(negated, aten.neg) and first_input(negated) is inner else grad


def _takes_columns(node: Any, operator: Any, start: Any, count: Any) -> bool:
    """Whether a slice, or a scatter of one, is of `count` columns from `start`."""
    if not calls(node, operator):
        return False
    part, (dim, first, step) = node if operator is aten.slice else argument(node, 1), slice_of(node)
    return is_last_dim(node, dim) and equal([first, step, shape(part)[-1]], [start, 1, count])


def _logit_grad(score_grad: Any, scores: Scores, softmax: Softmax) -> Any:
    grad = _before_scale_and_masks(score_grad, scores)
    if softmax.has_sinks:
        keys = shape(scores.matmul)[-1]
        grad = first_input(grad) if grad and _takes_columns(grad, aten.slice, 0, keys) else None
    return grad


def _output_grad(logit_grad: Any, softmax: Softmax, values: Any) -> Node | None:
    """The `g` that makes `logit_grad` the `d` above, before its scale."""
    weights, keys = softmax.weights, shape(values)[-2]

    def is_weights(node: Node) -> bool:
        return skip_while(node, is_transparent) is weights and equal(shape(node), shape(weights))

    centred = uncast(_before_shift(uncast(logit_grad)))
    if not calls(centred, prims.fma):
        return None
    negated, total, terms = (argument(centred, index) for index in range(3))
    if not (calls(negated, aten.neg) and calls(total, aten.sum) and calls(terms, aten.mul)):
        return None
    by_rows = reduces_rows(total) and argument(total, 2, "keepdim")
    weight_grad, factor = operands(terms)
    has_weights = all(map(is_weights, (first_input(negated), factor)))
    is_centred = by_rows and first_input(total) is terms and has_weights
    if not (is_centred and equal(shape(weight_grad), shape(weights))):
        return None
    if softmax.has_sinks:
        padded = uncast(weight_grad)
        is_padded = _takes_columns(padded, aten.slice_scatter, 0, keys)
        weight_grad = padded.args[1] if is_padded and constant(first_input(padded)) == 0 else None
    if softmax.dropout and weight_grad:
        weight_grad = softmax.dropout.undone(flat(weight_grad))
    matmul = flat(weight_grad)
    fits = calls(matmul, aten.bmm) and _is_transposed(matmul.args[1], values)
    return first_input(matmul) if fits else None


def read_gradients(scores: Scores, softmax: Softmax, root: Node) -> Gradients | None:
    """The gradients of the two matmuls' operands, as far as the backward takes them."""
    if not (calls(scores.matmul, aten.bmm) and calls(root, aten.bmm)):
        return None
    (left, right), values = scores.matmul.args, argument(root, 1)
    found: list[tuple[int, Node, Any]] = []
    sink_grads: dict[Node, Node] = {}
    for place, operand, side in ((0, right, 1), (1, left, 0)):
        for matmul in _matmuls_with_transposed(operand, side):
            logit_grad = _logit_grad(matmul.args[1 - side], scores, softmax)
            if output_grad := _output_grad(logit_grad, softmax, values):
                found.append((place, matmul, output_grad))
                sink_grads |= {
                    u: output_grad
                    for u in logit_grad.users
                    if _takes_columns(u, aten.slice, shape(values)[-2], 1)
                }
    found += [(3, *pair) for pair in sink_grads.items() if softmax.has_sinks]
    found += [(2, p, p.args[1]) for p in _matmuls_with_transposed(first_input(root), 0)]
    matmuls = {place: matmul for place, matmul, _ in found}
    agree = len({output_grad for *_, output_grad in found}) == 1 and len(matmuls) == len(found)
    return Gradients(found[0][2], matmuls) if agree else None


def replace_gradients(
    edit: Editor,
    gradients: Gradients,
    forward: Attention[Node],
    results: list[Node],
    scores: Scores,
) -> None:
    edit = edit.at(min(gradients.matmuls.values()))
    output, statistics = results
    call = AttentionBackward(
        **forward.fields_of(Attending),
        output=output,
        statistics=statistics,
        output_grad=edit.reshape(gradients.output_grad, shape(output)),
        masks_gradients=any(isinstance(mask, Selection) for mask in scores.masks),
    )
    new = edit.op(call)
    new[0] = with_factors(edit, new[0], scores.factors)
    new[1] = edit.permute(new[1], (0, 1, 3, 2))
    for place, matmul in gradients.matmuls.items():
        edit = edit.at(matmul)
        edit.replace(matmul, edit.cast(new[place], dtype(matmul)))
