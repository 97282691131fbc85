"""Cut Dynamo's graph into layers, and tell which of them are alike."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ntcompile._compat.fx import expression_of
from ntcompile._compat.modules import version_of
from ntcompile.fx.nodes import argument, calls, is_tensor, value

# The path of a module that is one of a numbered list, as in "model.layers.3".
_NUMBERED = re.compile(r"(.*?)(?:\.|\['?)(\d+)(?:'?\])?$")


@dataclasses.dataclass
class Layer:
    """What comes before the first layer, and after the last, counts as one too."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    # The graph's inputs that no other layer reads, in the order of their first use.
    weights: list[Node] = dataclasses.field(default_factory=list)
    # The values that only the next layer reads.
    carried: list[Node] = dataclasses.field(default_factory=list)
    # Whether a later layer than the next reads any value.
    is_shared: bool = False
    kind: int = -1


def layout_of(item: Any) -> Hashable:
    """All that tracing knows of a value."""
    if isinstance(item, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return expression_of(item)
    if isinstance(item, (list, tuple)):
        return tuple(map(layout_of, item))
    if not isinstance(item, Tensor):
        return repr(item)
    if hasattr(item, "__tensor_flatten__"):
        names, context = item.__tensor_flatten__()
        return (
            type(item),
            repr(context),
            layout_of([item.shape, *(getattr(item, n) for n in names)]),
        )
    places = (item.stride(), item.storage_offset()) if item.layout == torch.strided else object()
    return item.dtype, item.device, item.requires_grad, layout_of((item.shape, places))


def is_mutated(node: Node) -> bool:
    """Whether the graph writes to its memory, at any point."""
    return isinstance(value(node), Tensor) and version_of(value(node)) > 0


def _numbered_modules(node: Node) -> dict[str, str]:
    """For each list of modules that `node` is traced in, the call of the one that it is in."""
    stack = node.meta.get("nn_module_stack") or {}
    found = ((_NUMBERED.match(path), call) for call, (path, _) in stack.items())
    return {match[1]: call for match, call in found if match}


def _cut(body: list[Node]) -> list[Layer]:
    """By the list of modules that holds the most nodes. Those between two go with the later."""
    modules = [_numbered_modules(node) for node in body]
    sizes = Counter(name for found in modules for name in found)
    if not sizes:
        return []
    ((name, _),) = sizes.most_common(1)
    layers, between, current = [Layer()], [], None
    for node, found in zip(body, modules):
        between.append(node)
        if (call := found.get(name)) is not None:
            if current is None:
                layers[0].nodes, between = between[:-1], between[-1:]
            if call != current:
                layers.append(Layer())
            layers[-1].nodes += between
            between, current = [], call
    return [*layers, Layer(between)]


def _adopt_states(layers: list[Layer], graph: Graph) -> None:
    """A state that is made or gathered before all layers joins the only one that uses it.

    So does the `pool[rows] = state` after all layers.
    """
    place = {node: index for index, layer in enumerate(layers) for node in layer.nodes}
    users: dict[Any, set[Node]] = defaultdict(set)
    strided = [
        node for node in graph.nodes if is_tensor(node) and value(node).layout == torch.strided
    ]
    for node in strided:
        users[value(node).untyped_storage()].update(node.users)

    def is_by_rows(node: Node, access: Any) -> bool:
        rows: Any = argument(node, 1) if calls(node, access) else None
        return is_tensor(rows) and place.get(rows, 0) == 0 and not is_mutated(rows)

    def stores_of(state: Node) -> set[Node] | None:
        """None if it may have another value in another place."""
        if calls(state, torch.tensor, torch.zeros):
            return None if state.all_input_nodes else set()
        pool = argument(state, 0)
        if not (
            is_by_rows(state, operator.getitem) and is_tensor(pool) and pool.op == "placeholder"
        ):
            return None
        stores = users[value(pool).untyped_storage()] - {state}
        is_last = all(
            is_by_rows(n, operator.setitem) and place[n] == len(layers) - 1 for n in stores
        )
        return stores if is_last and all(n.args[::2] == (pool, state) for n in stores) else None

    for state in (node for node in strided if place.get(node) == 0 and is_mutated(node)):
        if (stores := stores_of(state)) is None:
            continue
        owners = {place.get(user) for user in users[value(state).untyped_storage()] - stores}
        if len(owners) == 1 and (owner := owners.pop()):
            layers[0].nodes.remove(state)
            layers[-1].nodes = [node for node in layers[-1].nodes if node not in stores]
            layers[owner].nodes = [state, *layers[owner].nodes, *sorted(stores)]


def _connect(layers: list[Layer], inputs: list[Node]) -> None:
    place = {node: index for index, layer in enumerate(layers) for node in layer.nodes}

    def readers(node: Node) -> set[int]:
        return {place[user] for user in node.users if user in place}

    own = {node for node in inputs if isinstance(value(node), Tensor) and len(readers(node)) == 1}
    for index, layer in enumerate(layers):
        used = (operand for node in layer.nodes for operand in node.all_input_nodes)
        layer.weights = [node for node in dict.fromkeys(used) if node in own]
        for node in layer.nodes:
            later = readers(node) - {index} if not isinstance(value(node), torch.SymInt) else set()
            if later == {index + 1}:
                layer.carried.append(node)
            elif later:
                layer.is_shared = True


def _signature(layer: Layer, before: Layer) -> Hashable:
    """Equal for two layers that compute the same function of what they take and their weights."""
    names: dict[Node, str] = {}
    for role, nodes in (
        ("carried", before.carried),
        ("weight", layer.weights),
        ("own", layer.nodes),
    ):
        names |= {node: f"{role} {index}" for index, node in enumerate(nodes)}

    operands = (operand for node in layer.nodes for operand in node.all_input_nodes)
    if any(is_mutated(operand) for operand in operands if operand not in names):
        return object()  # What it finds in a shared tensor may depend on its place.

    def name(node: Node) -> Any:
        is_size = isinstance(value(node), torch.SymInt)
        return layout_of(value(node)) if is_size else names.get(node, node)

    def describe(node: Node) -> Hashable:
        is_result = any(user.op == "output" for user in node.users)
        arguments = repr(map_arg((node.args, node.kwargs), name))
        return node.op, node.target, arguments, layout_of(value(node)), is_result

    taken = [(layout_of(value(n)), is_mutated(n)) for n in (*before.carried, *layer.weights)]
    return (*taken, *map(describe, layer.nodes), *map(name, layer.carried))


def find_layers(graph: Graph) -> list[Layer]:
    layers = _cut([node for node in graph.nodes if node.op not in ("placeholder", "output")])
    if layers:
        _adopt_states(layers, graph)
    _connect(layers, graph.find_nodes(op="placeholder"))
    kinds: dict[Hashable, int] = {}
    for index, layer in enumerate(layers):
        is_unique = layer.is_shared or index in (0, len(layers) - 1)
        signature = index if is_unique else _signature(layer, layers[index - 1])
        layer.kind = kinds.setdefault(signature, len(kinds))
    return layers


def choose_models(kinds: list[int]) -> list[int]:
    """For each layer, the layer that it can be copied from. One that must be kept is its own.

    Fusions cross a layer's ends, and those at its start can change what it hands on. So a layer's
    model has its context: the same kind, after the same two kinds, and before the same one. The
    kept layers on both sides of a gap keep their contexts too.
    """
    contexts = [tuple(kinds[max(index - 2, 0) : index + 2]) for index in range(len(kinds))]
    models: list[int] = []
    first: dict[Hashable, int] = {}
    while (start := len(models)) < len(kinds):
        end = stop = start
        while stop + 1 < len(kinds) and contexts[stop] in first:
            stop += 1
            if contexts[stop][:3] == contexts[start][:3]:
                end = stop
        models += [first[context] for context in contexts[start:end]]
        first.setdefault(contexts[end], end)
        models.append(end)
    return models
