"""Have an RMSNorm's kernel save each row's factor for a backward that Inductor compiles.

Made again there, it would cost the weight's gradient a second pass over the rows.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import aten, calls, dtype, is_training, shape
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import MAX_DEPTH, downstream, first_input
from ntcompile.fx.sizes import equal
from ntcompile.ops import Normalize
from ntcompile.patterns.norm import split_eps


def _root_of_mean_square(x: Node, eps: float) -> Node | None:
    """Not one spelled as a power, whose gradient reads the mean square itself."""
    column = [*shape(x)[:-1], 1]

    def leads_there(node: Node) -> bool:
        return not calls(node, aten.add) or equal(shape(node), column)

    for node in downstream(x, leads_there, MAX_DEPTH):
        is_root = calls(node, aten.rsqrt, aten.sqrt) and equal(shape(node), column)
        if is_root and split_eps(first_input(node)) == (x, eps):
            return node
    return None


@rule("saved_rstd", Stage.CLEAN_UP, Normalize)
def match(node: Node) -> Match | None:
    call, outputs = call_at(node), outputs_of(node)
    x = call.x if call.residual is None else outputs.get(1)
    if x is None or not (call.is_plain and is_training(node.graph)):
        return None
    if (root := _root_of_mean_square(x, call.norm.eps)) is None:
        return None
    place = min(node, root)
    if (late := late_inputs(node.all_input_nodes, place)) is None:
        return None

    def rewrite(edit: Editor) -> None:
        edit = edit.at(place, like=node, late=late)
        *results, rstd = edit.op(replace(call, keep_rstd=True))
        for index, output in outputs.items():
            edit.substitute(output, results[index])
        saved = rstd if calls(root, aten.rsqrt) else edit.call(aten.reciprocal.default, rstd)
        edit.replace(root, edit.cast(saved, dtype(root)))

    return Match(root=node, rewrite=rewrite)
