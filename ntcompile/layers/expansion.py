"""Put the dropped layers back into the fused graph.

A node belongs to the last layer that it, or anything that it reads, came from. So a fusion across
two layers is part of the later one. A layer's nodes may read its own weights and those of the layer
before, that layer's values, and values that all layers share. A graph that is wired in any other
way is compiled whole.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from ntcompile._compat.fx import input_place, returns_only_new_tensors
from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import erase
from ntcompile.fx.nodes import ORIGIN, aten, calls, value
from ntcompile.layers.repeats import layout_of

_LOG = logging.getLogger("ntcompile")


class NotExpandable(Exception):
    """The whole graph must be compiled after all."""


def _require(condition: Any, reason: str) -> None:
    if not condition:
        _LOG.info("ntcompile traces every layer of a graph, because %s.", reason)
        raise NotExpandable(reason)


class Shape(NamedTuple):
    """A layer. Its `weights` and `results` are places among the graph's inputs and outputs."""

    model: int
    weights: tuple[int, ...]
    results: tuple[int, ...]
    is_shared: bool


@dataclasses.dataclass
class Expansion:
    layers: tuple[Shape, ...]
    is_done: bool = dataclasses.field(default=False, repr=False)

    def __call__(self, graph: Graph) -> None:
        _require(returns_only_new_tensors(graph), "a result is a view of another tensor")
        _Expander(graph, self.layers).expand()
        self.is_done = True

    def require_done(self) -> None:
        if not self.is_done:
            raise NotExpandable


def _origin(node: Node) -> tuple[int, int]:
    """Its layer, and its place there. Tracing computes a size once, for all layers."""
    is_size = isinstance(value(node), (torch.SymInt, torch.SymBool))
    return (None if is_size else node.meta.get("custom", {}).get(ORIGIN)) or (0, -1)


def _is_store(node: Node) -> bool:
    return calls(node, aten.copy_)


def _identity(node: Node) -> Hashable:
    """What tells a value from the others that a layer of its kind hands on."""
    constants = repr(map_arg((node.args, node.kwargs), lambda _: "operand"))
    return node.target, constants, _origin(node)[1], layout_of(value(node))


class _Expander:
    def __init__(self, graph: Graph, layers: tuple[Shape, ...]) -> None:
        self.graph, self.layers = graph, layers
        self.kept = [index for index, layer in enumerate(layers) if layer.model == index]
        self.before = dict(zip(self.kept[1:], self.kept))
        self.results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        self.promised = [layout_of(value(r) if isinstance(r, Node) else r) for r in self.results]

        # A tensor subclass is several inputs here.
        by_place: dict[int | None, list[Node]] = {}
        for node in graph.find_nodes(op="placeholder"):
            by_place.setdefault(input_place(node), []).append(node)
        _require(all(p in by_place for layer in layers for p in layer.weights), "inputs overlap")
        self.weights = [[n for place in layer.weights for n in by_place[place]] for layer in layers]
        self.layer_of = {n: index for index, nodes in enumerate(self.weights) for n in nodes}
        self.mutated = self._mutated()

    def _mutated(self) -> set[Node]:
        return {node.args[0] for node in self.graph.nodes if _is_store(node)}  # type: ignore[misc]

    def _remove_stand_ins(self) -> None:
        dropped = [index for index, layer in enumerate(self.layers) if layer.model != index]
        stand_ins = [self.results[place] for i in dropped for place in self.layers[i].results]
        for index in dropped:
            for place in self.layers[index].results:
                self.results[place] = None
            for store in [
                u for weight in self.weights[index] for u in weight.users if _is_store(u)
            ]:
                stand_ins.append(store.args[1])
                self.graph.erase_node(store)
        self.graph.output_node().args = (tuple(self.results),)
        for node in stand_ins:
            erase(node)

    def _sort_into_layers(self) -> dict[int, list[Node]]:
        """The stores to the inputs stay at the end of the graph."""
        nodes: dict[int, list[Node]] = {index: [] for index in self.kept}
        for node in self.graph.nodes:
            if node.op in ("placeholder", "output"):
                self.layer_of.setdefault(node, 0)
                continue
            _require(not _is_random(node), "it draws random numbers")
            layer = max([_origin(node)[0], *(self.layer_of[n] for n in node.all_input_nodes)])
            _require(layer in nodes, "it reads a weight of a dropped layer")
            self.layer_of[node] = layer
            nodes[layer].append(node)
        in_order = [node for layer in nodes.values() for node in layer]
        for node in sorted(in_order, key=_is_store):
            self.graph.output_node().prepend(node)
        return nodes

    def _taken(self, index: int, nodes: dict[int, list[Node]]) -> list[Node]:
        """The values that the kept layer `index` reads of the kept layer before it."""
        operands = {operand for node in nodes[index] for operand in node.all_input_nodes}
        for operand in operands:
            source = self.layer_of[operand]
            is_near = source in (index, self.before[index])
            _require(is_near or self.layers[source].is_shared, "a value skips a layer")
        return [node for node in nodes[self.before[index]] if node in operands]

    def expand(self) -> None:
        self._remove_stand_ins()
        nodes = self._sort_into_layers()
        taken = {index: self._taken(index, nodes) for index in self.kept[1:]}
        given = {self.before[index]: values for index, values in taken.items()}
        identities = {index: list(map(_identity, values)) for index, values in given.items()}

        handed_on, rewired = given[0], {}
        for index, layer in enumerate(self.layers[1:], 1):
            model, earlier = layer.model, self.before[layer.model]
            is_alike = identities[self.layers[index - 1].model] == identities[earlier]
            _require(is_alike, "layers of one kind were fused in different ways")
            operands = dict(zip(taken[model], handed_on, strict=True))
            operands |= zip(self.weights[earlier], self.weights[index - 1], strict=True)
            if model == index:
                rewired[index], handed_on = operands, given.get(index, [])
            else:
                later = (node for kept in self.kept if kept > index for node in nodes[kept])
                self._copy(index, nodes[model], operands, next(later, self.graph.output_node()))
                handed_on = [operands[node] for node in given[model]]
        # Not sooner, since a kept layer may be the model of a later one.
        for index, operands in rewired.items():
            for node in nodes[index]:
                node.args, node.kwargs = _renamed(node, operands)
        self.graph.output_node().args = (tuple(self.results),)
        _require(self._mutated() == self.mutated, "its layers write to other inputs")

    def _copy(self, index: int, nodes: list[Node], copies: dict[Node, Node], place: Node) -> None:
        """Add the layer `index` before `place`, and note its nodes in `copies`."""
        layer = self.layers[index]
        _require(not _is_store(place), "the next layer does nothing but store")
        written = {node.args[0] for node in nodes if _is_store(node)}
        _require(written <= {*self.weights[layer.model]}, "layers write to one input")
        copies |= zip(self.weights[layer.model], self.weights[index], strict=True)
        for node in (node for node in nodes if node.op != "get_attr"):
            args, kwargs = _renamed(node, copies)
            copies[node] = copy = Editor(node).call(node.target, *args, **kwargs)
            copy.meta = node.meta | {"val": value(copy)}
            (self.graph.output_node() if _is_store(node) else place).prepend(copy)
        for result, like in zip(layer.results, self.layers[layer.model].results, strict=True):
            _require(self.results[like] in nodes, "a layer's result is made by another")
            self.results[result] = copies[self.results[like]]
            is_alike = layout_of(value(self.results[result])) == self.promised[result]
            _require(is_alike, "a result has gaps between its elements")


def _renamed(node: Node, operands: dict[Node, Node]) -> Any:
    return map_arg((node.args, node.kwargs), lambda operand: operands.get(operand, operand))


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
