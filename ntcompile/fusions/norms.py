"""A norm takes in the steps around it."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.checks import require_no_gradients, require_ready, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_strides
from ntcompile.fx.nodes import (
    FLOATS,
    aten,
    calls,
    dtype,
    is_tensor,
    is_training,
    item_of,
    operands,
    shape,
    tensor_pairs,
    value,
)
from ntcompile.fx.our_ops import call_at, outputs_of, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import BUDGET, first_input, readers, skip_while, users
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import holds, is_cast, is_exact, keeps_columns, widened
from ntcompile.ops import Gemm, Normalize
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.patterns.norm import uncentred

_MAX_SIBLINGS = 3
_LATE_WEIGHT = "the norm's weight is not ready when the sum is"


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


def _require_whole_rows(rows: Node) -> None:
    fits = known(shape(rows)[-1] <= MAX_WHOLE_ROW)
    require(fits, f"its rows may be longer than {MAX_WHOLE_ROW}")


def _with_sum(node: Node, parts: list[Any], call: Normalize[Node]) -> Match | None:
    """`call` in the place of the norm `node`, and of the sum of `parts` that it normalises."""
    total, normed = call_at(node).x, outputs_of(node)[0]
    if not all(map(is_tensor, parts)):
        return None
    require(all(equal(shape(part), shape(total)) for part in parts), "the residual is broadcast")
    require_supported(total, *parts)
    same_layout = same_strides(shape(total), value(total).stride(), value(normed).stride())
    require(same_layout, "the sum and the norm differ in layout")
    same_block = total.meta.get("ac_graph_id") == node.meta.get("ac_graph_id")
    require(same_block, "the sum is in another checkpointed block")
    # The sum may be used before the norm, so the op goes where the sum was.
    late = require_ready([*call.norm.operands, call.addend], total, _LATE_WEIGHT)

    def rewrite(edit: Editor) -> None:
        edit = edit.at(total, like=node, late=late)
        outputs = edit.op(replace(call, scale=call.scale and edit.reshape(call.scale, [1])))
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
    return _with_sum(node, parts, replace(call, x=parts[0], residual=parts[1]))


def _unscaled(total: Node) -> tuple[Node, Node | None]:
    """The sum and the scale, if `total` is a sum of its own type times a tensor of one element."""
    product = first_input(total) if is_cast(total) else total  # As after `sum *= scale`.
    is_product = calls(product, aten.mul) and holds(dtype(product), dtype(total))
    for summed, scale in tensor_pairs(product) if is_product else ():
        is_alike = dtype(summed) == dtype(total) and equal(shape(summed), shape(total))
        is_one = known(value(scale).numel() == 1) and value(scale).device == value(total).device
        if is_alike and is_one and dtype(scale) in FLOATS and users(summed) == [product]:
            return summed, widened(scale)
    return total, None


def _private_norm(term: Any, total: Node) -> Normalize[Node] | None:
    call = producer(term, Normalize)
    if not (call and call.is_plain and call.residual is None and users(term) == [total]):
        return None
    same_block = term.meta.get("ac_graph_id") == total.meta.get("ac_graph_id")
    require(same_block, "the first norm is in another checkpointed block")
    return call


@rule("sandwich_norm", Stage.FUSION, Normalize)
def match_sandwich(node: Node) -> Match | None:
    """total = (rms_norm(x) + residual) * scale; rms_norm(total)  ->  one launch that gives both

    Either the first norm or the scale may be missing, and the residual may be a norm too.
    """
    call = call_at(node)
    # A backward reads what the scale and the residual's norm would leave out.
    is_inference = not is_training(node.graph)
    total, scale = _unscaled(call.x) if is_inference else (call.x, None)
    parts = operands(total) if call.is_plain and calls(total, aten.add) else []
    if not parts or parts[0] is parts[1]:
        return None
    x, residual = parts if _private_norm(parts[0], total) else parts[::-1]
    call = replace(call, x=x, residual=residual, scale=scale)
    if first := _private_norm(x, total):
        call = replace(call, x=first.x, first=first.norm)
    elif scale is None:
        return None
    if is_inference and (second := _private_norm(residual, total)):
        call = replace(call, residual=second.x, residual_norm=second.norm)
    _require_whole_rows(total)
    return _with_sum(node, parts, call)


def _step_before_a_matmul(node: Node, operator: Any) -> tuple[Node, Any] | None:
    """The only use of a lone norm, and its other operand.

    Before anything but a matmul, Inductor may fuse that step with the next.
    """
    call = call_at(node)
    if call.residual is not None or call.addend is not None or is_training(node.graph):
        return None
    normed = outputs_of(node)[0]
    step, *other_uses = users(normed)
    pairs = () if other_uses else either_order(step, operator)
    operand = next((other for own, other in pairs if own is normed is not other), None)
    if operand is None or dtype(step) != dtype(normed) or not equal(shape(step), shape(normed)):
        return None
    ends = itertools.islice(readers(step, is_exact), BUDGET)
    if not any(calls(end, Gemm.overload, aten.mm, aten.addmm) for end in ends):
        return None
    _require_whole_rows(step)
    return step, operand


@rule("scaled_norm", Stage.FUSION, Normalize)
def match_scale(node: Node) -> Match | None:
    """norm(x) * number  ->  one launch"""
    if (found := _step_before_a_matmul(node, aten.mul)) is None:
        return None
    product, number = found[0], constant(found[1])
    if number is None or not math.isfinite(number):
        return None
    call = call_at(node)
    call = replace(call, norm=replace(call.norm, scale=number))
    return Match(root=product, rewrite=lambda edit: edit.replace(product, *edit.op(call)))


@rule("norm_residual", Stage.FUSION, Normalize)
def match_addend(node: Node) -> Match | None:
    """norm(x) + residual  ->  one launch"""
    if (found := _step_before_a_matmul(node, aten.add)) is None:
        return None
    total, addend = found
    if not (is_tensor(addend) and equal(shape(addend), shape(total))):
        return None
    require_supported(total, addend)
    call = replace(call_at(node), addend=addend)
    return Match(root=total, rewrite=lambda edit: edit.replace(total, *edit.op(call)))


@rule("sibling_norm", Stage.FUSION, Normalize)
def match_sibling(node: Node) -> Match | None:
    """A further RMSNorm of a sandwich's sum  ->  a further output of that launch"""
    call = call_at(node)
    sandwich = item_of(skip_while(call.x, keeps_columns), 1, Normalize.overload)
    is_lone = call.residual is None and call.addend is None and not is_training(node.graph)
    if sandwich is None or not is_lone or call.norm.centred:
        return None
    require_constant_eps(call)
    host = call_at(sandwich)
    require(host.norm.eps == call.norm.eps, "the norms differ in eps")
    require(len(host.siblings) < _MAX_SIBLINGS, f"a launch takes at most {_MAX_SIBLINGS} of them")
    late = require_ready(call.norm.operands, sandwich, _LATE_WEIGHT)

    def rewrite(edit: Editor) -> None:
        edit = edit.at(sandwich, late=late)
        outputs = edit.replace_call(sandwich, replace(host, siblings=(*host.siblings, call.norm)))
        edit.replace(outputs_of(node)[0], outputs[-1])

    return Match(root=node, rewrite=rewrite)
