"""A norm takes in the steps before it."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.checks import require_no_gradients, require_ready, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_strides
from ntcompile.fx.nodes import aten, calls, is_tensor, operands, shape, value
from ntcompile.fx.our_ops import call_at, outputs_of, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import users
from ntcompile.fx.sizes import equal, known
from ntcompile.ops import Normalize
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.patterns.norm import uncentred


def require_constant_eps(call: Normalize[Node]) -> None:
    require(call.norm.dynamic_eps is None, "the norm's eps is no constant")


@rule("centred_norm", Stage.FUSION, Normalize)
def match_centring(node: Node) -> Match | None:
    """rms_norm(x - mean(x))  ->  layer_norm(x)"""
    call = call_at(node)
    if not call.is_plain or (x := uncentred(call.x)) is None:
        return None
    require_no_gradients(node)
    require(users(call.x) == [node], "the centred values are also used elsewhere")
    require(not known(shape(x)[-1] > MAX_WHOLE_ROW), f"its rows are longer than {MAX_WHOLE_ROW}")
    require_supported(x)
    centred = replace(call, x=x, norm=replace(call.norm, centred=True))
    return Match(root=node, rewrite=lambda edit: edit.replace_call(node, centred))


def _with_sum(node: Node, call: Normalize[Node]) -> Match | None:
    """`call` in the place of the norm `node`, and of the sum that it normalises."""
    total, normed = call_at(node).x, outputs_of(node)[0]
    if not all(map(is_tensor, parts := operands(total))):
        return None
    require(all(equal(shape(part), shape(total)) for part in parts), "the residual is broadcast")
    require_supported(total, *parts)
    same_layout = same_strides(shape(total), value(total).stride(), value(normed).stride())
    require(same_layout, "the sum and the norm differ in layout")
    same_block = total.meta.get("ac_graph_id") == node.meta.get("ac_graph_id")
    require(same_block, "the sum is in another checkpointed block")
    # The sum may be used before the norm, so the op goes where the sum was.
    late = require_ready(
        call.norm.operands,
        total,
        "the norm's weight is not ready when the sum is",
    )

    def rewrite(edit: Editor) -> None:
        edit = edit.at(total, like=node, late=late)
        outputs = edit.op(call)
        edit.substitute(total, outputs[1])
        edit.replace(normed, outputs[0])

    return Match(root=node, rewrite=rewrite)


@rule("residual_norm", Stage.FUSION, Normalize)
def match_residual(node: Node) -> Match | None:
    """total = x + residual; norm(total)  ->  one launch that gives both"""
    call = call_at(node)
    parts = operands(call.x) if calls(call.x, aten.add.Tensor) else []
    if not parts or call.residual is not None:
        return None
    require_constant_eps(call)
    return _with_sum(node, replace(call, x=parts[0], residual=parts[1]))


@rule("sandwich_norm", Stage.FUSION, Normalize)
def match_sandwich(node: Node) -> Match | None:
    """total = rms_norm(x) + residual; rms_norm(total)  ->  one launch that gives both"""
    call = call_at(node)
    total = call.x
    for branch, residual in either_order(total, aten.add) if call.is_plain else ():
        first = producer(branch, Normalize)
        if first and first.is_plain and branch is not residual and users(branch) == [total]:
            break
    else:
        return None
    fits = known(shape(total)[-1] <= MAX_WHOLE_ROW)
    require(fits, f"its rows may be longer than {MAX_WHOLE_ROW}")
    same_block = branch.meta.get("ac_graph_id") == total.meta.get("ac_graph_id")
    require(same_block, "the first norm is in another checkpointed block")
    return _with_sum(node, replace(call, x=first.x, residual=residual, first=first.norm))
