"""Mark the products that may load their weights while the previous kernel still runs.

A product that is not marked is launched without overlap, so it begins only when all earlier work
has ended. Whatever depends on it begins later still, and can meet no write from before the graph.
That leaves the graph's own writes, and copies that Inductor makes of a view.
"""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from ntcompile.fx.editing import update
from ntcompile.fx.nodes import as_op, aten, calls
from ntcompile.fx.views import skip_while
from ntcompile.ops import Linear

_FREE_VIEWS = (aten.permute, aten.slice, aten.split, aten.split_with_sizes, operator.getitem)


def _is_never_written(weight: Node) -> bool:
    owner = skip_while(weight, lambda node: calls(node, *_FREE_VIEWS))
    return owner.op in ("placeholder", "get_attr") and not any(
        user.is_impure() and user.op != "output" for user in owner.users
    )


def fuse(graph: Graph) -> None:
    after_a_product: set[Node] = set()
    for node in list(graph.nodes):
        follows = not after_a_product.isdisjoint(node.all_input_nodes)
        call = as_op(node, Linear)
        if call and follows and all(map(_is_never_written, call.weights)):
            update(node, preload_weights=True)
        # A size is known without running anything.
        if call or (follows and not calls(node, aten.sym_size, aten.sym_stride, aten.sym_numel)):
            after_a_product.add(node)
