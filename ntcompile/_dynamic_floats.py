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

from ._graph.scalars import FLOAT_INPUT, FloatInput, float_input
from ._patterns.rule import require

# The value that each frame's floats were first seen with.
_FIRST_VALUES: dict[tuple[int | None, str], float] = {}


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

    def mark(self, graph: Graph) -> None:
        """AOTAutograd's graph has only a tensor for each, so tell the rules what it holds."""
        for node in graph.find_nodes(op="placeholder"):
            origin = node.meta.get("desc")
            if isinstance(origin, PlainAOTInput) and origin.idx in self.inputs:
                node.meta[FLOAT_INPUT] = self.inputs[origin.idx]

    def rely_on(self, nodes: Iterable[Node]) -> None:
        """Declines if a float has changed before: every new value would compile the frame again."""
        numbers = [number for number in map(float_input, nodes) if number is not None]
        compile_id = CompileContext.current_compile_id()
        for number in numbers:
            require(compile_id is not None, "one of its constants is an input of the graph")
            frame = compile_id.frame_id if compile_id else None
            first = _FIRST_VALUES.setdefault((frame, number.source), number.value)
            require(first == number.value, "one of its constants changes from call to call")
        self.needed.update(number.symbol for number in numbers)

    def restart_if_needed(self) -> None:
        for symbol in self.needed:
            TensorifyState.specialize(symbol)
        if self.needed:
            raise TensorifyScalarRestartAnalysis


def forget() -> None:
    _FIRST_VALUES.clear()
