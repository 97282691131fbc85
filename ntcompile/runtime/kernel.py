"""A kernel's definition, and the Triton function that NineToothed makes of each variant."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import ninetoothed
from torch import Tensor

from ntcompile._compat.ninetoothed import SymbolicTensor, size_parameter
from ntcompile.runtime import cache
from ntcompile.runtime.codegen import generate, load_function
from ntcompile.runtime.config import Config
from ntcompile.runtime.specialise import Symbol, specialise

Operands = dict[str, Any]
# For each operand that is present, its dimensions: a literal size or the name of a run-time size.
Shapes = tuple[tuple[str, tuple[int | str, ...]], ...]


@dataclasses.dataclass(frozen=True)
class Variant:
    """A kernel generated for one config and one set of operands."""

    name: str
    source: str
    parameters: tuple[str, ...]
    # The number of programs, as an expression of the parameters.
    grid: str

    @functools.cached_property
    def function(self) -> Any:
        return load_function(self.name, self.source)


class Kernel:
    """A NineToothed arrangement and application, with the shapes of their tensors.

    `arrangement(config, tensors)` tiles the tensors that are present, and returns them by name.
    `application(config, ...)` takes every operand; the first sets the grid. A shape names its
    dimensions, as in `"*rows WIDTH"`. Equal names are equal sizes. A name in capitals, or `_`, is
    compiled in, the others are read at run time, and a starred one stands for any number.
    """

    def __init__(
        self,
        name: str,
        arrangement: Callable[[Any, Operands], Operands],
        application: Callable[..., None],
        **shapes: str,
    ) -> None:
        self.name = f"ntops_{name}"
        self.arrangement = arrangement
        self.application = application
        self.shapes = shapes
        self.operands = list(inspect.signature(application).parameters)[1:]
        self.variant = functools.cache(self._variant)

    def __call__(
        self, config: Config, parts: Mapping[Symbol, Tensor] | None = None, /, **operands: Any
    ) -> Launch:
        """`parts` are further operands, which the application reaches through the config."""
        if unknown := operands.keys() - self.operands:
            raise TypeError(f"{self.name} has no operand {', '.join(sorted(unknown))}")
        present = {name: operands[name] for name in self.operands if operands.get(name) is not None}
        present |= {symbol.name: tensor for symbol, tensor in (parts or {}).items()}
        declared = self.shapes | {symbol.name: symbol.shape for symbol in parts or {}}
        return Launch(self, config, present, self._shapes_of(present, declared))

    def _shapes_of(self, operands: Operands, declared: Mapping[str, str]) -> Shapes:
        sizes: dict[str, int] = {}
        shapes = []
        for operand, value in operands.items():
            shape: list[int | str] = []
            if isinstance(value, Tensor):
                names = self._names(operand, declared[operand], value.ndim)
                for name, size in zip(names, value.shape):
                    if name != "_" and sizes.setdefault(name, size) != size:
                        raise ValueError(
                            f"{self.name}: {operand} has {size} for {name}, not {sizes[name]}"
                        )
                    shape.append(name if name.islower() else size)
            shapes.append((operand, tuple(shape)))
        return tuple(shapes)

    def _names(self, operand: str, shape: str, ndim: int) -> list[str]:
        first, *rest = names = shape.split()
        if first.startswith("*"):
            names = [f"{first[1:]}{index}" for index in range(ndim - len(rest))] + rest
        if len(names) != ndim:
            raise ValueError(f"{self.name}: {operand} has {ndim} dimensions, not {len(names)}")
        return names

    def arranged(
        self, config: Config, shapes: Shapes, dtypes: Mapping[str, str]
    ) -> tuple[Callable[..., None], list[Any]]:
        """A plain NineToothed application for one variant, and its arranged tensors."""
        symbols: dict[str, Any] = {}
        operands = {}
        for name, shape in shapes:
            sizes = [
                symbols.setdefault(size, ninetoothed.Symbol(size_parameter(name, dim)))
                if isinstance(size, str)
                else size
                for dim, size in enumerate(shape)
            ]
            operands[name] = SymbolicTensor(shape=sizes, dtype=dtypes.get(name), other=0, name=name)
        operands |= self.arrangement(config, {n: t for n, t in operands.items() if t.ndim})
        application = specialise(self.application, "specialised_application", config, operands)
        return application, list(operands.values())

    def _variant(self, config: Config, shapes: Shapes) -> Variant:
        if not self.application.__module__.startswith("ntcompile."):  # No fingerprint covers it.
            return self._generate(config, shapes)
        path = cache.cache_path("variants", (self.name, config, shapes))
        if (variant := cache.load(path)) is None:
            cache.store(path, variant := self._generate(config, shapes))
        return variant

    def _generate(self, config: Config, shapes: Shapes) -> Variant:
        application, tensors = self.arranged(config, shapes, {})
        source = generate(self.name, application, tensors)
        parameters = tuple(inspect.signature(load_function(self.name, source)).parameters)
        return Variant(self.name, source, parameters, str(math.prod(tensors[0].shape)))


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel with its config and operands. The tensors are meta views of a call's buffers."""

    kernel: Kernel
    config: Config
    operands: Operands
    shapes: Shapes

    def variant(self) -> Variant:
        return self.kernel.variant(self.config, self.shapes)


@dataclasses.dataclass(frozen=True)
class TorchCall:
    """A step in PyTorch, which writes to the first of its tensors.

    With a `reason`, it does the call's main work, and the candidate counts as a library's.
    """

    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]
    reason: str | None = None


Steps = list[Launch | TorchCall]
