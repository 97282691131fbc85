"""A norm takes in the steps around it."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ntcompile._compat.fx import auto_functionalized_v2
from ntcompile.fx.algebra import either_order, is_mul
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
    value,
)
from ntcompile.fx.our_ops import call_at, outputs_of, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import BUDGET, first_input, follow_single_user, readers, skip_while, users
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import holds, is_cast, is_exact, is_reshape, keeps_columns, widened
from ntcompile.ops import Gemm, Normalize
from ntcompile.ops.norm import MAX_WHOLE_ROW, Scale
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
    late = require_ready(call.operands, total, _LATE_WEIGHT)

    def rewrite(edit: Editor) -> None:
        edit = edit.at(total, like=node, late=late)
        outputs = edit.op(replace(call, scale=_as_operand(edit, call.scale)))
        edit.substitute(total, outputs[1])
        edit.replace(normed, outputs[0])

    return Match(root=node, rewrite=rewrite)


def _match_sum(node: Node) -> Match | None:
    call = call_at(node)
    parts = operands(call.x) if calls(call.x, aten.add.Tensor) else []
    if not parts or call.residual is not None:
        return None
    require_constant_eps(call)
    return _with_sum(node, parts, replace(call, x=parts[0], residual=parts[1]))


@rule("residual_norm", Stage.FUSION, Normalize)
def match_residual(node: Node) -> Match | None:
    """total = x + residual; norm(total)  ->  one launch that gives both"""
    return _match_sum(node)


def _is_all_reduced(term: Any) -> bool:
    """By the engine's own operator, which works in place, or by `torch.distributed`."""
    source = skip_while(term, is_reshape)
    if write := item_of(source, None, auto_functionalized_v2):
        return str(write.args[0]) == "ntcompile.all_reduce_.default"
    return str(source.target) == "_c10d_functional.wait_tensor.default"


@rule("residual_norm", Stage.FUSION, Normalize)
def match_reduced_residual(node: Node) -> Match | None:
    """The same after an all-reduce, where no matmul before the sum can take it.

    This comes before the next matmul takes the norm, so that it gets both.
    """
    call = call_at(node)
    terms = filter(is_tensor, operands(call.x)) if calls(call.x, aten.add.Tensor) else ()
    if not (call.is_plain and any(map(_is_all_reduced, terms))):
        return None
    _require_whole_rows(call.x)
    return _match_sum(node)


def _scale_in(product: Node, scaled: Node) -> Scale[Node] | None:
    """The scale, if `product` is `scaled` times a number or a tensor of one element."""
    pairs = list(either_order(product, aten.mul, aten.div))
    is_quotient = calls(product, aten.div)
    for own, factor in pairs[:1] if is_quotient else pairs:
        if own is not scaled or factor is scaled:
            continue
        if number := constant(factor):
            return Scale(1 / number if is_quotient else number) if math.isfinite(number) else None
        is_one = is_tensor(factor) and known(value(factor).numel() == 1) and not is_quotient
        if is_one and value(factor).device == value(scaled).device and dtype(factor) in FLOATS:
            return Scale(element=widened(factor))
    return None


def _as_operand(edit: Editor, scale: Scale[Node] | None) -> Any:
    return scale and scale.map(lambda element: edit.reshape(element, [1]))


def _unscaled(total: Node) -> tuple[Node, Scale[Node] | None]:
    """What `total` is the only use of, and the scale between the two. They are of one type."""
    product = first_input(total) if is_cast(total) else total  # As after `sum *= scale`.
    for summed in filter(is_tensor, operands(product)):
        is_alike = dtype(summed) == dtype(total) and equal(shape(summed), shape(total))
        is_fine = holds(dtype(product), dtype(total))
        if is_alike and is_fine and (scale := _scale_in(product, summed)):
            return (summed, scale) if users(summed) == [product] else (total, None)
    return total, None


def _private_norm(term: Any, total: Node) -> Normalize[Node] | None:
    call = producer(term, Normalize)
    if not (call and call.is_plain and call.residual is None and users(term) == [total]):
        return None
    same_block = term.meta.get("ac_graph_id") == total.meta.get("ac_graph_id")
    require(same_block, "the first norm is in another checkpointed block")
    return call


def _takes_an_addend(normed: Any, total: Node) -> bool:
    """Whether `normed` is all that is read of its launch, and `total` is its only use."""
    node = item_of(normed, 0, Normalize.overload)
    return node is not None and len(outputs_of(node)) == 1 and users(normed) == [total]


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
    elif scale is None or any(_takes_an_addend(part, total) for part in parts):
        return None
    if is_inference and (second := _private_norm(residual, total)):
        call = replace(call, residual=second.x, residual_norm=second.norm)
    _require_whole_rows(total)
    return _with_sum(node, parts, call)


def _only_use(node: Node, *operators: Any) -> Node | None:
    """The only use of a norm, if it calls one of `operators` and keeps the shape and the type."""
    step, *other_uses = users(normed := outputs_of(node)[0])
    if other_uses or not calls(step, *operators) or is_training(node.graph):
        return None
    return step if dtype(step) == dtype(normed) and equal(shape(step), shape(normed)) else None


def _is_written_out(step: Node) -> bool:
    """Whether a matmul or a norm reads it. Inductor may fuse it with any other step after it."""
    ends = itertools.islice(readers(step, is_exact), BUDGET)
    return any(calls(end, Gemm.overload, Normalize.overload, aten.mm, aten.addmm) for end in ends)


@rule("scaled_norm", Stage.FUSION, Normalize)
def match_scale(node: Node) -> Match | None:
    """norm(x) * scale  ->  one launch"""
    product = _only_use(node, aten.mul, aten.div)
    scale = product and _scale_in(product, normed := outputs_of(node)[0])
    if not (product and scale and _is_written_out(product)):
        return None
    _require_whole_rows(product)
    late = require_ready(scale.operands, node, "the scale is not ready when the norm is")

    def rewrite(edit: Editor) -> None:
        given = _as_operand(edit.at(node, late=late), scale)
        edit.update(node, norm=replace(call_at(node).norm, scale=given))
        edit.replace(product, normed)

    return Match(root=product, rewrite=rewrite)


@rule("norm_residual", Stage.FUSION, Normalize)
def match_addend(node: Node) -> Match | None:
    """(norm(x) + residual) * scale  ->  one launch. The scale may be missing."""
    total = _only_use(node, aten.add)
    if total is None or not _takes_an_addend(normed := outputs_of(node)[0], total):
        return None
    addend: Any = next((term for term in operands(total) if term is not normed), None)
    if not (is_tensor(addend) and equal(shape(addend), shape(total))):
        return None
    following = follow_single_user(total, is_mul)[1:3]
    result = next((step for step in following if _unscaled(step)[0] is total), total)
    if not _is_written_out(result):
        return None
    _require_whole_rows(total)
    require_supported(total, addend)

    def rewrite(edit: Editor) -> None:
        scale = None if result is total else _as_operand(edit, _unscaled(result)[1])
        edit.replace(result, edit.op(replace(call_at(node), addend=addend, last_scale=scale))[0])

    return Match(root=result, rewrite=rewrite)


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
