"""What the backward of a joint graph reads, and what may be overwritten before it runs.

The graph may write to its inputs, and the caller to any input or output that eager does not save.
Inductor drops clones, and computes cheap steps again in the backward, even from an input that has
been written to since.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ntcompile._compat.fx import InputMutationAOTOutput
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    calls_of,
    is_backward,
    is_size,
    is_tensor,
    is_training,
)
from ntcompile.fx.our_ops import as_op, call_at, outputs_of
from ntcompile.fx.search import first_input, skip_while, upstream
from ntcompile.fx.views import is_identity, is_view
from ntcompile.ops import OPS, AttentionBackward, Sdpa

SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, True)
_ALWAYS_SAVED = (aten.mm, aten.addmm, aten.bmm, aten.convolution)


def owner(node: Node) -> Node:
    """The node whose memory this one shares once Inductor has dropped the copies."""
    return skip_while(node, lambda node: is_view(node) or is_identity(node))


def _exposed(graph: Graph) -> list[Any]:
    return [*graph.find_nodes(op="placeholder"), *argument(graph.output_node(), 0)]


def is_recomputed(node: Node) -> bool:
    return node.meta.get("recompute", True) not in SAVING


def _with_sources(nodes: Iterable[Node], unread: Container[Node] = ()) -> set[Node]:
    """These, and all that a checkpoint reads to make them again, other than through `unread`."""

    def is_made_again(node: Node) -> bool:
        return is_recomputed(node) and not is_size(node) and node not in unread

    return {node for node in upstream(nodes, is_made_again, math.inf) if node not in unread}


def _read_in_backward(graph: Graph) -> list[Node]:
    forward = (node for node in graph.nodes if not is_backward(node))
    return [n for n in forward if any(is_backward(u) and not is_size(u) for u in n.users)]


@per_graph
def needed_in_backward(graph: Graph) -> set[Node]:
    return _with_sources(_read_in_backward(graph))


def forward_of(backward: Node) -> Node | None:
    """None in a nested region, whose forward is in a graph of its own."""
    statistics = call_at(backward).statistics
    statistics = skip_while(statistics, is_identity)
    return None if statistics.op == "placeholder" else first_input(statistics)


def _unread_by_formula(graph: Graph) -> Iterator[Node]:
    """The operands of SDPA that our backward reads, and that of eager's formula does not."""
    for backward in calls_of(graph, AttentionBackward.overload):
        forward = forward_of(backward)
        if forward and (call := as_op(forward, Sdpa)) and call.is_composite:
            wants_query, wants_key = (place in outputs_of(backward) for place in (0, 1))
            if not (wants_query or wants_key):
                yield call.value
            # Where it keeps the scores, it reads each factor only for the other's gradient.
            if not (is_recomputed(forward) or wants_key):
                yield call.query
            if not (is_recomputed(forward) or wants_query):
                yield call.key


@per_graph
def saved_by_eager(graph: Graph) -> set[int]:
    """The places among the inputs and outputs of those that the backward reads where they lie."""
    if not is_training(graph):
        return set()
    direct = _read_in_backward(graph)
    reached = _with_sources(direct, unread=set(_unread_by_formula(graph)))
    sources = (node for node in reached if not is_recomputed(node))
    read = {skip_while(node, is_view) for node in (*direct, *sources)}
    return {
        i
        for i, node in enumerate(_exposed(graph))
        if is_tensor(node) and skip_while(node, is_view) in read
    }


@per_graph
def _writable_by_caller(graph: Graph) -> set[Node]:
    exposed = [(i, node) for i, node in enumerate(_exposed(graph)) if is_tensor(node)]
    return {owner(node) for i, node in exposed if i not in saved_by_eager(graph)}


@per_graph
def stale_in_backward(graph: Graph) -> set[Node]:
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


def writable_after(forward: Node) -> set[Node]:
    """An op that a checkpoint runs again saves nothing."""
    return set() if is_recomputed(forward) else _writable_by_caller(forward.graph)


def may_be_overwritten(operand: Node, forward: Node) -> bool:
    """Unlike under Inductor, which saves an input of the graph where it lies too."""
    if operand in stale_in_backward(forward.graph):
        return True
    is_input = skip_while(operand, is_view).op == "placeholder"
    return not is_input and owner(operand) in writable_after(forward)


def is_made_from_writable(operand: Node) -> bool:
    """Whether the caller may write to it, or to what a checkpoint makes it from again."""
    sources = (node for node in _with_sources([operand]) if not is_recomputed(node))
    return not _writable_by_caller(operand.graph).isdisjoint(map(owner, sources))
