"""NineToothed's code generator, without a GPU. Subclasses and copies leave the stock one alone."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

import ninetoothed
import triton
from ninetoothed.generation import CodeGenerator

from ntcompile._compat.overrides import rebound


class SymbolicTensor(ninetoothed.Tensor):
    """A NineToothed tensor that checks bounds only where a tile can overhang.

    NineToothed checks both ends of every index at every level of an arrangement. That slows the
    compiler and the interpreter, and only a tile that does not divide its dimension needs it. In
    return, an application indexes its tiles within their range.
    """

    overhanging: Sequence[int] = ()
    # Whether L2 may drop each element as soon as it has been loaded.
    read_once = False

    def tile(self, tile_shape: Sequence[int]) -> SymbolicTensor:
        holds_elements = not isinstance(self.dtype, ninetoothed.Tensor)

        def overhangs(size: Any, tile: int) -> bool:
            if tile == -1:  # A tile of elements is rounded up to a power of two.
                return holds_elements and size != triton.next_power_of_2(size)
            return tile != 1 and not (isinstance(size, int) and size % tile == 0)

        pairs = list(zip(self.shape, tile_shape, strict=True))
        self.overhanging = [dim for dim, pair in enumerate(pairs) if overhangs(*pair)]
        tiled = super().tile(tile_shape)
        tiled.shape = [1 if tile == -1 else (size + (tile - 1)) // tile for size, tile in pairs]
        return tiled

    def offsets(self) -> None:
        mask = self.source._mask
        indices = [sum(parts) for parts in zip(*self._inputs)]
        super().offsets()
        for dim in self.overhanging:
            inside = ninetoothed.Symbol(indices[dim]) < self.shape[dim]
            mask = inside if mask == True else mask & inside  # noqa: E712
        self.source._mask = mask


class Generator(CodeGenerator):
    """Returns the source, which the stock one writes to the home folder and not atomically."""

    __call__ = rebound(CodeGenerator.__call__, cache_source=str)

    def __init__(self) -> None:
        """The stock one asks the driver for the limits of its autotuner."""

    def _generate_autotune(self, *_: Any) -> None:
        """A variant has one config."""

    def _generate_load(self, tensor: Any, indices: Sequence[Any] = ()) -> Any:
        """An arrangement has no way to ask for an eviction policy."""
        load = super()._generate_load(tensor, indices)
        if tensor.source.read_once:
            load.keywords.append(ast.keyword("eviction_policy", ast.Constant("evict_first")))
        return load


def _source_of(application: Callable[..., None], **options: Any) -> str:
    return Generator()(application, **options, prettify=False)


# `ninetoothed.make`, up to the source. Its `jit` goes on to ask the driver for default options.
make_source = rebound(ninetoothed.make, jit=_source_of)


def pointer_parameter(operand: str) -> str:
    """The name that the generated function gives to a tensor's address."""
    return f"ninetoothed_{operand}_pointer"


def size_parameter(operand: str, dim: int) -> str:
    return f"ninetoothed_{operand}_size_{dim}"


def stride_parameter(operand: str, dim: int) -> str:
    return f"ninetoothed_{operand}_stride_{dim}"
