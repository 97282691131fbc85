"""How a kernel cuts a weight's operands into tiles, whatever their format."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile
from ntcompile.lowerings.arranging import Arranged, evict_first
from ntcompile.lowerings.gemm.binding import Binding
from ntcompile.ops.gemm import Weight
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
    has_fp8: bool = False

    @property
    def steps(self) -> int:
        return triton.cdiv(self.width, self.chunks * self.block_k)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.block_n, self.block_k

    @property
    def tile_rows(self) -> int:
        return self.chunks * self.block_n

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

    def arranged(self, tensors: Operands) -> Arranged:
        matrix = tensors[self.name]
        matrix.other = self.padding
        if self.is_streamed:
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
