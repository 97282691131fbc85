"""Arithmetic on tiles, for applications and for the parts that they inline."""

from __future__ import annotations

import math
from typing import Any

import ninetoothed.language as ntl

# A value in a running program, or an operand that loads one.
Tile = Any

INFINITY = math.inf
LOG2_E = math.log2(math.e)
SQRT_HALF = math.sqrt(0.5)
SQRT_8_OVER_PI = math.sqrt(8 / math.pi)


def f32(value: Tile) -> Tile:
    return ntl.cast(value, ntl.float32)


def rounded(value: Tile, operand: Tile) -> Tile:
    """`value` as `operand` would store it."""
    return ntl.cast(value, operand.source.dtype)


def cast_to(value: Tile, dtype: str) -> Tile:
    """`dtype` is the name of one of torch's floats."""
    if dtype == "torch.float32":
        return f32(value)
    return ntl.cast(value, ntl.bfloat16 if dtype == "torch.bfloat16" else ntl.float16)


def in_order_of(values: Tile) -> Tile:
    """Integers in the order of these floats."""
    bits = ntl.cast(values, ntl.int32, bitcast=True)
    return ntl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _to_tf32(value: Tile) -> Tile:
    """Tensor cores truncate to TF32, which doubles the error that rounding gives."""
    bits = ntl.cast(value, ntl.int32, bitcast=True) + 0x1000
    return ntl.where(value == value, ntl.cast(bits, ntl.float32, bitcast=True), value)


def dot(left: Tile, right: Tile, addend: Tile, tf32: bool) -> Tile:
    if tf32:
        return ntl.dot(_to_tf32(left), _to_tf32(right), addend, input_precision="tf32")
    return ntl.dot(left, right, addend, input_precision="ieee")


def finite(row_max: Tile) -> Tile:
    """A row that has seen nothing has no maximum to subtract."""
    return ntl.where(row_max == -INFINITY, 0.0, row_max)


def activated(x: Tile, activation: str, slope: float) -> Tile:
    if activation == "relu":
        return ntl.maximum(x, 0.0, propagate_nan=ntl.PropagateNan.ALL)
    if activation == "gelu":
        return 0.5 * x * (1 + ntl.erf(x * SQRT_HALF))
    if activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        return x / (1 + ntl.exp(-SQRT_8_OVER_PI * (x + 0.044715 * x * x * x)))
    return x / (1 + ntl.exp(-slope * x))


def clamped(x: Tile, low: Tile, high: Tile) -> Tile:
    """`where` keeps a NaN, as `torch.clamp` does."""
    if low is not None:
        x = ntl.where(x < low, low, x)
    if high is not None:
        x = ntl.where(x > high, high, x)
    return x


def tanh(x: Tile) -> Tile:
    # The exponential form cancels near zero, where a continued fraction is exact to float32.
    square = x * x
    near = ntl.abs(x) < 0.6
    decay = ntl.exp2(-2 * LOG2_E * ntl.abs(x))
    far = ntl.where(x < 0, decay - 1, 1 - decay)
    numerator = ntl.where(near, x * (945 + square * (105 + square)), far)
    return numerator / ntl.where(near, 945 + square * (420 + 15 * square), 1 + decay)
