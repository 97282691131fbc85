"""Make constants of the floats that a match depends on.

Under `dynamic=True`, Dynamo turns a module's `eps` or `scale` into a graph input. It also lets a
backend name the floats that must be constants, and then traces the frame again with guards on them.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import CompileContext
from torch.fx import Graph, GraphModule, Node

from ntcompile.fx.rule import require
from ntcompile.fx.scalars import FLOAT_INPUT, FloatInput, float_input

# For each of Dynamo's frames and each graph that it gave, the floats' first values.
_HISTORY: dict[int | None, dict[str, dict[str, float]]] = {}


def _first_values(module: GraphModule, floats: Iterable[FloatInput]) -> dict[str, float] | None:
    """None outside Dynamo, which alone can trace a frame again."""
    if (compile_id := CompileContext.current_compile_id()) is None:
        return None
    if not compile_id.frame_compile_id:  # After a reset, the frame numbers are used again.
        _HISTORY.pop(compile_id.frame_id, None)
    values = _HISTORY.setdefault(compile_id.frame_id, {}).setdefault(module.code, {})
    for number in floats:
        values.setdefault(number.source, number.value)
    return values


class DynamicFloats:
    """The floats among the inputs of one of Dynamo's graphs."""

    def __init__(self, module: GraphModule) -> None:
        self.needed: set[str] = set()
        self.inputs: dict[int, FloatInput] = {}
        for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
            number = getattr(node.meta.get("example_value"), "item_memo", None)
            if isinstance(number, torch.SymFloat) and number.node.hint is not None:
                source = repr(node.meta["grapharg"].source)
                self.inputs[index] = FloatInput(str(number.node._expr), source, number.node.hint)
        self.first_values = _first_values(module, self.inputs.values())

    def mark(self, graph: Graph) -> None:
        """AOTAutograd's graph has only a tensor for each, so tell the rules what it holds."""
        for node in graph.find_nodes(op="placeholder"):
            origin = node.meta.get("desc")
            if isinstance(origin, PlainAOTInput) and origin.idx in self.inputs:
                node.meta[FLOAT_INPUT] = self.inputs[origin.idx]

    def rely_on(self, nodes: Iterable[Node]) -> None:
        """Declines if a float has changed before: every new value would compile the frame again."""
        numbers = [number for number in map(float_input, nodes) if number is not None]
        for number in numbers:
            require(self.first_values is not None, "one of its constants is an input of the graph")
            first = (self.first_values or {})[number.source]
            require(first == number.value, "one of its constants changes from call to call")
        self.needed.update(number.symbol for number in numbers)

    def restart_if_needed(self) -> None:
        for symbol in self.needed:
            TensorifyState.specialize(symbol)
        if self.needed:
            raise TensorifyScalarRestartAnalysis
