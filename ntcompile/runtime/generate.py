"""Drive NineToothed's code generator, with or without a GPU."""

from __future__ import annotations

import ast
import contextlib
import threading
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ninetoothed
import ninetoothed.generation
import ninetoothed.utils
import triton

from ntcompile.runtime.cache import cache_path, write_atomically

_LOCK = threading.RLock()
_PLAIN_LOAD = ninetoothed.generation.CodeGenerator._generate_load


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


def _load(generator: Any, tensor: Any, indices: Sequence[Any] = ()) -> Any:
    load = _PLAIN_LOAD(generator, tensor, indices)
    if tensor.source.read_once:
        load.keywords.append(ast.keyword("eviction_policy", ast.Constant("evict_first")))
    return load


def _cache_source(source: str) -> Path:
    path = cache_path("kernels", source, ".py")
    if not path.is_file() or path.read_bytes() != source.encode():
        write_atomically(path, source)
    return path


def _triton_without_driver() -> types.SimpleNamespace:
    """What NineToothed asks of Triton. The limits bound its autotuner, which we never start."""
    space = types.SimpleNamespace
    limits = {"max_shared_mem": 1 << 18, "max_num_regs": 1 << 16}
    driver = space(
        get_current_device=lambda: 0, utils=space(get_device_properties=lambda _: limits)
    )
    return space(runtime=space(driver=space(active=driver), JITFunction=triton.runtime.JITFunction))


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Let `ninetoothed.make` run with no device, and beside other threads and processes."""
    stand_in = _triton_without_driver()
    with (
        _LOCK,
        mock.patch.multiple(ninetoothed.generation, triton=stand_in, cache_source=_cache_source),
        mock.patch.object(ninetoothed.generation.CodeGenerator, "_generate_load", _load),
        mock.patch.object(ninetoothed.utils, "triton", stand_in),
    ):
        yield
