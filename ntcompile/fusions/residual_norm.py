"""total = x + residual; norm(total)  ->  one launch that gives both"""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from ntcompile.fx.checks import require_ready, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_strides
from ntcompile.fx.nodes import aten, calls, is_tensor, operands, shape, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Rule, Stage, require
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal
from ntcompile.ops import LayerNorm, RmsNorm, RmsNormDynamicEps


def require_constant_eps(norm: Node) -> None:
    require(not calls(norm, RmsNormDynamicEps.overload), "the norm's eps is no constant")


def with_sum(node: Node, call: RmsNorm[Node]) -> Match | None:
    """`call` in the place of the norm `node`, and of the sum that it normalises."""
    total, normed = first_input(node), outputs_of(node)[0]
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
        [call.weight, getattr(call, "bias", None)],
        total,
        "the norm's weight is not ready when the sum is",
    )

    def rewrite(edit: Editor) -> None:
        edit = edit.at(total, like=node, late=late)
        outputs = edit.op(call)
        edit.substitute(total, outputs[1])
        edit.replace(normed, outputs[0])

    return Match(root=node, rewrite=rewrite)


def match(node: Node) -> Match | None:
    norm = call_at(node)
    parts = operands(norm.x) if calls(norm.x, aten.add.Tensor) else []
    if not parts:
        return None
    require_constant_eps(node)
    return with_sum(node, dataclasses.replace(norm, x=parts[0], residual=parts[1]))


_NORMS = (RmsNorm, RmsNormDynamicEps, LayerNorm)
RULES = [Rule("residual_norm", Stage.FUSION, tuple(op.overload for op in _NORMS), match)]
