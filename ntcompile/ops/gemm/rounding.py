"""The rounding of a matmul's input to 8 bits, which a checkpoint may ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.ops.arithmetic import Tile, clamped, f32
from ntcompile.ops.base import CompositeOp, operator, widen
from ntcompile.ops.parts import Part, T

FP8_MAX = 448.0
# The scale of a group of zeros.
_TINY = 2.0**-100
# Adding this to a small float32 rounds it to an integer.
_ROUNDER = 1.5 * 2**23
_EXPONENT_BITS, _MANTISSA_BITS = 0x7F800000, 0x007FFFFF


def _divided(dividend: Tile, divisor: Tile, is_exact: bool) -> Tile:
    return ntl.div_rn(dividend, divisor) if is_exact else dividend * (1 / divisor)


def _to_e4m3(values: Tile) -> Tile:
    """Its numbers are an eighth of their power of two apart, and never less than `2 ** -9`."""
    bits = ntl.cast(values, ntl.int32, bitcast=True) & _EXPONENT_BITS
    rounder = ntl.maximum(ntl.cast(bits, ntl.float32, bitcast=True), 2.0**-6) * (_ROUNDER / 8)
    return values + rounder - rounder


@dataclass(frozen=True, kw_only=True)
class Rounding(Part[T]):
    """`(round(x / scale + zero) - zero) * scale`, where the codes are e4m3 or int8.

    Without a stored `scale`, each `group` of columns takes one from its own values. A group of zero
    is a whole row. A stored scale and zero point have one column, and one row or one for each.
    """

    is_float: bool
    group: int = 0
    is_symmetric: bool = True
    power_of_two: bool = False
    scale: T | None = None
    zero: T | None = None

    @property
    def lowest(self) -> float:
        return -FP8_MAX if self.is_float else -128.0

    @property
    def highest(self) -> float:
        return FP8_MAX if self.is_float else 127.0

    def found_in(self, groups: Tensor) -> tuple[Tensor, Any]:
        """The scale and the zero point."""
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
        span = 2 * torch.maximum(-low, high) if self.is_symmetric else high - low
        scale = (span / span.new_full((), self.highest - self.lowest)).clamp(min=_TINY)
        if self.power_of_two:
            mantissa, exponent = torch.frexp(scale)
            scale = torch.ldexp(torch.ones_like(scale), exponent - (mantissa == 0.5).int())
        return scale, 0 if self.is_symmetric else (self.lowest - low / scale).round()

    def reference(self: Rounding[Tensor], x: Tensor) -> Tensor:
        width = x.shape[-1]
        group = self.group or width
        groups = F.pad(widen(x), (0, -width % group)).unflatten(-1, (-1, group))
        if self.scale is None:
            scale, zero = self.found_in(groups)
        else:
            scale, zero = self.scale[..., None], 0 if self.zero is None else self.zero[..., None]
        codes = (groups / scale + zero).clamp(self.lowest, self.highest)
        codes = codes.to(torch.float8_e4m3fn).to(codes.dtype) if self.is_float else codes.round()
        return ((codes - zero) * scale).flatten(-2)[..., :width]

    def _found(self, groups: Tile, is_exact: bool) -> tuple[Tile, Tile]:
        """Kernel: `found_in`."""
        if self.is_symmetric:
            span = 2 * ntl.max(ntl.abs(groups), 1, keep_dims=True)
        else:
            low = ntl.minimum(ntl.min(groups, 1, keep_dims=True), 0.0)
            span = ntl.maximum(ntl.max(groups, 1, keep_dims=True), 0.0) - low
        scale = ntl.maximum(_divided(span, self.highest - self.lowest, is_exact), _TINY)
        if self.power_of_two:
            bits = (ntl.cast(scale, ntl.int32, bitcast=True) + _MANTISSA_BITS) & _EXPONENT_BITS
            scale = ntl.cast(bits, ntl.float32, bitcast=True)
        if self.is_symmetric:
            return scale, None
        return scale, self.lowest - _divided(low, scale, is_exact) + _ROUNDER - _ROUNDER

    def quantise(self, groups: Tile, scale: Tile, zero: Tile, is_exact: bool) -> tuple[Tile, Tile]:
        """Kernel: the codes less their zero point, and the scale, of float32 with a group a row.

        Unless the division `is_exact`, a value between two codes may become either.
        """
        if scale is None:
            step, shift = self._found(groups, is_exact)
        else:
            step, shift = f32(scale), None if zero is None else f32(zero)
        codes = _divided(groups, step, is_exact)
        if shift is not None:
            codes += shift
        codes = clamped(codes, self.lowest, self.highest)
        codes = _to_e4m3(codes) if self.is_float else codes + _ROUNDER - _ROUNDER
        return codes if shift is None else codes - shift, step


@operator("round")
@dataclass(kw_only=True)
class Round(CompositeOp[T]):
    """A matrix after `rounding`, in its own dtype."""

    x: T
    rounding: Rounding[T]

    def allocate(self: Any) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape)]

    def reference(self: Round[Tensor]) -> list[Tensor]:
        return [self.rounding.reference(self.x)]
