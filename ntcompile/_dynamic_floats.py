"""Make constants of the floats that a match depends on.

Under `dynamic=True`, Dynamo turns a module's `eps` or `scale` into a graph input. It also lets a
backend name the floats that must be constants, and then traces the frame again with guards on them.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext

from ._patterns.rule import require

# The value that each frame's floats were first seen with.
_FIRST_VALUES: dict[tuple[int | None, str], float] = {}


class DynamicFloats:
    def __init__(self) -> None:
        self.names: set[str] = set()

    def rely_on(self, numbers: Iterable[torch.SymFloat]) -> None:
        """Declines if one has changed before: every new value would compile the frame again."""
        names = set()
        for number in numbers:
            symbol, compile_id = number.node._expr, CompileContext.current_compile_id()
            require(compile_id is not None, "one of its constants is an input of the graph")
            source = str(number.node.shape_env.var_to_sources[symbol][0].name)
            first = _FIRST_VALUES.setdefault((compile_id and compile_id.frame_id, source), number.node.hint)
            require(first == number.node.hint, "one of its constants changes from call to call")
            names.add(symbol.name)
        self.names |= names

    def restart_if_any(self) -> None:
        for name in self.names:
            TensorifyState.specialize(name)
        if self.names:
            raise TensorifyScalarRestartAnalysis


def forget() -> None:
    _FIRST_VALUES.clear()
