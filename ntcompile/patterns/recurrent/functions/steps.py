"""A record of the PyTorch calls that one run of a function makes."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ntcompile.fx.sizes import hint

SYMBOLIC = (torch.SymInt, torch.SymFloat)
# A run in another type may skip these.
_CASTS = ("to", "float", "type_as", "contiguous")


def numbers_in(arguments: Any) -> Iterator[Any]:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, (slice, torch.Size)):
            yield from numbers_in(
                [leaf.start, leaf.stop, leaf.step] if type(leaf) is slice else [*leaf]
            )
        elif isinstance(leaf, (int, float, *SYMBOLIC)):
            yield leaf


def concrete(given: Any) -> Any:
    """With each symbolic number's present value in its place."""
    if type(given) is slice:
        return slice(*concrete((given.start, given.stop, given.step)))
    if type(given) in (tuple, list, torch.Size):
        return type(given)(list(map(concrete, given)))
    if type(given) is dict:
        return {name: concrete(item) for name, item in given.items()}
    return hint(given) if isinstance(given, SYMBOLIC) else given  # type: ignore[arg-type]


class Steps(TorchFunctionMode):
    """`path` has each call's name and numbers. `shapes` has its first operand's, by call site."""

    def __init__(self) -> None:
        self.path: list[Any] = []
        self.shapes: dict[Any, list[Any]] = collections.defaultdict(list)

    def scope(self, own: dict[str, Any]) -> dict[str, Any]:
        """The globals for a function that has these."""
        return own

    def run(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._base = inspect.currentframe()
        with self:
            return function(*args, **kwargs)

    def _place(self) -> tuple[Any, ...]:
        frame, lines = inspect.currentframe(), []
        while frame is not None and frame is not self._base:
            if not frame.f_globals.get("__name__", "").startswith(("torch", "ntcompile.")):
                lines.append((frame.f_code.co_name, frame.f_lasti))
            frame = frame.f_back
        return tuple(lines)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        self.shapes[place := (name, self._place())].append(
            getattr(next(iter(args), None), "shape", ())
        )
        result = self.call(name, place, func, args, kwargs or {})
        if isinstance(result, Tensor) and name not in _CASTS:
            self.path.append((name, *(f"{n:.12g}" for n in numbers_in(concrete((args, kwargs))))))
        return result

    def call(self, name: str, place: Any, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
