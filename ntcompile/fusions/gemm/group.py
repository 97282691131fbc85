"""x @ wq.T, x @ wk.T, x @ wv.T  ->  one launch"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import as_op, outputs_of, value
from ntcompile.fx.rule import Decline, Match, Rule, Stage
from ntcompile.fx.views import is_reshape, readers, same_rows, skip_while
from ntcompile.ops import Gemm
from ntcompile.ops.gemm import MAX_PROJECTIONS


def _types(call: Gemm[Node]) -> tuple[Any, ...]:
    return call.prologue, call.dtype, call.dot_dtype


def _has_adapter(node: Node) -> bool:
    call: Any = as_op(node, Gemm)
    return call.has_adapter


def match(node: Node) -> Match | None:
    call: Any = as_op(node, Gemm)

    def is_sibling(other: Node) -> bool:
        group: Any = as_op(other, Gemm)
        if group is None or not other < node or not same_rows(group.x, call.x):
            return False
        # A gated projection streams two weights, and so wants other tiles.
        is_gated = any(p.inner for p in (*group.projections, *call.projections))
        return not is_gated and _types(group) == _types(call)

    siblings = filter(is_sibling, readers(skip_while(call.x, is_reshape)))
    open_ones = [other for other in siblings if len(value(other)) < MAX_PROJECTIONS]
    if not open_ones:
        return None
    # An adapter's first product must stay ahead of the products that it feeds.
    open_ones.sort(key=lambda other: (_has_adapter(other) == _has_adapter(node), other))
    for first in reversed(open_ones):
        if (late := late_inputs(call.projections[0].operands, first)) is not None:
            break
    else:
        if _has_adapter(node):
            return None
        raise Decline("its operands are not ready when the first product of its input runs")
    group: Any = as_op(first, Gemm)

    def rewrite(edit: Editor) -> None:
        edit = edit.at(first)
        edit.hoist(late)
        merged = dataclasses.replace(group, projections=group.projections + call.projections)
        old = [outputs_of(first)[index] for index in range(len(group.projections))]
        for old_output, new_output in zip([*old, outputs_of(node)[0]], edit.op(merged)):
            edit.replace(old_output, new_output)

    return Match(root=node, rewrite=rewrite)


RULES = [Rule("linear_group", Stage.FUSION, (Gemm.overload,), match)]
