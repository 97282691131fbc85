"""Read the dropout of attention weights, and draw the random words that stand for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile._compat.inductor import config
from ntcompile.fx.algebra import close, scaled
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import argument, aten, calls, is_tensor, operands, shape, users, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import first_input, is_cast, skip_while
from ntcompile.ops.attention.dropout import WORD_RANGE


class Dropout(NamedTuple):
    """`result` is `(rand > rate) * weights / (1 - rate)`, and `kept` is that comparison."""

    result: Node
    kept: Node
    rate: float

    def undone(self, grad: Any) -> Node | None:
        """The gradient of `result`, if `grad` is that of the weights."""
        for inner, factors in itertools.permutations(operands(grad) * calls(grad, aten.mul), 2):
            if not is_tensor(factors):
                continue
            factor, flags = scaled(factors)
            is_same = skip_while(flags, is_cast) is self.kept and equal(shape(inner), shape(flags))
            if is_same and close(factor * (1 - self.rate), 1):
                return inner  # type: ignore[no-any-return]
        return None


def read_dropout(weights: Node) -> Dropout | None:
    masked, *others = users(weights) or [weights]
    if others or not calls(masked, aten.mul) or len(users(masked)) != 1:
        return None
    kept = next((side for side in operands(masked) if calls(side, aten.gt)), None)
    if kept is None or not calls(first_input(kept), aten.rand):
        return None
    (result,), rate = users(masked), constant(argument(kept, 1))
    is_whole = equal(shape(kept), shape(weights)) and len(first_input(kept).users) == 1
    if rate is None or not is_whole or not calls(result, aten.mul):
        return None
    factor, inner = scaled(result)
    return (
        Dropout(result, kept, rate) if inner is masked and close(factor * (1 - rate), 1) else None
    )


def require_free_to_draw(rate: float, masks: Iterable[Node]) -> None:
    require(0 < rate < 1, f"its dropout has a rate of {rate}")
    require(not config.fallback_random, "`fallback_random` asks for eager's own dropout")
    # Reentrant checkpointing runs a block without gradients and then with them, and both must draw
    # alike. So what would be declined in training is declined without gradients too.
    pending = [mask for mask in masks if value(mask).is_floating_point()]
    for node in pending:
        is_unknown = node.op == "placeholder" and "val" in node.meta  # Only Dynamo's graph tells.
        may_train = is_unknown or value(node).requires_grad
        require(not may_train, "it has dropout, and a mask that may be trained")
        sources = filter(is_tensor, node.all_input_nodes)
        pending += [s for s in sources if s not in pending and value(s).is_floating_point()]


def draw(edit: Editor, rate: float, query: Node, key: Node) -> dict[str, Any]:
    """The arguments of an attention with dropout."""
    like = {"dtype": torch.int32, "device": value(query).device}
    heads = [edit.size(query, 0), edit.size(query, 1)]
    noise = {
        name: edit.call(aten.randint.low, *WORD_RANGE, [*heads, edit.size(tensor, 2)], **like)
        for name, tensor in (("query_noise", query), ("key_noise", key))
    }
    return {"dropout": rate, **noise}
