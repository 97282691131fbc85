"""rope(q), rope(k)  ->  rope([q, k]), in one launch"""

from __future__ import annotations

import dataclasses

from torch.fx import Graph, Node

from ntcompile._compat.fx import is_erased
from ntcompile.fx.checks import require_ready
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, same_values
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import aten, calls, calls_of, shape, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal
from ntcompile.ops import Rope


def _same_table(left: Node, right: Node) -> bool:
    first, second = Geometry.of(left), Geometry.of(right)
    if calls(first.base, aten.view_as_real) and calls(second.base, aten.view_as_real):
        same_numbers = same_values(first_input(first.base), first_input(second.base))
        return same_numbers and first.matches(second._replace(base=first.base))
    return same_values(left, right)


@per_graph
def _previous(graph: Graph) -> dict[Node, Node]:
    """The rotation before each one."""
    rotations = list(calls_of(graph, Rope.overload))
    return dict(zip(rotations[1:], rotations))


@rule("rope_qk", Stage.FUSION, Rope)
def match(node: Node) -> Match | None:
    earlier = _previous(node.graph).get(node)
    if earlier is None or is_erased(earlier):
        return None
    first = call_at(earlier)
    second = call_at(node)
    if not (_same_table(first.cos, second.cos) and _same_table(first.sin, second.sin)):
        return None
    settings = ("interleaved_in", "interleaved_out", "dtype")
    alike = all(getattr(first, name) == getattr(second, name) for name in settings)
    require(alike, "the two rotations differ in their pairs or their dtype")
    (q,), (k,) = first.inputs, second.inputs
    same_heads = value(q).ndim == value(k).ndim and equal(shape(q)[-1:], shape(k)[-1:])
    require(same_heads, "the two rotated tensors differ in rank or in head size")
    late = require_ready([k], earlier, "the second tensor is not ready when the first is rotated")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(earlier, late=late)
        both = dataclasses.replace(first, inputs=[q, k], orders=[*first.orders, *second.orders])
        for old, new in zip((earlier, node), edit.op(both)):
            edit.replace(outputs_of(old)[0], new)

    return Match(root=node, rewrite=rewrite)
