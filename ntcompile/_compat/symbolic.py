"""Integers that remember how they were computed, and what was decided by them."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

# It sees the ATen operators that a function calls.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


class Symbols:
    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False)

    def integer(self, hint: int, is_size: bool = False) -> Any:
        """A size is at least two."""
        create = self._env.create_symbol if is_size else self._env.create_unspecified_symbol
        symbol = create(hint, ConstantSource(f"n{len(self._env.var_to_range)}"), DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=hint)

    @property
    def decisions(self) -> list[Any]:
        """The conditions that were relied on, in sympy."""
        return [guard.expr for guard in self._env.guards]


def written_by(operator: Any, args: Any) -> torch.Tensor | None:
    return args[0] if operator._schema.is_mutable else None
