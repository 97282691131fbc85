"""A matmul with one program for each SM, which fetches its tiles by TMA."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer
from ntcompile.lowerings.binding import apply_epilogue
from ntcompile.lowerings.gemm.kernels.output import add_count, round_tile
from ntcompile.lowerings.gemm.kernels.tiled import SHAPES, TiledConfig
from ntcompile.ops.arithmetic import Tile, dot, f32
from ntcompile.runtime import DeviceInfo, Kernel, Operands, has_aligned_rows

# How many tiles of rows are walked before the next column, so that neighbours meet in L2.
_GROUP_M = 8


@dataclass(frozen=True, kw_only=True)
class PersistentConfig(TiledConfig):
    programs: int
    # Whether `b` is stored as a Linear's weight is.
    b_transposed: bool
    # Whether the last tile has rows past the end, which must not be counted.
    ragged: bool = True


def can_address(gpu: DeviceInfo, *matrices: Tensor) -> bool:
    """Whether the kernel can address each of these row-major matrices."""
    # Triton fails to compile this kernel's reduction of an accumulator in tensor memory.
    return (
        gpu.has_tma
        and not gpu.has_tensor_memory
        and all(
            has_aligned_rows(matrix) and matrix.stride(0) >= matrix.shape[1] > 0
            for matrix in matrices
        )
    )


def arrangement(config: PersistentConfig, tensors: Operands) -> Operands:
    """Each program finds its own tiles, through descriptors."""
    return {
        name: as_pointer(tensor).flatten()[:1].expand((config.programs,))
        for name, tensor in tensors.items()
    }


def _descriptor(matrix: Tile, inner: int, rows: int, columns: int) -> Tile:
    """TMA access to `matrix`, or to its transpose if the contiguous dimension `inner` is 0."""
    sizes = matrix.source.shape
    stride = matrix.source.stride(0) if inner == 1 else matrix.source.stride(1)
    return ntl.make_tensor_descriptor(
        matrix.source.data_ptr(), [sizes[1 - inner], sizes[inner]], [stride, 1], [rows, columns]
    )


def _corner(config: PersistentConfig, tile: Tile, down: Tile, across: Tile) -> tuple[Tile, Tile]:
    """The first row and the first column of an output tile."""
    top = tile // (_GROUP_M * across) * _GROUP_M
    height = ntl.minimum(down - top, _GROUP_M)
    within = tile % (_GROUP_M * across)
    return (top + within % height) * config.block_m, within // height * config.block_n


def _load_transposed(load: Any, rows: Tile, columns: Tile, y: Tile) -> None:
    pointers = load.operand.source.data_ptr() + columns * load.operand.source.stride(1)
    inside = columns < y.source.shape[1]
    if load.has_rows:
        matrix = pointers[:, None] + rows[None, :] * load.operand.source.stride(0)
        mask = inside[:, None] & (rows < y.source.shape[0])[None, :]
        load.variable = f32(ntl.load(matrix, mask=mask, other=0))
    else:
        load.variable = f32(ntl.load(pointers, mask=inside, other=0))[:, None]


def application(config, y, kept, a, b) -> None:
    a_tiles = _descriptor(a, 1, config.block_m, config.block_k)
    if config.b_transposed:
        b_tiles = _descriptor(b, 0, config.block_n, config.block_k)
    else:
        b_tiles = _descriptor(b, 1, config.block_k, config.block_n)
    y_tiles = _descriptor(y, 1, config.block_m, config.block_n)
    if kept is not None:
        kept_tiles = _descriptor(kept, 1, config.block_m, config.block_n)

    down = ntl.cdiv(y.source.shape[0], config.block_m)
    across = ntl.cdiv(y.source.shape[1], config.block_n)
    for tile in ntl.range(ntl.program_id(0), down * across, config.programs, flatten=True):
        row, column = _corner(config, tile, down, across)
        # Accumulated transposed, a column's count is a sum within one warp.
        acc = ntl.zeros((config.block_n, config.block_m), ntl.float32)
        for step in range(ntl.cdiv(a.source.shape[1], config.block_k)):
            depth = step * config.block_k
            if config.b_transposed:
                weights = b_tiles.load([column, depth])
            else:
                weights = b_tiles.load([depth, column]).T
            acc = dot(weights, a_tiles.load([row, depth]).T, acc, config.tf32)

        columns = column + ntl.arange(0, config.block_n)
        rows = row + ntl.arange(0, config.block_m)
        for epilogue in (config.epilogue, config.after_rounding):
            for load in epilogue.loads:
                _load_transposed(load, rows, columns, y)
        before, stored = round_tile(config, apply_epilogue(config.epilogue, acc), a, y)
        y_tiles.store([row, column], stored.T)
        if kept is not None:
            kept_tiles.store([row, column], before.T)
        for count in config.counts:
            add_count(count, stored, y, rows, columns, row_axis=1, ragged=config.ragged)


KERNEL = Kernel("matmul_nnz_persistent", arrangement, application, **SHAPES)
