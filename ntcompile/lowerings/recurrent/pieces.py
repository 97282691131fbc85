"""Matmuls of float32 tiles on tensor cores.

Beside queries and keys of bfloat16, a tile goes there as one piece of bfloat16, or for float32's
precision as the sum of three. The queries and the keys themselves are exact, since their norms are
part of the gates. Beside other types, Triton splits every operand into three such pieces.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl

from ntcompile.ops.arithmetic import Tile, f32

Pieces = tuple[Tile, Tile, Tile]


def _leading_bits(x: Tile) -> Tile:
    """Rounded to bfloat16's precision. A cast there and back is far slower."""
    bits = (ntl.cast(x, ntl.int32, bitcast=True) + 0x8000) & -0x10000
    return ntl.cast(bits, ntl.float32, bitcast=True)


def split(config: Any, x: Tile, pieces: int) -> Pieces:
    if not config.is_bfloat16:
        return x, None, None
    high = ntl.cast(x if pieces == 1 else _leading_bits(x), ntl.bfloat16)
    if pieces == 1:
        return high, None, None
    rest = x - _leading_bits(x)
    middle = ntl.cast(rest if pieces == 2 else _leading_bits(rest), ntl.bfloat16)
    if pieces == 2:
        return high, middle, None
    low = ntl.cast(rest - _leading_bits(rest), ntl.bfloat16)
    return high, middle, low


def dot(config: Any, left: Tile, right: Tile, total: Tile = None) -> Tile:
    if left is None or right is None:
        return total
    if config.is_bfloat16:
        return ntl.dot(left, right, total)
    return ntl.dot(f32(left), f32(right), total, input_precision="bf16x6")


def matmul(config: Any, left: Pieces, right: Pieces, total: Tile = None) -> Tile:
    """Tensor cores truncate each sum, so the smallest products come first, and `total` last."""
    high, middle, low = left
    right_high, right_middle, right_low = right
    if config.is_bfloat16 and middle is None and right_middle is None:
        return dot(config, high, right_high, total)
    sums = dot(config, low, right_high)
    if low is not None:
        sums = dot(config, middle, right_middle, sums)
    sums = dot(config, high, right_low, sums)
    sums = dot(config, middle, right_high, sums)
    sums = dot(config, high, right_middle, sums)
    sums = dot(config, high, right_high, sums)
    return sums if total is None else ntl.fma(total, 1.0, sums)  # Triton would fold a plain sum.


def store_pieces(config: Any, matrices: Tile, first: int, matrix: Tile, pieces: int) -> None:
    high, middle, low = split(config, matrix, pieces)
    matrices[first] = high
    if middle is not None:
        matrices[first + 1] = middle
        matrices[first + 2] = low


def load_pieces(matrices: Tile, first: Tile, pieces: int) -> Pieces:
    high = matrices[first]
    if pieces == 1:
        return high, None, None
    middle = matrices[first + 1]
    low = matrices[first + 2]
    return high, middle, low
