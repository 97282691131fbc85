"""Drop the layers of Dynamo's graph that can be copied from others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ntcompile._compat.dynamo import copy_input, graph_modules, with_graph
from ntcompile.fx.nodes import ORIGIN, is_tensor, value
from ntcompile.layers.expansion import Expansion, Shape
from ntcompile.layers.repeats import Layer, choose_models, find_layers, is_mutated, layout_of

# With fewer layers dropped, the time that is saved is less than a failed expansion would waste.
_LEAST_DROPPED = 2


class Shortened(NamedTuple):
    module: GraphModule
    expansion: Expansion

    def checked(self, inner_compile: Callable[..., Any]) -> Callable[..., Any]:
        """No code is generated for the short graph itself, whatever kept our passes from it."""

        def compile_expanded(*args: Any, **kwargs: Any) -> Any:
            self.expansion.require_done()
            return inner_compile(*args, **kwargs)

        return compile_expanded


def _results(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def _feeds(node: Node, layer: Layer) -> bool:
    return any(is_tensor(user) and user in layer.nodes for user in node.users)


def _short_graph(graph: Graph, layers: list[Layer], models: list[int]) -> Graph:
    """It has every input, result and mutation, so AOTAutograd wraps it as it would the whole."""
    short, copies = Graph(), {}
    sizes: dict[Any, Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        copies[node] = copy_input(node, short)

    def copy_of(node: Node) -> Node:
        return copies[node] if node in copies else sizes[layout_of(value(node))]

    last_kept, results = layers[0], set(_results(graph))
    for index, (layer, model) in enumerate(zip(layers, models)):
        if model != index:
            copies |= {n: copies[kept] for n, kept in zip(layer.carried, last_kept.carried)}
            continue
        last_kept = layer
        for offset, node in enumerate(layer.nodes):
            copies[node] = short.node_copy(node, copy_of)
            # Counted with the first layer, so that no later one takes it for a shared value.
            is_first_input = not index and node in layer.carried and not _feeds(node, layer)
            origin = (1, -2 - offset) if is_first_input else (index, offset)
            copies[node].meta["custom"] = {**node.meta.get("custom", {}), ORIGIN: origin}
            if isinstance(value(node), torch.SymInt):
                sizes.setdefault(layout_of(value(node)), copies[node])

    for index, (layer, model) in enumerate(zip(layers, models)):
        for node, like in zip(layer.nodes, layers[model].nodes) if model != index else ():
            if node in results:
                copies[node] = short.call_function(torch.clone, (copies[like],))
        for weight in filter(is_mutated, layer.weights) if model != index else ():
            short.call_method("zero_", (copies[weight],))
    short.output(map_arg(graph.output_node().args[0], copy_of))
    return short


def shorten(module: GraphModule) -> Shortened | None:
    """None for a graph that has a backward or subgraphs, or too few layers that are alike."""
    graph, results = module.graph, _results(module.graph)
    tensors = [value(node) for node in results if isinstance(node, Node)]
    if len(graph_modules(module)) > 1 or any(getattr(t, "requires_grad", 0) for t in tensors):
        return None
    layers = find_layers(graph)
    models = choose_models([layer.kind for layer in layers])
    if len(models) - len(set(models)) < _LEAST_DROPPED:
        return None
    inputs = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    places: dict[Any, list[int]] = {}
    for place, node in enumerate(results):
        places.setdefault(node, []).append(place)
    shapes = tuple(
        Shape(
            model,
            weights=tuple(inputs[node] for node in layer.weights),
            results=tuple(place for node in layer.nodes for place in places.get(node, ())),
            is_shared=layer.is_shared or layer is layers[0],
        )
        for layer, model in zip(layers, models)
    )
    try:
        return Shortened(with_graph(module, _short_graph(graph, layers, models)), Expansion(shapes))
    except KeyError:  # A kept layer needs a size that only a dropped one computes.
        return None
