"""Move and remove the nodes that have no effect but their value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from torch.fx import Graph, Node

from ntcompile._compat.fx import is_erased
from ntcompile.fx.nodes import is_pure
from ntcompile.fx.search import upstream

# What moves up stays in memory for longer.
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
    sources = upstream(filter(None, needed), lambda node: node > place, math.inf)
    late = list(itertools.islice((node for node in sources if node >= place), _MAX_HOISTED + 1))
    can_move = len(late) <= _MAX_HOISTED and place not in late and all(map(is_pure, late))
    return sorted(late) if can_move else None
