"""contiguous(permute(attention(...)))  ->  an attention that writes in that order"""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, dims_in, is_dense
from ntcompile.fx.nodes import aten, calls, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import first_input, follow_single_user, past_aliases, users
from ntcompile.fx.views import is_view
from ntcompile.ops import Attention, AttentionBackward
from ntcompile.ops.attention.fused import FusedAttention


@rule("attention_layout", Stage.PREPARE, Attention, FusedAttention)
def match(node: Node) -> Match | None:
    call, outputs = call_at(node), outputs_of(node)
    if 0 not in outputs:
        return None
    views = follow_single_user(outputs[0], is_view)
    copy, *others = users(views[-1]) or [node]
    if others or not calls(copy, aten.clone) or not is_dense(copy, range(value(copy).ndim)):
        return None
    further = {user for view in views for user in view.users} - {*views, copy}
    ends = (end for user in further for end in past_aliases(user))
    if not all(calls(end, AttentionBackward.overload, aten.sym_size) for end in ends):
        return None  # Only those take any layout.
    dims = dims_in(Geometry.of(first_input(copy)), Geometry.of(outputs[0]))
    if dims is None:
        return None
    order = [dim for dim in range(4) if dim not in dims] + dims

    def rewrite(edit: Editor) -> None:
        reordered = edit.op(dataclasses.replace(call, order=order))
        edit = edit.at(copy)
        edit.replace(copy, edit.call(aten.permute.default, reordered[0], order))
        for index, output in outputs.items():
            edit.substitute(output, reordered[index])

    return Match(root=node, rewrite=rewrite)
