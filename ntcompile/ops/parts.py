"""Ops whose arguments are trees of parts, and how such a tree passes through a flat schema."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, ClassVar, Generic

import torch

from ntcompile.ops.base import Op, T

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
# What the `repr` of a call may name.
_NAMESPACE: dict[str, Any] = {"__builtins__": {}, "torch": torch, "inf": math.inf, "nan": math.nan}


class Part(Generic[T]):
    """A frozen dataclass of operands, constants, other parts, and tuples of these."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _NAMESPACE[cls.__name__] = cls

    def map(self, function: Callable[[Any], Any]) -> Any:
        """This part with `function` applied to each operand."""
        return map_operands(self, function)

    @property
    def operands(self) -> list[T]:
        found: list[T] = []
        map_operands(self, found.append)
        return found


def map_operands(tree: Any, function: Callable[[Any], Any], leaf: Any = ()) -> Any:
    """Apply `function` to each operand, and to each part of the type `leaf` as a whole."""
    if isinstance(tree, _CONSTANTS):
        return tree
    if isinstance(tree, tuple):
        return tuple(map_operands(item, function, leaf) for item in tree)
    if isinstance(tree, leaf) or not isinstance(tree, Part):
        return function(tree)
    return type(tree)(**{name: map_operands(v, function, leaf) for name, v in vars(tree).items()})


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int

    def __repr__(self) -> str:
        return f"operands[{self.index}]"


class CompositeOp(Part[T], Op[T]):
    """Its arguments are its tensors and its `repr`, so a new kind of part changes no schema."""

    parameters: ClassVar[str | None] = "Tensor[] operands, str call"

    def arguments(self) -> dict[str, Any]:
        operands: list[T] = []

        def slot(operand: T) -> _Slot:
            operands.append(operand)
            return _Slot(len(operands) - 1)

        return {"operands": operands, "call": repr(self.map(slot))}

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> Any:
        operands, call = arguments
        return eval(_compiled(call), _NAMESPACE, {"operands": operands})


@functools.cache
def _compiled(call: str) -> CodeType:
    return compile(call, "<call>", "eval")
