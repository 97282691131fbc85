"""Give a fused backward its own copy of what may be overwritten before it runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable
from typing import Any

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, calls_of, is_backward, is_tensor
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import skip_while
from ntcompile.fx.training import (
    SAVING,
    forward_of,
    is_made_from_writable,
    is_recomputed,
    needed_in_backward,
    owner,
    stale_in_backward,
    writable_after,
)
from ntcompile.fx.views import is_identity
from ntcompile.ops import OPS, AttentionBackward, LinearCrossEntropy, Sdpa


def _at_risk(
    forward: Node, names: Iterable[str], eager_saves: Container[str] = ()
) -> dict[str, Node]:
    """Those of the named operands that may be overwritten before the backward."""
    call = call_at(forward)
    return {
        name: operand
        for name in names
        if (operand := getattr(call, name)) is not None
        if operand in stale_in_backward(forward.graph)
        or (name not in eager_saves and is_made_from_writable(operand))
    }


def _saved_copy(edit: Editor, tensor: Node) -> Node:
    """A copy that Inductor neither drops nor makes again. Layers that share a mask share it."""
    for user in tensor.users:
        is_copy = calls(user, aten.maximum) and user.args == (tensor, tensor)
        if is_copy and user.meta.get("recompute") in SAVING and user < edit.place:
            return user
    copy = edit.copy(tensor)
    copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return copy


@rule("saved_tensors", Stage.PREPARE, AttentionBackward)
def match_attention(backward: Node) -> Match | None:
    if (forward := forward_of(backward)) is None:
        return None
    gradients = call_at(backward)
    statistics = skip_while(gradients.statistics, is_identity)
    call = call_at(forward)
    writable, at_risk = writable_after(forward), _at_risk(forward, Sdpa.saved)
    output = owner(gradients.output)
    if not at_risk and output not in writable:
        return None

    def rewrite(edit: Editor) -> None:
        copies = {name: _saved_copy(edit.at(forward), x) for name, x in at_risk.items()}
        early = edit.at(forward)
        result, kept = early.op(dataclasses.replace(call, **copies))
        given = result
        # The forward gets the copy. The partitioner may put off one that only the backward reads.
        if output in writable:
            writable.add(given := early.copy(result))
            if "recompute" in forward.meta:  # Or a checkpoint would save what the caller gets.
                given.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        edit.substitute(output, given)
        edit.substitute(statistics, kept)
        edit.update(backward, **copies, output=result)

    return Match(root=backward, rewrite=rewrite)


def _loss_operands(node: Node) -> list[Any]:
    call = call_at(node)
    return [skip_while(getattr(call, name), is_identity) for name in call.saved]


@rule("saved_tensors", Stage.PREPARE, LinearCrossEntropy)
def match_loss(backward: Node) -> Match | None:
    """A backward that makes the logits again reads operands that eager's does not."""
    if not is_backward(backward):
        return None
    graph, operands = backward.graph, _loss_operands(backward)
    forward = next(n for n in calls_of(graph, backward.target) if _loss_operands(n) == operands)
    if is_backward(forward):
        return None
    call, again = (call_at(n) for n in (forward, backward))
    # Eager saves each factor for the other's gradient.
    trained = f"{call.wanted} {again.wanted}".split()
    saved = {name for name, other in (("x", "weight"), ("weight", "x")) if other in trained}
    if not (at_risk := _at_risk(forward, call.saved, eager_saves=saved)):
        return None

    def rewrite(edit: Editor) -> None:
        copies = {name: _saved_copy(edit.at(forward), x) for name, x in at_risk.items()}
        edit.update(forward, **copies)
        edit.update(backward, **copies)

    return Match(root=backward, rewrite=rewrite)


@rule("saved_tensors", Stage.CLEAN_UP, *OPS)
def match_recomputed(forward: Node) -> Match | None:
    """Run again for one result, an op also reads what its others need, such as a threshold."""
    if not (is_recomputed(forward) and forward in needed_in_backward(forward.graph)):
        return None
    at_risk = [n for n in forward.all_input_nodes if is_tensor(n) and is_made_from_writable(n)]

    def rewrite(edit: Editor) -> None:
        edit.redirect(forward, {operand: _saved_copy(edit, operand) for operand in at_risk})

    return Match(root=forward, rewrite=rewrite) if at_risk else None
