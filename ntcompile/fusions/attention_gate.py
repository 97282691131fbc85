"""attention(q, k, v) * sigmoid(gate)  ->  attention(q, k, v, gate=gate)

The gate may also go through a softplus, and may be one number for each head.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ntcompile.fx.algebra import either_order, is_polynomial
from ntcompile.fx.checks import (
    require_no_gradients,
    require_ready,
    require_same_precision,
    require_supported,
)
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_tensor, shape
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, follow_single_user, users, walk_while
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import is_cast, is_exact, is_transparent, widened, with_rounding
from ntcompile.ops import Attention
from ntcompile.ops.attention.attention import SOFTPLUS_THRESHOLD
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.attention.masking import TILE


def _softplus_input(node: Node) -> Node | None:
    """The x of `where(x > 20, x, log1p(exp(x)))`, in which PyTorch leaves factors of one."""
    if not calls(node, aten.where):
        return None
    test, x, small = (argument(node, index) for index in range(3))
    if calls(small, aten.div.Tensor) and constant(argument(small, 1)) == 1:
        small = first_input(small)
    if not (calls(test, aten.gt) and calls(small, aten.log1p)):
        return None
    power, x = first_input(small), widened(x)
    is_softplus = calls(power, aten.exp) and constant(argument(test, 1)) == SOFTPLUS_THRESHOLD
    is_of_x = is_softplus and all(is_polynomial(first_input(n), x, {1: 1.0}) for n in (test, power))
    return x if is_of_x else None


def _moves(node: Node) -> bool:
    return is_transparent(node) or calls(node, aten.permute, aten.expand)


def _moved(edit: Editor, tensor: Node, move: Node, backwards: bool = False) -> Node:
    """What `move` does to its source, or undoes of it, but for a cast or a copy."""
    if calls(move, aten.permute):
        order = [dim % len(shape(move)) for dim in argument(move, 1)]
        return edit.permute(tensor, sorted(order, key=order.__getitem__) if backwards else order)
    sizes = shape(first_input(move) if backwards else move)
    is_broadcast = calls(move, aten.expand) and not backwards
    return edit.expand(tensor, sizes) if is_broadcast else edit.reshape(tensor, sizes)


def _as_output(edit: Editor, gate: Node, to_product: list[Node], views: list[Node]) -> Node:
    """The gate takes its activation's way to the product, and the output's way back."""
    for move in to_product:
        gate = _moved(edit, gate, move)
    if not equal(shape(gate), shape(views[-1])):
        gate = edit.expand(gate, shape(views[-1]))
    for view in reversed(views[1:]):
        gate = _moved(edit, gate, view, backwards=True)
    return gate


@rule("attention_gate", Stage.FUSION, Attention, FusedAttention)
def match(node: Node) -> Match | None:
    call, outputs = call_at(node), outputs_of(node)
    # PyTorch's own kernel may get a long call that has no mask.
    if 0 not in outputs or (call.from_unmasked_sdpa and not known(shape(call.query)[2] < TILE)):
        return None
    views = follow_single_user(outputs[0], lambda user: is_exact(user) or calls(user, aten.permute))
    product, *others = users(views[-1]) or [node]
    factor: Any = next((b for a, b in either_order(product, aten.mul) if a is views[-1]), None)
    if not is_tensor(factor):
        return None
    *moves, activation = walk_while(factor, _moves)
    softplus = _softplus_input(activation)
    if not (softplus or calls(activation, aten.sigmoid)):
        return None
    gate, root = softplus or widened(first_input(activation)), with_rounding(product)
    require_no_gradients(node)
    require(not others, "the attention's output is also used without its gate")
    require(equal(shape(root), shape(views[-1])), "the gate is larger than the attention's output")
    require(dtype(root) == dtype(outputs[0]), "the gated output has another dtype")
    require_supported(root, gate)
    late = require_ready([gate], node, "the gate is not ready when the attention runs")

    def rewrite(edit: Editor) -> None:
        arranged = _as_output(edit.at(node, late=late), gate, moves[::-1], views)
        edit.update(node, gate=arranged, softplus=softplus is not None)
        result = outputs[0]
        for view in (view for view in views[1:] if not is_cast(view)):
            result = _moved(edit, result, view)
        edit.replace(root, result)

    found = Match(root=root, inputs=[outputs[0], gate], rewrite=rewrite)
    require_same_precision(found)
    return found
