"""Make constants of the settings that a match depends on.

Under `dynamic=True`, Dynamo turns every Python float into a graph input, even a module's `eps`. A
backend can name the floats that must be constants, and Dynamo then traces the frame again with
guards on them. Each new value would cost a graph, so a float is a setting only if it is no
argument of the frame and has never been seen to change.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ntcompile._compat import dynamo
from ntcompile._compat.fx import PlainAOTInput
from ntcompile.fx.nodes import value
from ntcompile.fx.scalars import SETTING, as_sympy
from ntcompile.fx.sizes import hint

# For each of Dynamo's frames, the first value of each float.
_FIRST_VALUES: dict[int | None, dict[str, float]] = {}


def find_floats(module: GraphModule) -> dict[int, dynamo.FloatInput]:
    """The floats among the inputs of one of Dynamo's graphs, by their place."""
    inputs = map(dynamo.float_input, module.graph.find_nodes(op="placeholder"))
    return {index: found for index, found in enumerate(inputs) if found}


def find_settings(floats: dict[int, dynamo.FloatInput]) -> dict[int, dynamo.FloatInput]:
    if (frame := dynamo.current_frame()) is None or not dynamo.is_dynamic_by_default():
        return {}
    number, is_first_compile = frame
    if is_first_compile:  # After a reset, the numbers are used again.
        _FIRST_VALUES[number] = {}
    first_values = _FIRST_VALUES.setdefault(number, {})
    return {
        index: found
        for index, found in floats.items()
        if not found.is_argument
        if first_values.setdefault(found.source, found.value) == found.value
    }


def _by_node(graph: Graph, by_place: dict[int, dynamo.FloatInput]) -> dict[Node, dynamo.FloatInput]:
    """A functional graph has only a tensor for each float."""
    origins = ((node, node.meta.get("desc")) for node in graph.find_nodes(op="placeholder"))
    return {
        node: by_place[origin.idx]
        for node, origin in origins
        if isinstance(origin, PlainAOTInput) and origin.idx in by_place
    }


def example_numbers(graph: Graph, floats: dict[int, dynamo.FloatInput]) -> dict[Any, float]:
    """The present value of each number that may change, as `assuming` takes them."""
    numbers: dict[Any, Any] = {node: found.value for node, found in _by_node(graph, floats).items()}
    for number in map(value, graph.find_nodes(op="placeholder")):
        if isinstance(number, torch.SymInt) and hint(number) is not None:
            numbers[as_sympy(number)] = hint(number)
    return numbers


class Settings:
    """The settings of a functional graph."""

    def __init__(self, graph: Graph, by_place: dict[int, dynamo.FloatInput]) -> None:
        self.inputs = _by_node(graph, by_place)
        self.values = {node: setting.value for node, setting in self.inputs.items()}
        self.needed: set[str] = set()
        for node in self.inputs:
            node.meta[SETTING] = True

    def need(self, nodes: Iterable[Node]) -> None:
        self.needed.update(self.inputs[node].symbol for node in nodes if node in self.inputs)

    def retrace_if_needed(self) -> None:
        if self.needed:
            dynamo.retrace_with_constants(self.needed)
