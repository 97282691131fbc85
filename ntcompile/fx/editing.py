"""Rewrite a graph in one step that either happens whole or leaves the graph as it was."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ntcompile._compat.fx import faking, is_erased
from ntcompile.fx.geometry import memory_order, same_strides, simplest
from ntcompile.fx.memo import per_graph
from ntcompile.fx.motion import erase
from ntcompile.fx.nodes import ORIGIN, aten, calls, calls_of, dtype, is_tensor, prims, shape, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.search import BUDGET, first_input, skip_while, upstream, walk_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_reshape
from ntcompile.ops import Op

# What a new node inherits: its source line, and its place in checkpointing and in the backward.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "seq_nr",
    "custom",
    "partitioner_tag",
    "recompute",
    "ac_graph_id",
)
_SIZE_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


@dataclasses.dataclass
class _Pending:
    added: list[Node] = dataclasses.field(default_factory=list)
    arguments: dict[Node, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    substitutions: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)
    removals: list[Node] = dataclasses.field(default_factory=list)


class Editor:
    """Adds nodes just before `place`. Their users change only at `commit`."""

    def __init__(self, place: Node, like: Node | None = None, shared: bool = False) -> None:
        self.place = place
        self.inherited = {k: v for k, v in (like or place).meta.items() if k in _INHERITED}
        if shared:  # What several layers use belongs to none, nor to a checkpointed block.
            self.inherited.pop("recompute", None)
            self.inherited.pop("ac_graph_id", None)
            self.inherited["custom"] = {**self.inherited.get("custom", {}), ORIGIN: None}
        self._pending = _Pending()

    def at(
        self, place: Node, like: Node | None = None, shared: bool = False, late: Sequence[Node] = ()
    ) -> Editor:
        """An editor for another place, as part of the same rewrite.

        What `late_inputs` found moves to before that place, which changes no value.
        """
        for node in late:
            place.prepend(node)
        other = Editor(place, like, shared)
        other._pending = self._pending
        return other

    @property
    def added(self) -> list[Node]:
        return self._pending.added

    def commit(self) -> None:
        pending, stale = self._pending, []
        for node, arguments in pending.arguments.items():
            stale += node.all_input_nodes
            node.args = arguments
        for old, new in pending.substitutions:
            old.replace_all_uses_with(new)
            stale.append(old)
        for node in (*stale, *pending.added):
            erase(node)
        for node in itertools.filterfalse(is_erased, pending.removals):
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            for unused in inputs:
                erase(unused)

    def discard(self) -> None:
        for node in reversed(self.added):
            node.graph.erase_node(node)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        with faking(value(self.place)):
            result = target(*fake_args, **fake_kwargs)
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        node.meta.update(self.inherited)
        node.meta["val" if "val" in self.place.meta else "example_value"] = result
        self._pending.added.append(node)
        return node

    def items(self, node: Node) -> list[Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def op(self, call: Op[Any]) -> list[Node]:
        return self.items(self.call(call.overload, *call.arguments().values()))

    def inline(self, graph: Graph, inputs: Sequence[Any]) -> Node:
        """Add the nodes of a graph that has one result."""
        copies = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.call(node.target, *args, **kwargs)
        return copies[graph.output_node().args[0]]

    def size(self, node: Node, dim: int) -> Any:
        """A size of `node`, as an argument for other nodes."""
        wanted = as_sympy(shape(node)[dim])
        if _is_made_of_inputs(self.place.graph, wanted):
            return self._number(wanted)
        return self.call(aten.sym_size.int, node, dim % value(node).ndim)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        """`node` in another shape, without the copies that were made on the way to it."""
        sizes = self.find_sizes(sizes)
        wanted: Any = map_arg(sizes, value)
        for earlier in reversed(list(walk_while(node, is_reshape))):
            if equal(shape(earlier), wanted):
                return earlier
        return self.call(aten.reshape.default, skip_while(node, is_reshape), sizes)

    def expand(self, node: Node, sizes: Sequence[Any]) -> Node:
        return self.call(aten.expand.default, node, self.find_sizes(sizes))

    def full(self, sizes: Sequence[Any], filling: Any, kind: torch.dtype, beside: Node) -> Node:
        device = value(beside).device
        return self.call(aten.full.default, list(sizes), filling, dtype=kind, device=device)

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        return simplest(self.call(aten.permute.default, node, list(dims)))

    def cast(self, node: Node, target: torch.dtype) -> Node:
        if dtype(node) == target:
            return node
        return self.call(prims.convert_element_type.default, node, target)

    def copy(self, node: Node) -> Node:
        """A copy that lasts. Inductor would drop a clone."""
        return self.call(aten.maximum.default, node, node)

    def replace(self, old: Node, new: Node) -> None:
        """Give `old`'s users `new`, in the shape and with the strides that they rely on."""
        if not equal(shape(old), shape(new)):
            new = self.call(aten.reshape.default, new, self.find_sizes(shape(old)))
        if not same_strides(shape(old), value(old).stride(), value(new).stride()):
            order = memory_order(value(old))
            in_order = self.call(aten.permute.default, new, order)
            copy = self.call(aten.clone.default, in_order, memory_format=torch.contiguous_format)
            new = self.call(aten.permute.default, copy, [order.index(d) for d in range(len(order))])
        self.substitute(old, new)

    def replace_call(self, old: Node, call: Op[Any]) -> list[Node]:
        """Put `call` in the place of a call that has its first outputs. Returns all of them."""
        results = self.op(call)
        for index, output in outputs_of(old).items():
            self.replace(output, results[index])
        return results

    def substitute(self, old: Node, new: Node) -> None:
        """Give `old`'s users `new` as it is."""
        self._pending.substitutions.append((old, new))

    def update(self, node: Node, **changes: Any) -> None:
        """Change some arguments of one of our ops. Its outputs keep their layout."""
        call = dataclasses.replace(call_at(node), **changes)
        self._pending.arguments[node] = tuple(call.arguments().values())

    def redirect(self, node: Node, operands: Mapping[Node, Node]) -> None:
        """Give `node` other operands, wherever they are among its arguments."""
        self._pending.arguments[node] = map_arg(node.args, lambda old: operands.get(old, old))

    def remove(self, node: Node) -> None:
        """Remove a node that this rewrite leaves unused, though it counts as having an effect."""
        self._pending.removals.append(node)

    def find_sizes(self, sizes: Sequence[Any]) -> list[Any]:
        """Arguments that have the values of `sizes`."""
        return [size if isinstance(size, Node) else self._number(as_sympy(size)) for size in sizes]

    def _number(self, wanted: Any) -> Any:
        if wanted.is_number:
            return int(wanted)
        if wanted in (inputs := _size_inputs(self.place.graph)):
            return inputs[wanted]
        if not _is_made_of_inputs(self.place.graph, wanted) and (found := self._nearby(wanted)):
            return found
        combine = functools.partial(self.call, _SIZE_OPERATORS[type(wanted).__name__])
        return functools.reduce(combine, map(self._number, wanted.args))

    def _nearby(self, wanted: Any) -> Node | None:
        """Breadth first from the place: a size is nearly always one of a close operand's."""
        budget = math.inf if wanted.is_symbol else BUDGET
        for node in upstream(self.place.all_input_nodes, lambda _: True, budget):
            if isinstance(value(node), torch.SymInt) and as_sympy(value(node)) == wanted:
                return node
            for dim, size in enumerate(shape(node) if is_tensor(node) else []):
                if as_sympy(size) == wanted:
                    return self.size(node, dim)
        return None


@per_graph
def _size_inputs(graph: Graph) -> dict[Any, Node]:
    inputs = graph.find_nodes(op="placeholder")
    return {as_sympy(value(node)): node for node in inputs if isinstance(value(node), torch.SymInt)}


def _is_made_of_inputs(graph: Graph, size: Any) -> bool:
    if size.is_number or size in _size_inputs(graph):
        return True
    combines = type(size).__name__ in _SIZE_OPERATORS
    return combines and all(_is_made_of_inputs(graph, part) for part in size.args)


def _may_alias(node: Node) -> bool:
    if calls(node, operator.getitem):
        return _may_alias(first_input(node))
    return getattr(node.target, "is_view", False) or calls(node, aten._unsafe_view)


def _storage(node: Node) -> Any:
    return (value(node) if is_tensor(node) else value(node)[0]).untyped_storage()


def refresh_views(graph: Graph) -> None:
    """Make each view's value alias what it views now. Inductor drops clones by these storages."""
    for node in filter(_may_alias, graph.nodes):
        is_stale = _storage(node) is not _storage(first_input(node))
        if is_stale and "unbacked_bindings" not in node.meta:
            args, kwargs = map_arg((node.args, node.kwargs), value)
            with faking(value(node)):
                node.meta["val"] = node.target(*args, **kwargs)


def detach_sizes(graph: Graph) -> None:
    """Compute sizes from the graph's inputs, so that no tensor is kept alive for its shape."""
    for node in calls_of(graph, aten.sym_size.int):
        wanted = as_sympy(value(node))
        if not wanted.is_number and _is_made_of_inputs(graph, wanted):
            node.replace_all_uses_with(*Editor(node).find_sizes([value(node)]))
