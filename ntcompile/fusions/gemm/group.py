"""x @ wq.T, x @ wk.T, x @ wv.T  ->  one launch"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import as_op, outputs_of
from ntcompile.fx.rule import Match, Rule, Stage, require
from ntcompile.fx.views import is_reshape, readers, same_rows, skip_while
from ntcompile.ops import Gemm
from ntcompile.ops.gemm import MAX_PROJECTIONS


def match(node: Node) -> Match | None:
    call: Any = as_op(node, Gemm)

    def is_sibling(other: Node) -> bool:
        group: Any = as_op(other, Gemm)
        if group is None or not other < node or not same_rows(group.x, call.x):
            return False
        # A gated projection streams two weights, and so wants other tiles.
        is_gated = any(p.inner for p in (*group.projections, *call.projections))
        return not is_gated and (group.prologue, group.dtype) == (call.prologue, call.dtype)

    first = max(filter(is_sibling, readers(skip_while(call.x, is_reshape))), default=None)
    group: Any = as_op(first, Gemm)
    if first is None or len(group.projections) == MAX_PROJECTIONS:
        return None
    late: Any = late_inputs(call.projections[0].operands, first)
    require(late is not None, "its operands are not ready when the first product of its input runs")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(first)
        edit.hoist(late)
        merged = dataclasses.replace(group, projections=group.projections + call.projections)
        old = [outputs_of(first)[index] for index in range(len(group.projections))]
        for old_output, new_output in zip([*old, outputs_of(node)[0]], edit.op(merged)):
            edit.replace(old_output, new_output)

    return Match(root=node, rewrite=rewrite)


RULES = [Rule("linear_group", Stage.FUSION, (Gemm.overload,), match)]
