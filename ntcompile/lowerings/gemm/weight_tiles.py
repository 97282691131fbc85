"""How a kernel cuts a weight into tiles and multiplies by them, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, evict_first, power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.ops.arithmetic import Tile, dot, f32
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import Config, DeviceInfo, Operands, Symbol

ConfigType = TypeVar("ConfigType", bound="WeightConfig")
_COARSE_ELEMENTS = 1 << 17


@dataclass(frozen=True, kw_only=True)
class WeightConfig(Config):
    """A program takes `block_n` rows of a weight, and goes along them in steps.

    |<---------------- one step --------------->|
    |<----- block_k ----->|<----- block_k ----->|    `chunks` of these
    |<-->|                                           `thread_columns`, which one thread sums
    """

    block_n: int
    block_k: int
    chunks: int = 1
    width: int
    # The dtype in which the graph multiplies.
    dot_dtype: str
    tf32: bool = False
    has_fp8: bool = False
    has_ptx: bool = False
    # For one row of x, the neighbouring columns that are summed at each step. One sums the chunks.
    thread_columns: int = 1
    # Scales and offsets go on the sums of neighbouring codes, and not on each code.
    scales_sums: bool = False
    # For rows of x that are taken one by one, what is done to each step's columns first.
    rounding: Rounding[Any] | None = None

    @property
    def num_sums(self) -> int:
        return (
            self.block_k
            if self.thread_columns == 1
            else self.chunks * self.block_k // self.thread_columns
        )

    @property
    def steps(self) -> int:
        return triton.cdiv(self.width, self.chunks * self.block_k)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.block_n, self.block_k

    @property
    def has_chunks(self) -> bool:
        """Whether a tile has a dimension for them."""
        return len(self.tile_shape) == 3

    @property
    def tile_rows(self) -> int:
        return self.chunks * self.block_n

    @property
    def tile_size(self) -> int:
        return self.tile_rows * self.block_k

    def columns(self, step: Tile) -> Tile:
        """Kernel: the place along K of each element of a tile, as it broadcasts."""
        return step * self.block_k + ntl.arange(0, self.block_k)[None, :]

    def rounded(self, x: Tile) -> Tile:
        """Kernel: one step of a row of x, as the weights multiply it."""
        if self.rounding is None:
            return x
        groups = ntl.reshape(x, (x.numel // self.rounding.group, self.rounding.group))
        codes, scale = self.rounding.quantise(groups, None, None, False)
        return ntl.reshape(codes * scale, x.shape)


@dataclass(frozen=True)
class Matrix(Symbol):
    """A view whose last dimensions run along K, and the ones before them along N."""

    row_dims: int = 1
    column_dims: int = 1
    # The weight's columns that one element serves.
    columns: int = 1
    is_streamed: bool = True
    # What a load gives past the end.
    padding: int = 0
    # If given, the last dimensions are one line of elements, which is cut into rows as text is.
    wrapped: tuple[int, int] | None = None

    def arranged(self, tensors: Operands, is_read_once: bool = True) -> Arranged:
        matrix = tensors[self.name]
        matrix.other = self.padding
        if self.is_streamed and is_read_once:
            matrix = evict_first(matrix)
        if self.column_dims > 1:
            matrix = matrix.flatten(matrix.ndim - self.column_dims)
        if self.wrapped is not None:
            rows, length = self.wrapped
            return tiled(matrix, length).ravel()[..., :rows, :]
        if self.row_dims > 1:
            matrix = matrix.flatten(matrix.ndim - 1 - self.row_dims, matrix.ndim - 1)
        return matrix


def bind_weight(binding: Binding, config: WeightConfig, weight: Weight[Tensor]) -> Weight[Matrix]:
    def bind(view: Tensor, **layout: Any) -> Matrix:
        shape = " ".join("_" * view.ndim)
        matrix = Matrix(f"weight{len(binding.tensors)}", shape, **layout)
        binding.tensors[matrix] = view
        return matrix

    return weight.bound(bind, config)


def partial_sums(config: WeightConfig, weight: Any, tile: Tile, step: Tile, x: Tile) -> Tile:
    """A tile's weights times one row, summed as far as that needs no other thread."""
    if weight.always_scales_sums and not config.scales_sums:
        sums, _ = weight.row_sums(tile, config, x)
        return sums
    products = f32(weight.decode(tile, step, config)) * x
    if config.thread_columns == 1:
        return ntl.sum(products, 1) if config.has_chunks else products
    in_order = weight.in_stored_order(products, config)
    return ntl.sum(
        ntl.reshape(in_order, (config.block_n, config.num_sums, config.thread_columns)), 2
    )


def add_dot(
    config: WeightConfig, weight: Weight[Matrix], tile: Tile, step: Tile, x: Tile, acc: Tile
) -> Tile:
    weights = weight.for_dot(tile, step, config)
    # One long float32 chain has several times the error of cuBLAS, and Triton would fold a sum
    # back into the dot.
    if config.dot_dtype == "torch.float32" and not config.tf32:
        return acc - dot(-weights, x, None, False)
    return dot(weights, x, acc, config.tf32)


def bind_weights(
    binding: Binding, config: WeightConfig, projection: Projection[Tensor]
) -> tuple[Any, Any]:
    """Its weight, and that of any inner projection."""
    weight, inner = bind_weight(binding, config, projection.weight), projection.inner
    return weight, inner and inner.weight and bind_weight(binding, config, inner.weight)


def weight_fields(
    gpu: DeviceInfo, weight: Weight[Tensor], dot_dtype: torch.dtype
) -> dict[str, Any]:
    """The fields of a `WeightConfig` other than its tiles."""
    return {
        "width": weight.shape[-1],
        "dot_dtype": str(dot_dtype),
        "tf32": gpu.tf32 and dot_dtype == torch.float32,
        "has_fp8": gpu.has_fp8,
        "has_ptx": not gpu.interpreted,
    }


def coarsened(gpu: DeviceInfo, config: ConfigType, rows: int) -> ConfigType:
    """`config`, with as many of a weight's `rows` in a tile as suits the device."""
    most = _COARSE_ELEMENTS // (config.chunks * config.block_k)
    return replace(config, block_n=gpu.coarsened(config.block_n, power_of_two(rows, most=most)))
