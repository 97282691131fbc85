"""contiguous(permute(attention(...)))  ->  an attention that writes in that order"""

from __future__ import annotations

import dataclasses

from torch.fx import Graph, Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import (
    as_op,
    aten,
    calls,
    calls_of,
    follow_single_user,
    outputs_of,
    users,
    value,
)
from ntcompile.fx.views import Geometry, dims_in, first_input, is_view
from ntcompile.ops import Attention, AttentionBackward


def _takes_any_layout(node: Node) -> bool:
    if calls(node, aten.alias, aten.detach):
        return all(map(_takes_any_layout, node.users))
    return calls(node, AttentionBackward.overload, aten.sym_size)


def fuse(graph: Graph) -> None:
    for node in calls_of(graph, Attention.overload):
        call, outputs = as_op(node, Attention), outputs_of(node)
        if call is None or 0 not in outputs:
            continue
        views = follow_single_user(outputs[0], is_view)
        copy, *others = users(views[-1]) or [node]
        if others or not calls(copy, aten.clone) or not value(copy).is_contiguous():
            continue
        chain = {*views, copy}
        if not all(
            user in chain or _takes_any_layout(user) for view in views for user in view.users
        ):
            continue
        dims = dims_in(Geometry.of(first_input(copy)), Geometry.of(outputs[0]))
        if dims is None:
            continue
        order = [dim for dim in range(4) if dim not in dims] + dims
        reordered = Editor(node).op(dataclasses.replace(call, order=order))
        edit = Editor(copy)
        edit.replace(copy, edit.call(aten.permute.default, reordered[0], order))
        for index, output in outputs.items():
            if not output._erased:
                output.replace_all_uses_with(reordered[index])
