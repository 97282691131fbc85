"""(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias  ->  ntcompile::layer_norm"""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch.fx import Node

from ntcompile.fx.algebra import close, factorisations, is_mul, shifted, terms
from ntcompile.fx.checks import (
    require_no_gradients,
    require_private,
    require_same_precision,
    require_supported,
)
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import memory_order, same_values
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduced_dims,
    shape,
    value,
)
from ntcompile.fx.rule import Decline, Match, Rule, Stage, require
from ntcompile.fx.search import first_input, follow_single_user, users
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import flat, is_conversion, is_transparent, uncast, widened, with_rounding
from ntcompile.ops import LayerNorm
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.patterns.norm import (
    exponent,
    is_weight,
    mean_square,
    require_only_an_eps,
    why_no_norm,
)

_VARIANCES = (aten.var, aten.var_mean)


def _reduction(node: Any) -> tuple[Any, int]:
    """The operator behind a column of statistics, and which of its results that is."""
    node = flat(node)
    return (first_input(node), argument(node, 1)) if calls(node, operator.getitem) else (node, 0)


def uncentred(node: Any) -> Node | None:
    """The x of `x - mean(x, -1)`."""
    pair = terms(node) if isinstance(node, Node) else []
    if [sign for sign, _ in pair] != [1, -1] or not all(is_tensor(term) for _, term in pair):
        return None
    (_, x), (_, column) = pair
    mean, index = _reduction(column)
    if not (calls(mean, aten.mean) or (calls(mean, aten.var_mean) and index == 1)):
        return None
    is_of_rows = reduced_dims(mean) == [value(x).ndim - 1] and equal(
        shape(column), [*shape(x)[:-1], 1]
    )
    return widened(x) if is_of_rows and same_values(first_input(mean), x) else None


def _variance_of(node: Any) -> Node | None:
    variance, index = _reduction(node)
    if calls(variance, *_VARIANCES) and index == 0:
        x = widened(first_input(variance))
        require(
            reduced_dims(variance) == [value(x).ndim - 1], "it is not over the last dimension alone"
        )
        correction = variance.kwargs.get("correction")
        require(correction not in (None, 1), "its variance is the unbiased one")
        require(correction == 0, f"its variance has a correction of {correction}")
        return x
    try:
        return uncentred(mean_square(node))
    except Decline:  # The rule for RMSNorm gives that reason.
        return None


def _with_bias(scaled: Node, x: Node) -> tuple[Node, Node | None]:
    *_, last = follow_single_user(scaled, is_conversion)
    for total in users(last) if len(users(last)) == 1 else ():
        for result, bias in itertools.permutations(
            operands(total) if calls(total, aten.add) else [], 2
        ):
            if result is last and is_tensor(bias) and is_weight(bias, x):
                return with_rounding(total), widened(bias)
    return scaled, None


def _match_at(scaled: Node, x: Node, factor: Node, divides: bool, eps: float) -> Match | None:
    for product in factorisations(scaled):
        rest = product.without(factor, below=divides)
        if not rest or rest.below or len(rest.above) > 2 or not close(rest.coefficient, 1):
            continue
        others = [node for node in rest.above if not same_values(uncentred(node), x)]
        weight, offset = shifted(others[0]) if others else (None, 0.0)
        if len(others) == len(rest.above) - 1 and (weight is None or is_weight(weight, x)):
            break
    else:
        return None
    weight, (root, bias) = weight and widened(weight), _with_bias(scaled, x)
    if not equal(shape(root), shape(x)):
        return None

    def rewrite(edit: Editor) -> None:
        rows = [node and edit.reshape(node, [edit.size(node, -1)]) for node in (weight, bias)]
        call = LayerNorm(
            x=x,
            weight=rows[0],
            bias=rows[1],
            eps=eps,
            offset=offset,
            dtype=dtype(root),
            order=memory_order(value(root)),
        )
        edit.replace(root, *edit.op(call))

    found = Match(root=root, inputs=[x, weight, bias], rewrite=rewrite)
    require_supported(root, *found.inputs)
    require_same_precision(found)
    statistics = [node for node in found.interior() if calls(node, aten.mean, operator.getitem)]
    require_private(statistics, {*found.interior(), root}, "its mean or its variance is")
    return found


def match(root_variance: Node) -> Match | None:
    power = exponent(root_variance)
    if power not in (0.5, -0.5) or not isinstance(first_input(root_variance), Node):
        return None
    total = uncast(first_input(root_variance))
    variance, eps = shifted(total)
    if variance is total and calls(total, aten.add):
        require(
            not any(map(_variance_of, filter(is_tensor, operands(total)))), "its eps is no constant"
        )
    if (x := _variance_of(variance)) is None:
        require_only_an_eps(total, _variance_of, "variance")
    if x is None or not shape(x):
        return None
    require_no_gradients(root_variance)
    require(not known(shape(x)[-1] > MAX_WHOLE_ROW), f"its rows are longer than {MAX_WHOLE_ROW}")
    shapes = follow_single_user(root_variance, is_transparent)
    column = next((node for node in shapes if equal(shape(node), [*shape(x)[:-1], 1])), None)
    if column is None:
        raise Decline("the variance does not line up with the rows")
    chain, reason = follow_single_user(column, is_mul), None
    for scaled in reversed(chain[1:]):  # The longest match that holds.
        try:
            if found := _match_at(scaled, x, column, power == 0.5, eps):
                # Without a bias, a mean square is an RMSNorm, whose centring a fusion takes in.
                is_rms_norm = found.inputs[2] is None and not calls(
                    _reduction(variance)[0], *_VARIANCES
                )
                return None if is_rms_norm else found
        except Decline as decline:
            reason = decline
    raise reason or why_no_norm(chain, lambda factor: same_values(uncentred(factor), x))


RULES = [Rule("layer_norm", Stage.PATTERN, (aten.rsqrt, aten.sqrt, aten.pow), match)]
