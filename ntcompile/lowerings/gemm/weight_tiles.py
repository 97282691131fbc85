"""How a kernel cuts a weight into tiles and multiplies by them, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, evict_first
from ntcompile.lowerings.binding import Binding
from ntcompile.ops.arithmetic import Tile, dot, f32
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import Config, Operands, Symbol


@dataclass(frozen=True, kw_only=True)
class WeightConfig(Config):
    """A step's tile is `chunks` neighbouring runs of `block_k` columns, from `block_n` rows."""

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
    fold: int = 1
    # Scales and offsets go on the sums of runs of codes, and not on each code.
    scales_sums: bool = False

    @property
    def num_sums(self) -> int:
        return self.block_k if self.fold == 1 else self.chunks * self.block_k // self.fold

    @property
    def steps(self) -> int:
        return triton.cdiv(self.width, self.chunks * self.block_k)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.block_n, self.block_k

    @property
    def tile_rows(self) -> int:
        return self.chunks * self.block_n

    @property
    def tile_size(self) -> int:
        return self.tile_rows * self.block_k

    def columns(self, step: Tile) -> Tile:
        """Kernel: the place along K of each element of a tile, as it broadcasts."""
        return step * self.block_k + ntl.arange(0, self.block_k)[None, :]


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

    def arranged(self, tensors: Operands, is_read_once: bool = True) -> Arranged:
        matrix = tensors[self.name]
        matrix.other = self.padding
        if self.is_streamed and is_read_once:
            matrix = evict_first(matrix)
        if self.column_dims > 1:
            matrix = matrix.flatten(matrix.ndim - self.column_dims)
        if self.row_dims > 1:
            matrix = matrix.flatten(matrix.ndim - 1 - self.row_dims, matrix.ndim - 1)
        return matrix


def bind_weight(binding: Binding, config: WeightConfig, weight: Weight[Tensor]) -> Weight[Matrix]:
    def bind(view: Tensor, **layout: int) -> Matrix:
        shape = " ".join("_" * view.ndim)
        matrix = Matrix(f"weight{len(binding.tensors)}", shape, **layout)  # type: ignore[arg-type]
        binding.tensors[matrix] = view
        return matrix

    return weight.bound(bind, config)


def partial_sums(config: WeightConfig, weight: Weight[Matrix], products: Tile) -> Tile:
    """Sum what each thread holds of a row, which needs no other thread."""
    if config.fold == 1:
        return ntl.sum(products, 1)
    in_order = weight.in_stored_order(products, config)
    return ntl.sum(ntl.reshape(in_order, (config.block_n, config.num_sums, config.fold)), 2)


def for_dot(config: WeightConfig, tile: Tile) -> Tile:
    if config.dot_dtype == "torch.float32":
        return f32(tile)
    return ntl.cast(tile, ntl.bfloat16 if config.dot_dtype == "torch.bfloat16" else ntl.float16)


def add_dot(
    config: WeightConfig, weight: Weight[Matrix], tile: Tile, step: Tile, x: Tile, acc: Tile
) -> Tile:
    weights = for_dot(config, weight.decode(tile, step, config))
    # One long float32 chain has several times the error of cuBLAS, and Triton would fold a sum
    # back into the dot.
    if config.dot_dtype == "torch.float32" and not config.tf32:
        return acc - dot(-weights, x, None, False)
    return dot(weights, x, acc, config.tf32)
