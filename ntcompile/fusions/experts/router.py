"""topk(softmax(logits)), before experts  ->  ntcompile::route

Among equal scores it takes the first. PyTorch defines no choice there, so other uses of `topk` keep
the one that they have.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ntcompile.fx.checks import require_supported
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
    value,
)
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input, follow_single_user, skip_while, users
from ntcompile.fx.sizes import static
from ntcompile.fx.views import (
    is_conversion,
    is_reshape,
    is_widening,
    keeps_columns,
    widened,
    with_rounding,
)
from ntcompile.ops import Experts, Route

_MAX_EXPERTS = 1024


def _of_each_row(node: Any, reduction: Any, rows: Node) -> bool:
    """Whether `node` is that reduction of `rows`, and keeps the last dimension."""
    is_last = calls(node, reduction) and reduces_rows(node)
    return is_last and argument(node, 2, "keepdim") and same_values(first_input(node), rows)


def _divided_by_its_sum(node: Node) -> Node | None:
    above, below = operands(node) if calls(node, aten.div) and operands(node) else (None, None)
    return above if isinstance(above, Node) and _of_each_row(below, aten.sum, above) else None


def _softmax_of(node: Node) -> Node | None:
    powers = _divided_by_its_sum(node)
    if not (powers and calls(powers, aten.exp) and calls(shifted := first_input(powers), aten.sub)):
        return None
    logits, peak = operands(shifted) or (None, None)
    return logits if isinstance(logits, Node) and _of_each_row(peak, aten.amax, logits) else None


def _before(scores: Node) -> tuple[Node, str | None]:
    computed = first_input(scores) if is_conversion(scores) else scores
    if logits := _softmax_of(computed):
        return widened(logits), "softmax"
    if calls(computed, aten.sigmoid) and dtype(first_input(computed)) in FLOATS:
        return widened(first_input(computed)), "sigmoid"
    return scores, None


def _after(chosen: Node) -> tuple[Node, str | None]:
    """The last step on the chosen scores that the op can take in."""
    source = follow_single_user(chosen, is_widening)[-1]
    pending = [source]
    for node in pending:
        for name, read in (("softmax", _softmax_of), ("sum", _divided_by_its_sum)):
            is_result = node is not source and same_values(read(node), source)
            if is_result and all(set(users(step)) <= {*pending} for step in pending if step < node):
                return node, name
        steps = (aten.amax, aten.sub, aten.exp, aten.sum, aten.div)
        pending += [user for user in users(node) if calls(user, *steps) and user not in pending]
    return chosen, None


@rule("experts_router", Stage.FUSION, Experts)
def match(node: Node) -> Match | None:
    experts = call_at(node)
    ids = skip_while(experts.ids, is_reshape)
    if item_of(ids, None, Route.overload):
        return None
    topk = require(item_of(ids, 1, aten.topk), "the experts' ids do not come straight from topk")
    scores, top_k = first_input(topk), argument(topk, 1)
    is_by_row = is_last_dim(scores, argument(topk, 2, "dim", -1))
    require(is_by_row and argument(topk, 3, "largest", True), "it takes no row's largest scores")
    count = static(shape(scores)[-1])
    is_small = count is not None and count <= _MAX_EXPERTS and isinstance(top_k, int)
    require(is_small, f"it may choose among more than {_MAX_EXPERTS} experts")
    rounded = widened(skip_while(scores, keeps_columns))
    logits, before = _before(rounded)
    require_supported(scores, logits)
    chosen = outputs_of(topk).get(0)
    topk_weights, after = _after(chosen) if chosen else (None, None)
    if topk_weights and dtype(with_rounding(topk_weights)) in FLOATS:
        topk_weights = with_rounding(topk_weights)

    def rewrite(edit: Editor) -> None:
        edit = edit.at(topk)
        rows = edit.find_sizes([value(scores).numel() // count, count])
        call = Route(
            logits=edit.reshape(logits, rows),
            before=before,
            score_dtype=dtype(rounded),
            top_k=top_k,
            after=after,
            dtype=dtype(topk_weights or scores),
        )
        for old, new in zip((topk_weights, ids), edit.op(call)):
            if old is not None:
                edit.replace(old, new)

    return Match(root=node, rewrite=rewrite)
