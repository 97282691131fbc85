"""Read a functional graph's nodes as one buffer at different times.

A write to a view is traced as an update of a copy of the view, which is then scattered back.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Graph, Node, map_arg

from ntcompile._compat.fx import auto_functionalized_v2, faking
from ntcompile.fx.geometry import Geometry, inputs_by_storage
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_tensor, item_of, shape, value
from ntcompile.fx.our_ops import our_op
from ntcompile.fx.search import BUDGET, first_input
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.fx.views import is_identity, is_view
from ntcompile.ops import CachedAttention

_SCATTERS = {aten.slice_scatter: aten.slice.Tensor, aten.select_scatter: aten.select.int}


class Version(NamedTuple):
    """The part `region` of `base`, after `updates`. A region is a view of the base's fake."""

    base: Node
    region: Any
    updates: tuple[Node, ...] = ()
    # How many of the last updates it holds in full. A narrower view may cut a part off.
    complete: int = 0

    @property
    def geometry(self) -> Geometry:
        return Geometry.within(self.base, self.region)

    @property
    def is_whole(self) -> bool:
        if isinstance(self.region, (list, tuple)):
            return False
        return self.geometry.matches(Geometry.within(self.base, value(self.base)))


def updated_tensor(node: Node) -> Node | None:
    """What `node` is a changed copy of, if it may be a write to a cache or a shift of one."""
    if calls(node, aten.index_put, aten.scatter.src, aten.index):
        return first_input(node)
    parts = first_input(node) if calls(node, aten.cat) else []
    return first_input(parts[0]) if len(parts) == 2 and calls(parts[0], aten.slice) else None


def input_of(base: Node) -> Node:
    """The graph's input, of which `base` is the state after some fused writes."""
    while base.op != "placeholder":
        base = first_input(base).kwargs["_all_bases"][argument(base, 1) - 1]
    return base


@per_graph
def own_inputs(graph: Graph) -> set[Node]:
    """Inductor would clone any other for our write, and it clones one with an offset wrongly."""
    alone = (nodes[0] for nodes in inputs_by_storage(graph).values() if len(nodes) == 1)
    return {node for node in alone if known(value(node).storage_offset() == 0)}


def _is_base(node: Node) -> bool:
    if write := item_of(node, None, auto_functionalized_v2):
        return our_op(write) is CachedAttention and argument(node, 1) > 0
    return node.op == "placeholder" and is_tensor(node)


def _viewed(target: Any, region: Any, arguments: Any, base: Node) -> Any:
    """The view of a region, or None if its strides allow none."""
    target = (
        aten.view.default if target in (aten.reshape.default, aten._unsafe_view.default) else target
    )
    try:
        with faking(value(base)):
            return target(region, *map_arg(arguments, value))
    except (RuntimeError, ValueError):
        return None


class Versions:
    def __init__(self) -> None:
        self._found: dict[Node, Version | None] = {}

    def of(self, node: Any, depth: int = BUDGET // 4) -> Version | None:
        if not isinstance(node, Node) or depth == 0:
            return None
        if node not in self._found:
            self._found[node] = (
                Version(node, value(node)) if _is_base(node) else self._read(node, depth - 1)
            )
        return self._found[node]

    def _read(self, node: Node, depth: int) -> Version | None:
        if (before := updated_tensor(node)) is not None:
            if (version := self.of(before, depth)) is None or not _same_sizes(node, before):
                return None
            return version._replace(updates=(*version.updates, node), complete=version.complete + 1)
        if calls(node, aten.copy, *_SCATTERS):
            return self._scattered(node, depth)
        if not (is_view(node) or is_identity(node)) or node.kwargs.keys() - {"memory_format"}:
            return None
        if (version := self.of(first_input(node), depth)) is None or is_identity(node):
            return version
        if (region := _viewed(node.target, version.region, node.args[1:], version.base)) is None:
            return None
        are_tensors = is_tensor(node) and is_tensor(first_input(node))
        keeps_all = are_tensors and known(region.numel() == version.region.numel())
        return version._replace(region=region, complete=version.complete * keeps_all)

    def _scattered(self, node: Node, depth: int) -> Version | None:
        outer, inner = (self.of(operand, depth) for operand in node.args[:2])
        if outer is None or inner is None or node.kwargs:
            return None
        part = outer.region
        if view := _SCATTERS.get(node.target.overloadpacket):  # type: ignore[union-attr]
            part = _viewed(view, outer.region, node.args[2:], outer.base)
        lies_there = part is not None and inner.geometry.matches(Geometry.within(outer.base, part))
        added = len(inner.updates) - len(outer.updates)
        follows = inner.updates[: len(outer.updates)] == outer.updates and added <= inner.complete
        if not (lies_there and follows):
            return None
        return outer._replace(updates=inner.updates, complete=outer.complete + added)


def _same_sizes(node: Node, other: Node) -> bool:
    return dtype(node) == dtype(other) and equal(shape(node), shape(other))


def are_disjoint(first: Geometry, second: Geometry) -> bool:
    """Whether two views with the same layout can be stacked without any element twice."""
    if not first._replace(offset=0).matches(second._replace(offset=0)):
        extents = [
            g.offset + sum((size - 1) * stride for size, stride in zip(g.shape, g.strides))
            for g in (first, second)
        ]
        return known(extents[0] < second.offset) or known(extents[1] < first.offset)
    distance = second.offset - first.offset
    dims = [(first.shape[dim], first.strides[dim]) for dim in spanning_dims(first.shape)]
    dims.append((2, distance if known(distance > 0) else -distance))
    extent: Any = 1
    while dims:  # From the innermost dimension out, each must step over all those inside it.
        inner = next((d for d in dims if all(known(d[1] <= other[1]) for other in dims)), None)
        if inner is None or not known(inner[1] >= extent):
            return False
        extent = inner[0] * inner[1]
        dims = [dim for dim in dims if dim is not inner]
    return True
