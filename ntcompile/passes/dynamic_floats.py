"""Make constants of the settings that a match depends on.

Under `dynamic=True`, Dynamo turns every Python float into a graph input, even a module's `eps`. A
backend can name the floats that must be constants, and Dynamo then traces the frame again with
guards on them. Each new value would cost a graph, so a float is a setting only if it is no
argument of the frame and has never been seen to change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch.fx import Graph, GraphModule, Node

from ntcompile._compat import dynamo
from ntcompile._compat.fx import PlainAOTInput
from ntcompile.fx.scalars import ASSUMED_VALUE, SETTING

# For each of Dynamo's frames, the first value of each float.
_FIRST_VALUES: dict[int | None, dict[str, float]] = {}


def find_settings(module: GraphModule) -> dict[int, dynamo.FloatInput]:
    """The settings among the inputs of one of Dynamo's graphs, by their place."""
    if (frame := dynamo.current_frame()) is None or not dynamo.is_dynamic_by_default():
        return {}
    number, is_first_compile = frame
    if is_first_compile:  # After a reset, the numbers are used again.
        _FIRST_VALUES[number] = {}
    first_values = _FIRST_VALUES.setdefault(number, {})
    inputs = map(dynamo.float_input, module.graph.find_nodes(op="placeholder"))
    return {
        index: found
        for index, found in enumerate(inputs)
        if found and not found.is_argument
        if first_values.setdefault(found.source, found.value) == found.value
    }


def specialise_overlooked(
    module: GraphModule, settings: dict[int, dynamo.FloatInput]
) -> dict[int, dynamo.FloatInput]:
    """Dynamo keeps a float that we named if a subgraph reads it. Returns the other settings."""
    overlooked = dynamo.specialise(module, (found.symbol for found in settings.values()))
    return {index: found for index, found in settings.items() if found.symbol not in overlooked}


class Settings:
    """The settings of a functional graph, which has only a tensor for each."""

    def __init__(self, graph: Graph, by_place: dict[int, dynamo.FloatInput]) -> None:
        self.inputs: dict[Node, dynamo.FloatInput] = {}
        self.needed: set[str] = set()
        for node in graph.find_nodes(op="placeholder"):
            origin = node.meta.get("desc")
            if isinstance(origin, PlainAOTInput) and origin.idx in by_place:
                self.inputs[node] = by_place[origin.idx]
                node.meta[SETTING] = True

    @contextlib.contextmanager
    def assumed_constant(self) -> Iterator[None]:
        """Let the rules read each as a number, to learn what they could match."""
        for node, setting in self.inputs.items():
            node.meta[ASSUMED_VALUE] = setting.value
        try:
            yield
        finally:
            for node in self.inputs:
                del node.meta[ASSUMED_VALUE]

    def need(self, nodes: Iterable[Node]) -> None:
        self.needed.update(self.inputs[node].symbol for node in nodes if node in self.inputs)

    def retrace_if_needed(self) -> None:
        if self.needed:
            dynamo.retrace_with_constants(self.needed)
