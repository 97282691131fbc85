"""The parts of a persistent product: one program a processor, and tiles fetched by TMA."""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile
from ntcompile.lowerings.arranging import as_pointer
from ntcompile.runtime import DeviceInfo, Operands, has_aligned_rows

# How many tiles of rows are walked before the next column, so that neighbours meet in L2.
_BAND = 8


def reaches(gpu: DeviceInfo, *matrices: Tensor) -> bool:
    """Whether TMA can address each of these row-major matrices."""
    return (gpu.has_tma or gpu.interpreted) and all(
        has_aligned_rows(matrix) and matrix.stride(0) >= matrix.shape[1] > 0 for matrix in matrices
    )


def arrangement(config: Any, tensors: Operands) -> Operands:
    """Each program finds its own tiles, through descriptors."""
    return {
        name: as_pointer(tensor).flatten()[:1].expand((config.programs,))
        for name, tensor in tensors.items()
    }


def descriptor(matrix: Tile, inner: int, rows: int, columns: int) -> Tile:
    """TMA access to `matrix`, or to its transpose if the contiguous dimension `inner` is 0."""
    sizes = matrix.source.shape
    stride = matrix.source.stride(0) if inner == 1 else matrix.source.stride(1)
    return ntl.make_tensor_descriptor(
        matrix.source.data_ptr(), [sizes[1 - inner], sizes[inner]], [stride, 1], [rows, columns]
    )


def count_tiles(config: Any, output: Tile) -> tuple[Tile, Tile]:
    down = ntl.cdiv(output.source.shape[0], config.rows)
    return down, ntl.cdiv(output.source.shape[1], config.columns)


def corner(config: Any, tile: Tile, down: Tile, across: Tile) -> tuple[Tile, Tile]:
    """The first row and the first column of an output tile."""
    top = tile // (_BAND * across) * _BAND
    height = ntl.minimum(down - top, _BAND)
    within = tile % (_BAND * across)
    return (top + within % height) * config.rows, within // height * config.columns
