"""Values that are trees of operands and constants, and how they pass through a flat schema."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

# An operand: a tensor when the op runs, an FX node while a graph is rewritten.
T = TypeVar("T")

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_KINDS: dict[str, type[Any]] = {}
# Inductor's C++ wrapper puts a string between double quotes as it is.
_OTHER_QUOTES = str.maketrans("'\"", "\"'")


class Part(Generic[T]):
    """A dataclass of operands, constants, other parts, and tuples of these."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if (known := _KINDS.get(cls.__name__, cls)).__module__ != cls.__module__:
            raise TypeError(f"{known.__module__} has a part called {cls.__name__} already")
        _KINDS[cls.__name__] = cls

    def map(self, function: Callable[[Any], Any]) -> Any:
        """This part with `function` applied to each operand."""
        return map_operands(self, function)

    @property
    def operands(self) -> list[T]:
        return leaves_of(self)


def map_operands(tree: Any, function: Callable[[Any], Any], leaf: Any = ()) -> Any:
    """Apply `function` to each operand, and to each part of the type `leaf` as a whole."""
    if isinstance(tree, _CONSTANTS):
        return tree
    if isinstance(tree, (tuple, list)):
        items = [map_operands(item, function, leaf) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, leaf) or not isinstance(tree, Part):
        return function(tree)
    return type(tree)(**{name: map_operands(v, function, leaf) for name, v in vars(tree).items()})


def leaves_of(tree: Any, leaf: Any = ()) -> list[Any]:
    """The operands in order, or with a type of `leaf`, the outermost parts of that type."""
    found: list[Any] = []
    map_operands(tree, found.append, leaf)
    return [item for item in found if isinstance(item, leaf or object)]


def flatten(tree: Any) -> tuple[list[Any], str]:
    """The operands, and the rest as JSON that is the same in every process."""
    operands: list[Any] = []

    def encode(value: Any) -> dict[str, Any]:
        if isinstance(value, Part):
            return {type(value).__name__: list(vars(value).items())}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        operands.append(value)
        return {"operand": len(operands) - 1}

    text = json.dumps(tree, default=encode, separators=(",", ":"))
    return operands, text.translate(_OTHER_QUOTES)


def unflatten(operands: Sequence[Any], text: str) -> Any:
    return _decode(_parsed(text), operands)


@functools.cache
def _parsed(text: str) -> Any:
    return json.loads(text.translate(_OTHER_QUOTES))


def _decode(value: Any, operands: Sequence[Any]) -> Any:
    if type(value) is list:
        return tuple(_decode(item, operands) for item in value)
    if type(value) is not dict:
        return value
    ((kind, content),) = value.items()
    if kind == "operand":
        return operands[content]
    if kind == "dtype":
        return getattr(torch, content)
    return _KINDS[kind](**{name: _decode(item, operands) for name, item in content})
