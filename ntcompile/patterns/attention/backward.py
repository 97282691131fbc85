"""The three products that end a spelled-out attention's backward  ->  ntcompile::attention_backward

For weights `p`, and the output's gradient `g`:

    t = (g @ v.T) * p
    d = (t - p * t.sum(-1)) * scale
    d @ k, q.T @ d, p.T @ g

All of that is checked, since a hook or a custom function can give a forward another backward.
"""

from __future__ import annotations

import dataclasses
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
    operands,
    prims,
    shape,
    value,
)
from ntcompile.fx.scalars import constant, divided
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import first_input, same_values, skip_while
from ntcompile.ops import Attention, AttentionBackward
from ntcompile.ops.attention.attention import Attending
from ntcompile.patterns.attention.scores import (
    Scores,
    Selection,
    is_transparent,
    run_time_scaled,
    with_factors,
)


class Gradients(NamedTuple):
    output_grad: Node
    # By the place of their operand among the query, the key and the value.
    products: dict[int, Node]


def is_differentiable(scores: Scores) -> bool:
    """The backward kernel lets a gradient through any finite score, as an addition does."""
    fills = (mask.fill for mask in scores.masks if isinstance(mask, Selection))
    return scores.softcap is None and scores.floor is None and set(fills) <= {-math.inf}


def _is_transposed(node: Any, original: Any) -> bool:
    return calls(node, aten.permute) and first_input(node) is original and node.args[1] == [0, 2, 1]


def _products_with_transposed(operand: Any, side: int) -> list[Node]:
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


def _before_scale_and_masks(node: Any, scores: Scores) -> Node | None:
    total, unmet = sympy.S.One, list(scores.factors)
    while True:
        node = skip_while(node, is_transparent)
        factor, inner = scaled(node)
        inner = _unmasked(node, scores) or inner
        for (tensor, found), wanted in itertools.product(run_time_scaled(node), unmet):
            if found.divides == wanted.divides and same_values(found.tensor, wanted.tensor):
                factor, inner = sympy.S.One, tensor
                unmet.remove(wanted)
                break
        if inner is node or not equal(shape(inner), shape(node)):
            return (
                node
                if not unmet and close(sympy.simplify(divided(total, scores.scale)), 1)
                else None
            )
        total, node = total * factor, inner


def _output_grad(score_grad: Any, scores: Scores, weights: Node, values: Any) -> Node | None:
    """The `g` that makes `score_grad` the `d` above."""

    def is_weights(node: Node) -> bool:
        return skip_while(node, is_transparent) is weights and equal(shape(node), shape(weights))

    centred = _before_scale_and_masks(score_grad, scores)
    if centred is None or not calls(centred, prims.fma):
        return None
    negated, total, terms = (argument(centred, index) for index in range(3))
    if not (calls(negated, aten.neg) and calls(total, aten.sum) and calls(terms, aten.mul)):
        return None
    dims = [dim % value(weights).ndim for dim in argument(total, 1, "dim") or []]
    by_rows = dims == [value(weights).ndim - 1] and argument(total, 2, "keepdim", False)
    weight_grad, factor = operands(terms)
    if not (
        by_rows
        and first_input(total) is terms
        and all(map(is_weights, (first_input(negated), factor)))
    ):
        return None
    product = skip_while(weight_grad, is_transparent)
    fits = equal(shape(weight_grad), shape(weights)) and calls(product, aten.bmm)
    return first_input(product) if fits and _is_transposed(product.args[1], values) else None


def read_gradients(scores: Scores, weights: Node, root: Node) -> Gradients | None:
    """The gradients of the two products' operands, as far as the backward takes them."""
    if not (calls(scores.product, aten.bmm) and calls(root, aten.bmm)):
        return None
    (left, right), values = scores.product.args, root.args[1]
    found: list[tuple[int, Node, Any]] = []
    for place, operand, side in ((0, right, 1), (1, left, 0)):
        for product in _products_with_transposed(operand, side):
            if output_grad := _output_grad(product.args[1 - side], scores, weights, values):
                found.append((place, product, output_grad))
    found += [(2, p, p.args[1]) for p in _products_with_transposed(first_input(root), 0)]
    products = {place: product for place, product, _ in found}
    agree = len({output_grad for *_, output_grad in found}) == 1 and len(products) == len(found)
    return Gradients(found[0][2], products) if agree else None


def replace_gradients(
    edit: Editor,
    gradients: Gradients,
    forward: Attention[Node],
    results: list[Node],
    scores: Scores,
) -> None:
    edit = edit.at(min(gradients.products.values()))
    output, statistics = results
    call = AttentionBackward(
        **{field.name: getattr(forward, field.name) for field in dataclasses.fields(Attending)},
        output=output,
        statistics=statistics,
        output_grad=edit.reshape(gradients.output_grad, edit.find_sizes(shape(output))),
        masks_gradients=any(isinstance(mask, Selection) for mask in scores.masks),
    )
    new = edit.op(call)
    new[0] = with_factors(edit, new[0], scores.factors)
    new[1] = edit.permute(new[1], (0, 1, 3, 2))
    for place, product in gradients.products.items():
        edit = edit.at(product)
        edit.replace(product, edit.cast(new[place], dtype(product)))
