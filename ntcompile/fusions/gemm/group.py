"""x @ wq.T, x @ wk.T, x @ wv.T  ->  one launch"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from ntcompile._compat.fx import is_erased
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_rows
from ntcompile.fx.memo import per_graph
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import calls_of, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Decline, Match, Stage, rule
from ntcompile.fx.search import BUDGET, first_input, skip_while
from ntcompile.fx.views import is_reshape
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.gemm import MAX_PROJECTIONS


def _types(call: Gemm[Node]) -> tuple[Any, ...]:
    return call.prologue, call.dtype, call.dot_dtype


@per_graph
def _launches(graph: Graph) -> dict[Node, list[Node]]:
    """For each matmul, the launches so far of its input. The matmuls of one share the list."""
    by_input: dict[Node, list[Node]] = collections.defaultdict(list)
    gemms = calls_of(graph, Gemm.overload)
    return {node: by_input[skip_while(call_at(node).x, is_reshape)] for node in gemms}


def join(edit: Editor, first: Node, second: Node, late: list[Node]) -> Node:
    """One launch, in the place of `first`, for two that have the same x and no prologue."""
    edit, group, call = edit.at(first, late=late), call_at(first), call_at(second)
    dtypes = group.output_dtypes + call.output_dtypes
    joined = dataclasses.replace(
        group,
        projections=group.projections + call.projections,
        dtypes=dtypes if len(set(dtypes)) > 1 else (),
        dot_dtype=torch.promote_types(group.compute_dtype, call.compute_dtype),
    )
    outputs = edit.replace_call(first, joined)
    for index, output in outputs_of(second).items():
        edit.replace(output, outputs[len(group.projections) + index])
    return first_input(outputs[0])


@rule("linear_group", Stage.FUSION, Gemm)
def match(node: Node) -> Match | None:
    call = call_at(node)
    launches = _launches(node.graph)[node]
    if node not in launches[-1:]:  # It may be asked twice.
        launches.append(node)

    def is_open_sibling(other: Node) -> bool:
        if is_erased(other) or other is node or len(value(other)) >= MAX_PROJECTIONS:
            return False
        group = call_at(other)
        # A gated projection streams two weights, and so wants other tiles.
        is_gated = any(p.inner for p in (*group.projections, *call.projections))
        return same_rows(group.x, call.x) and not is_gated and _types(group) == _types(call)

    # An input may have thousands of matmuls, so each looks only at the latest launches.
    if not (open_ones := list(filter(is_open_sibling, launches[-BUDGET:]))):
        return None
    # An adapter's first matmul must stay ahead of the matmuls that it feeds.
    open_ones.sort(key=lambda other: (call_at(other).has_adapter == call.has_adapter, other))
    for first in reversed(open_ones):
        if (late := late_inputs(call.projections[0].operands, first)) is not None:
            break
    else:
        if call.has_adapter:
            return None
        raise Decline("its operands are not ready when the first matmul of its input runs")
    return Match(root=node, rewrite=lambda edit: launches.append(join(edit, first, node, late)))
