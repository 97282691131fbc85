"""Mark the products that may load their weights while the previous kernel still runs.

A product that is not marked is launched without overlap, so it begins only when all earlier work
has ended. Whatever depends on it begins later still, and can meet no write from before the graph.
That leaves the graph's own writes, and copies that Inductor makes of a view.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node

from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import as_op, aten, calls, is_size
from ntcompile.fx.rule import Match
from ntcompile.fx.views import skip_while
from ntcompile.ops import Linear

_FREE_VIEWS = (aten.permute, aten.slice, aten.split, aten.split_with_sizes, operator.getitem)


def _is_never_written(weight: Node) -> bool:
    owner = skip_while(weight, lambda node: calls(node, *_FREE_VIEWS))
    return owner.op in ("placeholder", "get_attr") and not any(
        user.is_impure() and user.op != "output" for user in owner.users
    )


@per_graph
def _after_a_product(graph: Graph) -> set[Node]:
    after: set[Node] = set()
    for node in graph.nodes:
        follows = any(n in after or calls(n, Linear.overload) for n in node.all_input_nodes)
        if follows and not is_size(node):  # A size is known without running anything.
            after.add(node)
    return after


def match_preload(node: Node) -> Match | None:
    call: Any = as_op(node, Linear)
    if node not in _after_a_product(node.graph) or not all(map(_is_never_written, call.weights)):
        return None
    return Match(root=node, rewrite=lambda edit: edit.update(node, preload_weights=True))
