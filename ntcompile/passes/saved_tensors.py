"""Give a fused backward its own copy of what may be overwritten before it runs.

The graph may write to its inputs, and the caller to any input or output that eager does not save.
Inductor drops clones, and computes cheap steps again in the backward, even from an input that has
been written to since.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ntcompile._compat.fx import InputMutationAOTOutput
from ntcompile.fx.editing import Editor
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import (
    argument,
    as_op,
    aten,
    calls,
    calls_of,
    is_backward,
    is_size,
    is_tensor,
    is_training,
    outputs_of,
)
from ntcompile.fx.rule import Match, Rule, Stage
from ntcompile.fx.views import first_input, is_identity, is_view, skip_while
from ntcompile.ops import OPS, AttentionBackward, LinearCrossEntropy, Sdpa
from ntcompile.passes.checkpointing import SAVING

_ALWAYS_SAVED = (aten.mm, aten.addmm, aten.bmm, aten.convolution)


def _owner(node: Node) -> Node:
    """The node whose memory this one shares once Inductor has dropped the copies."""
    return skip_while(node, lambda node: is_view(node) or is_identity(node))


def _exposed(graph: Graph) -> list[Any]:
    return [*graph.find_nodes(op="placeholder"), *argument(graph.output_node(), 0)]


def _is_recomputed(node: Node) -> bool:
    return node.meta.get("recompute", True) not in SAVING


def _with_sources(nodes: Iterable[Node], unread: Container[Node] = ()) -> set[Node]:
    """These, and all that a checkpoint reads to make them again, other than through `unread`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and node not in unread:
            found.add(node)
            if _is_recomputed(node) and not is_size(node):
                pending += node.all_input_nodes
    return found


def _read_in_backward(graph: Graph) -> list[Node]:
    forward = (node for node in graph.nodes if not is_backward(node))
    return [n for n in forward if any(is_backward(u) and not is_size(u) for u in n.users)]


def _forward_of(backward: Node) -> Node | None:
    """None in a nested region, whose forward is in a graph of its own."""
    statistics = AttentionBackward.from_arguments(backward.args).statistics
    statistics = skip_while(statistics, is_identity)
    return None if statistics.op == "placeholder" else first_input(statistics)


def _unread_by_formula(graph: Graph) -> Iterator[Node]:
    """The operands of SDPA that our backward reads, and that of eager's formula does not."""
    for backward in calls_of(graph, AttentionBackward.overload):
        forward = _forward_of(backward)
        if forward and (call := as_op(forward, Sdpa)) and call.is_composite:
            wants_query, wants_key = (place in outputs_of(backward) for place in (0, 1))
            if not (wants_query or wants_key):
                yield call.value
            # Where it keeps the scores, it reads each factor only for the other's gradient.
            if not (_is_recomputed(forward) or wants_key):
                yield call.query
            if not (_is_recomputed(forward) or wants_query):
                yield call.key


@per_graph
def saved_by_eager(graph: Graph) -> set[int]:
    """The places among the inputs and outputs of those that the backward reads where they lie."""
    if not is_training(graph):
        return set()
    direct = _read_in_backward(graph)
    reached = _with_sources(direct, unread=set(_unread_by_formula(graph)))
    sources = (node for node in reached if not _is_recomputed(node))
    read = {skip_while(node, is_view) for node in (*direct, *sources)}
    return {
        i
        for i, node in enumerate(_exposed(graph))
        if is_tensor(node) and skip_while(node, is_view) in read
    }


@per_graph
def _writable_by_caller(graph: Graph) -> set[Node]:
    exposed = [(i, node) for i, node in enumerate(_exposed(graph)) if is_tensor(node)]
    return {_owner(node) for i, node in exposed if i not in saved_by_eager(graph)}


@per_graph
def _stale_in_backward(graph: Graph) -> set[Node]:
    """The inputs that the graph overwrites, and what is cheaply computed from them."""
    # The graph writes to some itself, and returns the new values of the others.
    outputs = graph.output_node().meta.get("desc") or []
    later = [o.mutated_input for o in outputs if isinstance(o, InputMutationAOTOutput)]
    stale = {n for n in graph.find_nodes(op="placeholder") if n.meta.get("desc") in later}
    stale.update(map(first_input, calls_of(graph, aten.copy_.default)))
    for node in graph.nodes:
        if not calls(node, *_ALWAYS_SAVED, *OPS) and not stale.isdisjoint(node.all_input_nodes):
            stale.add(node)
    return stale


def _writable_after(forward: Node) -> set[Node]:
    """An op that a checkpoint runs again saves nothing. `match_recomputed` guards its sources."""
    return set() if _is_recomputed(forward) else _writable_by_caller(forward.graph)


def may_be_overwritten(operand: Node, forward: Node) -> bool:
    """Unlike under Inductor, which saves an input of the graph where it lies too."""
    if operand in _stale_in_backward(forward.graph):
        return True
    is_input = skip_while(operand, is_view).op == "placeholder"
    return not is_input and _owner(operand) in _writable_after(forward)


def _is_made_from_writable(operand: Node) -> bool:
    """Whether the caller may write to it, or to what a checkpoint makes it from again."""
    sources = (node for node in _with_sources([operand]) if not _is_recomputed(node))
    return not _writable_by_caller(operand.graph).isdisjoint(map(_owner, sources))


def _at_risk(
    forward: Node, names: Iterable[str], eager_saves: Container[str] = ()
) -> dict[str, Node]:
    """Those of the named operands that may be overwritten before the backward."""
    call = OPS[forward.target].from_arguments(forward.args)
    return {
        name: operand
        for name in names
        if (operand := getattr(call, name)) is not None
        if operand in _stale_in_backward(forward.graph)
        or (name not in eager_saves and _is_made_from_writable(operand))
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


def match_attention(backward: Node) -> Match | None:
    if (forward := _forward_of(backward)) is None:
        return None
    gradients = AttentionBackward.from_arguments(backward.args)
    statistics = skip_while(gradients.statistics, is_identity)
    call = OPS[forward.target].from_arguments(forward.args)
    writable, at_risk = _writable_after(forward), _at_risk(forward, Sdpa.saved)
    output = _owner(gradients.output)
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
    call = LinearCrossEntropy.from_arguments(node.args)
    return [skip_while(getattr(call, name), is_identity) for name in call.saved]


def match_loss(backward: Node) -> Match | None:
    """A backward that makes the logits again reads operands that eager's does not."""
    if not is_backward(backward):
        return None
    graph, operands = backward.graph, _loss_operands(backward)
    forward = next(n for n in calls_of(graph, backward.target) if _loss_operands(n) == operands)
    if is_backward(forward):
        return None
    call, again = (LinearCrossEntropy.from_arguments(n.args) for n in (forward, backward))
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


@per_graph
def _needed_in_backward(graph: Graph) -> set[Node]:
    return _with_sources(_read_in_backward(graph))


def match_recomputed(forward: Node) -> Match | None:
    """Run again for one result, an op also reads what its others need, such as a threshold."""
    if not (_is_recomputed(forward) and forward in _needed_in_backward(forward.graph)):
        return None
    at_risk = [n for n in forward.all_input_nodes if is_tensor(n) and _is_made_from_writable(n)]

    def rewrite(edit: Editor) -> None:
        edit.redirect(forward, {operand: _saved_copy(edit, operand) for operand in at_risk})

    return Match(root=forward, rewrite=rewrite) if at_risk else None


RULES = [
    Rule("saved_tensors", Stage.PREPARE, (AttentionBackward.overload,), match_attention),
    Rule("saved_tensors", Stage.PREPARE, (LinearCrossEntropy.overload,), match_loss),
    Rule("saved_tensors", Stage.CLEAN_UP, tuple(OPS), match_recomputed),
]
