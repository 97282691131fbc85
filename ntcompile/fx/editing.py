"""Add nodes with their fake values, and take old ones out."""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg

from ntcompile.fx.nodes import aten, calls_of, dtype, is_pure, is_tensor, prims, shape, value
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import (
    is_reshape,
    memory_order,
    same_strides,
    simplest,
    skip_while,
    walk_while,
)
from ntcompile.ops import OPS, Op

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
_MAX_HOISTED = 32
_SIZE_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}
_SIZE_INPUTS: weakref.WeakKeyDictionary[Graph, Any] = weakref.WeakKeyDictionary()


class Editor:
    """Adds nodes just before `place`."""

    def __init__(self, place: Node, like: Node | None = None, shared: bool = False) -> None:
        self.place = place
        self.inherited = {k: v for k, v in (like or place).meta.items() if k in _INHERITED}
        if shared:  # What several layers use belongs to no one checkpointed block.
            self.inherited.pop("recompute", None)
            self.inherited.pop("ac_graph_id", None)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.place.graph.inserting_before(self.place):
            node = self.place.graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        mode: Any = detect_fake_mode(value(self.place))
        with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            node.meta.update(self.inherited, val=target(*fake_args, **fake_kwargs))
        return node

    def items(self, node: Node) -> list[Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def op(self, call: Op[Any]) -> list[Node]:
        return self.items(self.call(call.overload, *call.arguments().values()))

    def size(self, node: Node, dim: int) -> Any:
        """A size of `node`, as an argument for other nodes."""
        wanted = as_sympy(shape(node)[dim])
        if _is_made_of_inputs(self.place.graph, wanted):
            return self._number(wanted)
        return self.call(aten.sym_size.int, node, dim % value(node).ndim)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        """`node` in another shape, without the copies that were made on the way to it."""
        wanted: Any = map_arg(list(sizes), value)
        for earlier in reversed(list(walk_while(node, is_reshape))):
            if equal(shape(earlier), wanted):
                return earlier
        return self.call(aten.reshape.default, skip_while(node, is_reshape), list(sizes))

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        return simplest(self.call(aten.permute.default, node, list(dims)))

    def cast(self, node: Node, target: torch.dtype) -> Node:
        if dtype(node) == target:
            return node
        return self.call(prims.convert_element_type.default, node, target)

    def replace(self, old: Node, new: Node) -> None:
        """Give `old`'s users `new`, in the shape and with the strides that they rely on."""
        if not equal(shape(old), shape(new)):
            new = self.call(aten.reshape.default, new, self.find_sizes(shape(old)))
        if not same_strides(shape(old), value(old).stride(), value(new).stride()):
            order = memory_order(value(old))
            in_order = self.call(aten.permute.default, new, order)
            copy = self.call(aten.clone.default, in_order, memory_format=torch.contiguous_format)
            new = self.call(aten.permute.default, copy, [order.index(d) for d in range(len(order))])
        old.replace_all_uses_with(new)
        erase(old)

    def find_sizes(self, sizes: Sequence[Any]) -> list[Any]:
        """Arguments that have the values of `sizes`."""
        return [self._number(as_sympy(size)) for size in sizes]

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
        pending = self.place.all_input_nodes
        seen: set[Node] = set()
        for node in pending:
            if isinstance(value(node), torch.SymInt) and as_sympy(value(node)) == wanted:
                return node
            for dim, size in enumerate(shape(node) if is_tensor(node) else []):
                if as_sympy(size) == wanted:
                    return self.size(node, dim)
            if node not in seen and (wanted.is_symbol or len(seen) < _MAX_HOISTED):
                seen.add(node)
                pending += node.all_input_nodes
        return None


def _size_inputs(graph: Graph) -> dict[Any, Node]:
    if graph not in _SIZE_INPUTS:
        sizes = (
            n for n in graph.find_nodes(op="placeholder") if isinstance(value(n), torch.SymInt)
        )
        _SIZE_INPUTS[graph] = weakref.WeakValueDictionary({as_sympy(value(n)): n for n in sizes})
    return _SIZE_INPUTS[graph]


def _is_made_of_inputs(graph: Graph, size: Any) -> bool:
    if size.is_number or size in _size_inputs(graph):
        return True
    combines = type(size).__name__ in _SIZE_OPERATORS
    return combines and all(_is_made_of_inputs(graph, part) for part in size.args)


def detach_sizes(graph: Graph) -> None:
    """Compute sizes from the graph's inputs, so that no tensor is kept alive for its shape."""
    for node in calls_of(graph, aten.sym_size.int):
        wanted = as_sympy(value(node))
        if not wanted.is_number and _is_made_of_inputs(graph, wanted):
            node.replace_all_uses_with(*Editor(node).find_sizes([value(node)]))


def update(node: Node, **changes: Any) -> None:
    """Change some arguments of one of our ops. Its outputs keep their layout."""
    before = node.all_input_nodes
    call = dataclasses.replace(OPS[node.target].from_arguments(node.args), **changes)
    node.args = tuple(call.arguments().values())
    for old in before:
        erase(old)


def erase(node: Node) -> None:
    """Remove `node` if it is unused, and then whatever only it used."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not node._erased and not node.users and is_pure(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def erase_with_inputs(node: Node) -> None:
    """Remove an unused node that the caller knows to have no effect."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for unused in inputs:
        erase(unused)


def erase_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        erase(node)


def hoist(needed: Iterable[Node | None], place: Node) -> bool:
    """Move what `needed` depends on to before `place`. False, with no change, if it cannot go."""
    late: set[Node] = set()
    pending = [node for node in needed if node is not None]
    while pending:
        node = pending.pop()
        if node in late or node < place:
            continue
        if node is place or len(late) == _MAX_HOISTED or not is_pure(node):
            return False
        late.add(node)
        pending += node.all_input_nodes
    for node in sorted(late):
        place.prepend(node)
    return True
