"""Move and remove the nodes that have no effect but their value."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Graph, Node

from ntcompile._compat.fx import is_erased
from ntcompile.fx.nodes import is_pure

_MAX_HOISTED = 32


def erase(node: Node) -> None:
    """Remove `node` if it is unused, and then whatever only it used."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not is_erased(node) and not node.users and is_pure(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def erase_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        erase(node)


def late_inputs(needed: Iterable[Node | None], place: Node) -> list[Node] | None:
    """What must move for `needed` to be ready at `place`, in order. None if it cannot."""
    late: set[Node] = set()
    pending = [node for node in needed if node is not None]
    while pending:
        node = pending.pop()
        if node in late or node < place:
            continue
        if node is place or len(late) == _MAX_HOISTED or not is_pure(node):
            return None
        late.add(node)
        pending += node.all_input_nodes
    return sorted(late)
