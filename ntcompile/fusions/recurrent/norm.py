"""rms_norm(recurrence(...)) * weight * silu(gate)  ->  the recurrence's last step

The gate may come before the norm, and a norm may be over several heads.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ntcompile.fusions.recurrent.arrivals import arrivals_for
from ntcompile.fx.algebra import either_order
from ntcompile.fx.checks import require_ready
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import Layout, generic_shape, is_move
from ntcompile.fx.nodes import FLOATS, aten, calls, dtype, is_tensor, shape, value
from ntcompile.fx.our_ops import as_op, call_at, outputs_of
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.search import follow_single_user, users
from ntcompile.fx.sizes import equal, static
from ntcompile.fx.views import exact, holds, is_conversion, is_reshape, with_rounding
from ntcompile.ops import GatedActivation, Normalize
from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.ops.recurrent.recurrence import GatedNorm, Recurrence


def _next_step(result: Node) -> tuple[Node, Node] | None:
    """`result` as its only user gets it, and that user, if the elements keep their order."""
    chain = follow_single_user(
        result, lambda n: is_reshape(n) or is_conversion(n) or calls(n, aten.permute)
    )
    layout = Layout.whole(result, generic_shape(result))
    with contextlib.suppress(Decline):
        for move in filter(is_move, chain[1:]):
            layout = layout.moved(move)
        if layout == Layout.whole(result, layout.shape) and len(users(chain[-1])) == 1:
            return chain[-1], users(chain[-1])[0]
    return None


def _gate(fields: dict[str, Any], x: Node, user: Node) -> dict[str, Any] | None:
    call = as_op(user, GatedActivation)
    if call is None or call.up is not x or call.gate is x or "gate" in fields or call.up_shift:
        return None
    is_plain = (call.gate_max, call.up_min, call.up_max) == (None, None, None)
    activation = Activate(call.activation, call.slope)
    found = {"gate": call.gate, "activation": activation, "gates_first": "eps" not in fields}
    return found if is_plain else None


def _norm(fields: dict[str, Any], x: Node, user: Node) -> dict[str, Any] | None:
    call = as_op(user, Normalize)
    if call is None or call.x is not x or "eps" in fields or not call.is_plain:
        return None
    norm = call.norm
    if call.residual is not None or norm.bias is not None or norm.weight is x:
        return None
    return {
        "width": static(shape(x)[-1]),
        "eps": norm.eps,
        "weight": norm.weight,
        "offset": norm.offset,
    }


def _weight(fields: dict[str, Any], x: Node, user: Node) -> dict[str, Any] | None:
    """One for each element of all the groups."""
    if "eps" not in fields or fields["weight"] is not None:
        return None
    for own, weight in either_order(user, aten.mul):
        if own is x and is_tensor(weight) and exact(weight).op == "placeholder":
            is_row = equal(shape(weight), shape(x)[value(x).ndim - value(weight).ndim :])
            if (
                is_row
                and dtype(weight) in FLOATS
                and math.prod(generic_shape(weight)) == fields["row"]
            ):
                return {"weight": exact(weight)}
    return None


@rule("recurrence_norm", Stage.FUSION, Recurrence)
def match(node: Node) -> Match | None:
    call, outputs = call_at(node), outputs_of(node)
    batch, tokens, *sizes = shape(call.value)
    heads, size = map(static, sizes)
    if 0 not in outputs or not (heads and size):
        return None
    root = outputs[0]
    fields: dict[str, Any] = {"width": size, "row": heads * size}
    while step := _next_step(root):
        if not (found := _gate(fields, *step) or _norm(fields, *step) or _weight(fields, *step)):
            break
        fields |= found
        root = with_rounding(outputs_of(step[1]).get(0, step[1]))
    if root is outputs[0]:
        return None
    row, width = fields.pop("row"), fields["width"]
    require(width and width % size == 0 and row % width == 0, "its norm is not over whole heads")
    require(dtype(root) in FLOATS, f"its norm is rounded to {dtype(root)}")
    norm: GatedNorm[Node] = GatedNorm(**fields, dtype=dtype(root))
    late = require_ready(norm.operands, node, "its gate is computed from its result")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(node, late=late)
        gate = norm.gate and edit.reshape(norm.gate, [batch, tokens, row // width, width])
        weight = norm.weight and edit.reshape(
            norm.weight, [value(norm.weight).numel() // width, width]
        )
        fused = replace(
            call,
            norm=replace(norm, gate=gate, weight=weight),
            arrivals=arrivals_for(edit, call),
            order=[0, 1, 2, 3],
        )
        results = edit.op(fused)
        for index, old in (outputs | {0: root}).items():
            edit.replace(old, results[index])

    found_match = Match(root=root, inputs=[call.value, outputs[0], *norm.operands], rewrite=rewrite)
    for rounded in filter(is_tensor, found_match.interior()):
        is_harmless = holds(dtype(rounded), dtype(call.value)) or holds(dtype(rounded), dtype(root))
        require(is_harmless, f"it rounds to {dtype(rounded)} part of the way")
    return found_match
