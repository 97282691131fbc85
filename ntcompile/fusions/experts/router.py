"""topk(softmax(logits) + bias), before experts  ->  ntcompile::route

Among equal scores it takes the first. PyTorch defines no choice there, so other uses of `topk` keep
the one that they have.
"""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from ntcompile.fusions.experts.groups import takes_largest, unmasked
from ntcompile.fx.algebra import either_order, shifted
from ntcompile.fx.checks import require_ready, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.nodes import (
    FLOATS,
    argument,
    aten,
    calls,
    dtype,
    is_last_dim,
    item_of,
    operands,
    reduces_rows,
    shape,
    tensor_pairs,
    value,
)
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, follow_single_user, skip_while, upstream, users
from ntcompile.fx.sizes import equal, static
from ntcompile.fx.views import (
    exact,
    holds,
    is_conversion,
    is_reshape,
    is_widening,
    keeps_columns,
    widened,
    with_rounding,
)
from ntcompile.ops import Experts, Route
from ntcompile.patterns.experts.operands import indexed
from ntcompile.patterns.norm import is_weight

_MAX_EXPERTS = 1024

# Some of a `Route`'s.
Fields = dict[str, Any]


def _of_each_row(node: Any, reduction: Any, rows: Node) -> bool:
    """Whether `node` is that reduction of `rows`, and keeps the last dimension."""
    is_last = calls(node, reduction) and reduces_rows(node)
    return is_last and argument(node, 2, "keepdim") and same_values(first_input(node), rows)


def _divided_by_its_sum(node: Node) -> tuple[Node | None, Fields]:
    """The dividend, and what keeps the sum from being zero."""
    if not (calls(node, aten.div) and operands(node)):
        return None, {}
    above, below = operands(node)
    guards: Fields = {}
    if calls(below, aten.clamp_min) and (least := constant(argument(below, 1))) is not None:
        below, guards["min_sum"] = first_input(below), least
    if calls(below, aten.add):
        below, guards["eps"] = shifted(below)
    is_own = isinstance(above, Node) and _of_each_row(below, aten.sum, above)
    return above if is_own else None, guards


def _softmax_of(node: Node) -> Node | None:
    powers, guards = _divided_by_its_sum(node)
    if guards or not (powers and calls(powers, aten.exp) and calls(first_input(powers), aten.sub)):
        return None
    logits, peak = operands(first_input(powers)) or (None, None)
    return logits if isinstance(logits, Node) and _of_each_row(peak, aten.amax, logits) else None


def _before(scores: Node) -> Fields:
    rounded = widened(skip_while(scores, keeps_columns))
    computed = first_input(rounded) if is_conversion(rounded) else rounded
    logits, before = rounded, None
    if inner := _softmax_of(computed):
        logits, before = widened(inner), "softmax"
    elif calls(computed, aten.sigmoid) and dtype(first_input(computed)) in FLOATS:
        logits, before = widened(first_input(computed)), "sigmoid"
    return {"logits": logits, "before": before, "score_dtype": dtype(rounded)}


def _gathered_scores(ids: Node, keys: Node, width: int) -> tuple[Node | None, Fields]:
    """The scores that are gathered by the ids, where the keys are those plus at most a bias."""
    total = exact(keys)
    sums = tensor_pairs(total) if calls(total, aten.add) else []
    for gather in (user for user in users(ids) if calls(user, aten.gather)):
        scores, rows = first_input(gather), [*shape(ids)[:-1], width]
        is_by_row = is_last_dim(scores, argument(gather, 1)) and equal(shape(scores), rows)
        if not (is_by_row and argument(gather, 2) is ids):
            continue
        if exact(scores) is total:
            return gather, _before(scores)
        for term, bias in sums:
            is_row = is_weight(bias, total) and equal(shape(total)[-1:], [width])
            if is_row and exact(term) is exact(scores) and equal(shape(term), shape(total)):
                return gather, _before(scores) | {"bias": widened(bias), "key_dtype": dtype(total)}
    return None, {}


def _is_only_use(result: Node, steps: list[Node]) -> bool:
    """Whether nothing else reads those of the `steps` that lead to `result`."""
    inside = set(upstream([result], steps.__contains__)).intersection(steps)
    return all(inside.issuperset(users(step)) for step in inside - {result})


def _normalised(chosen: Node) -> tuple[Node, Fields]:
    """The last step that makes the chosen scores add up to one, if the op can take it in."""
    source = follow_single_user(chosen, is_widening)[-1]
    pending = [source]
    for node in pending:
        dividend, guards = _divided_by_its_sum(node)
        for after, read in (("softmax", _softmax_of(node)), ("sum", dividend)):
            if node is not source and same_values(read, source) and _is_only_use(node, pending):
                return node, {"after": after, **guards}
        steps = (aten.amax, aten.sub, aten.exp, aten.sum, aten.add, aten.clamp_min, aten.div)
        pending += [user for user in users(node) if calls(user, *steps) and user not in pending]
    return chosen, {}


def _table_of(factor: Any, ids: Node, width: int) -> Node | None:
    """The table of `table[ids]`, which has a number for each expert."""
    pair = indexed(widened(factor))
    is_table = pair and pair[1] is ids and equal(shape(pair[0]), [width])
    return widened(pair[0]) if pair and is_table and dtype(pair[0]) in FLOATS else None


def _scaled(weights: Node, ids: Node, logits: Node) -> tuple[Node, Fields]:
    """The last of the casts and the multiplications that follow, and the factors so far."""
    fields: Fields = {"scale": 1.0}
    while len(following := users(weights)) == 1:
        (step,) = following
        is_product = calls(step, aten.mul) and equal(shape(step), shape(weights))
        if not (is_product or is_conversion(step)) or not holds(dtype(step), dtype(logits)):
            break
        if is_product:
            factor = next((f for own, f in either_order(step, aten.mul) if own is weights), None)
            table = _table_of(factor, ids, shape(logits)[-1])
            if (number := constant(factor)) is not None and math.isfinite(number):
                fields["scale"] *= number
            elif table is not None and "expert_scales" not in fields:
                fields["expert_scales"] = table
            else:
                break
        weights = step
    rounded = with_rounding(weights)
    return rounded if dtype(rounded) in FLOATS else weights, fields


@rule("experts_router", Stage.FUSION, Experts)
def match(node: Node) -> Match | None:
    experts = call_at(node)
    ids = skip_while(experts.ids, is_reshape)
    if item_of(ids, None, Route.overload):
        return None
    topk = require(item_of(ids, 1, aten.topk), "the experts' ids do not come straight from topk")
    require(takes_largest(topk), "it takes no constant count of a row's largest scores")
    masked = first_input(topk)
    count = static(shape(masked)[-1]) or 0
    require(0 < count <= _MAX_EXPERTS, f"it may choose among more than {_MAX_EXPERTS} experts")
    try:
        (keys, groups), left_out = unmasked(masked), None
    except Decline as decline:
        keys, groups, left_out = masked, None, f"{decline}, so its mask is left out"

    chosen = outputs_of(topk).get(0)
    weights, fields = (chosen, {}) if chosen else _gathered_scores(ids, keys, count)
    fields = fields or _before(keys)
    require_supported(masked, fields["logits"], fields.get("bias"))
    if weights is not None:
        weights, after = _normalised(weights)
        weights, factors = _scaled(weights, ids, fields["logits"])
        fields |= after | factors
    rows: Fields = {name: fields[name] for name in ("bias", "expert_scales") if name in fields}
    require_supported(masked, *rows.values())
    late = require_ready(rows.values(), topk, "its experts' scales depend on the choice")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(topk, late=late)
        views: Fields = {name: edit.reshape(row, [count]) for name, row in rows.items()}
        views["logits"] = edit.reshape(fields["logits"], [value(masked).numel() // count, count])
        call: Route[Node] = Route(
            **fields | views,
            groups=groups,
            masks_scores=chosen is not None,
            top_k=argument(topk, 1),
            dtype=dtype(weights or masked),
        )
        for old, new in zip((weights, ids), edit.op(call)):
            if old is not None:
                edit.replace(old, new)

    return Match(root=node, rewrite=rewrite, left_out=left_out)
