"""Building blocks of arrangements, and of the views that lowerings hand to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

# A NineToothed tensor at any stage of its arrangement.
Arranged = Any

# Tensor cores take no smaller tile.
MIN_DOT = 16


def power_of_two(size: int, least: int = 1, most: int | None = None) -> int:
    """The power of two that covers `size`, within bounds."""
    covering = max(1 << max(size - 1, 0).bit_length(), least)
    return covering if most is None else min(covering, most)


def tiled(tensor: Arranged, *tile: int) -> Arranged:
    """Cut the last dimensions into tiles, and give each index of the others its own program."""
    leading = tensor.ndim - len(tile)
    tensor = tensor.tile((1,) * leading + tile)
    tensor.dtype = tensor.dtype.squeeze(tuple(range(leading)))
    return tensor


def looped(tiles: Arranged, dim: int) -> Arranged:
    """Give one program all the tiles along `dim`, to index in a loop."""
    dims = range(tiles.ndim)
    tiles = tiles.tile(tuple(-1 if other == dim else 1 for other in dims))
    tiles.dtype = tiles.dtype.squeeze(tuple(other for other in dims if other != dim))
    return tiles


def broadcast(tiles: Arranged, grid: Sequence[Any]) -> Arranged:
    """Hand the same tile to every program along the dimensions that hold a single one."""
    while tiles.ndim < len(grid):
        tiles = tiles.unsqueeze(0)
    return tiles.expand(tuple(new if old == 1 else -1 for old, new in zip(tiles.shape, grid)))


def after(tiles: Arranged, programs: Any) -> Arranged:
    """Give a line of tiles to the programs that follow the first `programs`."""
    return tiles.pad(((programs, 0),))


def evict_first(tensor: Arranged) -> Arranged:
    """For a tensor that is read once, and should not push what is read again out of L2."""
    tensor.source.read_once = True
    return tensor


def as_pointer(tensor: Arranged) -> Arranged:
    """For a tensor that the application reaches through its pointer."""
    return tensor.tile((1,) * tensor.ndim)


def as_rows(tensors: Sequence[Tensor | None], order: Sequence[int]) -> list[Any]:
    """Views with the leading dimensions in memory `order`, merged where every tensor allows it.

    The tensors agree in all but their last dimension, which stays last.
    """
    present = [tensor for tensor in tensors if tensor is not None]
    sizes = present[0].shape
    merged: list[tuple[int, int]] = []  # The size of each merged dimension, and its innermost.
    for dim in order:
        if dim == len(sizes) - 1 or sizes[dim] == 1:
            continue
        if merged and all(t.stride(merged[-1][1]) == t.stride(dim) * sizes[dim] for t in present):
            merged[-1] = (merged[-1][0] * sizes[dim], dim)
        else:
            merged.append((sizes[dim], dim))
    merged = merged or [(1, -1)]

    def view(tensor: Tensor) -> Tensor:
        shape = [size for size, _ in merged] + [tensor.shape[-1]]
        return tensor.as_strided(shape, [tensor.stride(dim) for _, dim in [*merged, (0, -1)]])

    return [None if tensor is None else view(tensor) for tensor in tensors]
