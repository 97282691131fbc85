"""rope(q), rope(k)  ->  rope([q, k]), in one launch"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Graph, Node

from ntcompile.fx.editing import Editor, hoist
from ntcompile.fx.nodes import as_op, aten, calls, calls_of, outputs_of, shape, value
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import Geometry, first_input, same_values
from ntcompile.ops import Rope


def _same_table(left: Node, right: Node) -> bool:
    first, second = Geometry.of(left), Geometry.of(right)
    if calls(first.base, aten.view_as_real) and calls(second.base, aten.view_as_real):
        same_numbers = same_values(first_input(first.base), first_input(second.base))
        return same_numbers and first.matches(second._replace(base=first.base))
    return same_values(left, right)


def _alike(first: Rope[Any], second: Rope[Any]) -> bool:
    settings = ("interleaved_in", "interleaved_out", "dtype")
    q, k = first.inputs[0], second.inputs[0]
    return (
        all(getattr(first, name) == getattr(second, name) for name in settings)
        and _same_table(first.cos, second.cos)
        and _same_table(first.sin, second.sin)
        and value(q).ndim == value(k).ndim
        and equal(shape(q)[-1:], shape(k)[-1:])
    )


def fuse(graph: Graph) -> None:
    waiting: Any = None
    for node in calls_of(graph, Rope.overload):
        first, second = as_op(waiting, Rope), as_op(node, Rope)
        if not (first and second and _alike(first, second) and hoist(second.inputs, waiting)):
            waiting = node
            continue
        edit = Editor(waiting)
        both = dataclasses.replace(
            first, inputs=[*first.inputs, *second.inputs], orders=[*first.orders, *second.orders]
        )
        for old, new in zip((waiting, node), edit.op(both)):
            edit.replace(outputs_of(old)[0], new)
        waiting = None
