"""The scales, zero points and offsets of a quantised weight."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.base import widen
from ntcompile.ops.gemm.integers import Interleaved
from ntcompile.ops.gemm.quantised import SHORT_BITS, Bind, Quantised, from_e4m3

_FLOAT16_BITS, _FLOAT32_BITS = 11, 24
# 2 ** -127, which is subnormal.
_BITS_OF_LEAST_POWER = 1 << 22


def _apply(operation: str, left: Any, right: Any) -> Any:
    if operation == "add":
        return left + right
    if operation == "sub":
        return left - right
    return left * right if operation == "mul" else left / right


def powers_of(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).clamp(min=_BITS_OF_LEAST_POWER).view(torch.float32)


def _shortened(scale: Tile) -> Tile:
    step = 1 << (_FLOAT32_BITS - SHORT_BITS)
    bits = (ntl.cast(f32(scale), ntl.int32, bitcast=True) + step // 2) & -step
    return ntl.cast(bits, ntl.float32, bitcast=True)


@dataclass(frozen=True)
class Rescaled(Quantised):
    """`codes` and `operand` under `operation`, which is "add", "sub", "mul" or "div".

    The operand is a number, or has an element for each block of `block_n` rows and `block_k`
    columns. Its dimensions of size one broadcast, and their block is zero.
    """

    codes: Quantised
    operation: str
    operand: Any
    block_n: int = 0
    block_k: int = 0
    # Whether the operand's elements are known to lie in the range of the codes.
    is_code: bool = False
    # In a kernel, whether a step's operands are loaded in the step before.
    loads_ahead: bool = field(default=False, kw_only=True)
    # In a kernel, the dtype that the operand is stored in.
    stored: torch.dtype | None = field(default=None, kw_only=True)

    @property
    def is_number(self) -> bool:
        return isinstance(self.operand, float)

    @property
    def is_scale(self) -> bool:
        return self.operation in ("mul", "div")

    @property
    def is_short(self) -> bool:
        """Once bound, whether the operand is a factor that is stored in at most 16 bits."""
        return self.operation == "mul" and self.stored is not None and self.stored.itemsize <= 2

    @property
    def is_e4m3(self) -> bool:
        return self.stored == torch.float8_e4m3fn

    @property
    def is_zero_point(self) -> bool:
        """Once bound, whether it subtracts an integer that 16 bits hold beside a code's bias."""
        is_small = self.is_number and self.operand.is_integer() and 0 <= self.operand < 16
        return self.operation == "sub" and (is_small or self.is_code)

    @property
    def decodes_in_halves(self) -> bool:
        codes: Any = self.codes
        if isinstance(codes, Rescaled) and codes.is_zero_point:
            codes = codes.codes
        return (
            self.is_short
            and isinstance(codes, Interleaved)
            and not codes.signed
            and self.group % codes.min_block_k == 0
        )

    @property
    def always_scales_sums(self) -> bool:  # type: ignore[override]
        return self.is_scale and self.codes.always_scales_sums

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def row_block(self) -> int:
        return math.lcm(self.codes.row_block, self.block_n or 1)

    @property
    def min_block_k(self) -> int:
        return self.codes.min_block_k

    @property
    def columns_per_load(self) -> int:
        return self.codes.columns_per_load

    @property
    def group(self) -> int:
        return math.gcd(self.codes.group, self.block_k)

    @property
    def has_offset(self) -> bool:
        return not self.is_scale or self.codes.has_offset

    @property
    def is_biased(self) -> bool:
        return not self.is_scale or self.codes.is_biased

    @property
    def scale_bits(self) -> int:
        own = _FLOAT16_BITS if self.is_short else _FLOAT32_BITS
        return self.codes.scale_bits + self.is_scale * own

    @property
    def has_one_scale(self) -> bool:
        return self.codes.has_one_scale and (self.is_scale or self.codes.scale_bits <= SHORT_BITS)

    @property
    def innermost(self) -> Quantised:
        return self.codes.innermost

    def numbers(self) -> Tensor:
        """What the operand's elements stand for."""
        is_float8 = self.operand.dtype == torch.float8_e4m3fn
        return self.operand.float() if is_float8 else widen(self.operand)

    def _repeated(self, operand: Tensor, group: int) -> Tensor:
        """A view with dimensions that multiply to at least (N, K / group)."""
        *stack, n, k = self.shape
        rows, columns = operand.shape[-2:]
        repeats = triton.cdiv(self.block_k or k, group)
        return operand[..., None, :, None].expand(*stack, rows, self.block_n or n, columns, repeats)

    def reference(self) -> Tensor:
        operand = self.operand
        if not self.is_number:
            n, k = self.shape[-2:]
            operand = self._repeated(self.numbers(), 1).flatten(-2).flatten(-3, -2)[..., :n, :k]
        return _apply(self.operation, self.codes.reference(), operand)

    def bound(self, bind: Bind, config: Any) -> Any:
        if self.block_k or not self.codes.group:
            return super().bound(bind, config)
        # One element serves a whole step, however small the groups of the other scales are.
        return self._bound(bind, self.codes.bound(bind, config), config.block_k, False)

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Rescaled:
        # Codes that met an operand from the step before would go through shared memory again.
        ahead = self.block_k > 0 and (in_bytes or not self.innermost.is_in_dot_order)
        return self._bound(bind, self.codes.bound_in_groups(bind, group, in_bytes), group, ahead)

    def _bound(self, bind: Bind, codes: Any, group: int, loads_ahead: bool) -> Rescaled:
        bound = replace(self, codes=codes, block_k=group, loads_ahead=loads_ahead)
        if self.is_number:
            return bound
        return replace(bound, **self._bound_operands(bind, group), stored=self.operand.dtype)

    def _bound_operands(self, bind: Bind, group: int) -> dict[str, Any]:
        layout = {"row_dims": 2, "column_dims": 2, "columns": group, "is_streamed": False}
        padding = int(self.operation == "div")
        return {"operand": bind(self._repeated(self.operand, group), **layout, padding=padding)}

    def load_operand(self, step: Tile) -> Tile:
        return self.operand[step]

    def decode_operand(self, stored: Tile, config: Any) -> Tile:
        """Kernel: `numbers`."""
        return from_e4m3(config, stored) if self.is_e4m3 else f32(stored)

    def load(self, step: Tile) -> Tile:
        if self.is_number:
            return self.codes.load(step)
        # Triton gives their product the layout of the later load, and moves the other's elements.
        stored = self.load_operand(step)
        return stored, self.codes.load(step)

    def load_ahead(self, step: Tile) -> Tile:
        if self.loads_ahead:
            stored = self.load_operand(step)
            return stored, self.codes.load_ahead(step)
        return self.codes.load_ahead(step)

    def load_rest(self, step: Tile, ahead: Tile) -> Tile:
        if self.is_number:
            return self.codes.load_rest(step, ahead)
        if self.loads_ahead:
            stored, rest = ahead
        else:
            stored, rest = self.load_operand(step), ahead
        return stored, self.codes.load_rest(step, rest)

    def _operand_of(self, tile: Tile, config: Any, ndim: int) -> tuple[Tile, Tile]:
        """The operand, and the rest of the tile."""
        if self.is_number:
            return self.operand, tile
        stored, codes = tile
        numbers = self.decode_operand(stored, config)
        operand = ntl.reshape(numbers, (config.tile_rows, config.block_k // self.block_k))
        return operand if ndim == 2 else ntl.expand_dims(operand, 2), codes

    def split(
        self, tile: Tile, config: Any, ndim: int, a: Tile, b: Tile, shortens: bool
    ) -> tuple[Tile, ...]:
        operand, codes = self._operand_of(tile, config, ndim)
        if self.is_scale:
            scale = _apply(self.operation, a, operand)
            a = _shortened(scale) if shortens else scale
        else:
            b = _apply(self.operation, b, a * operand)
        return self.codes.split(codes, config, ndim, a, b, shortens)

    def by_formula(self, tile: Tile, step: Tile, config: Any, group: int) -> Tile:
        operand, codes = self._operand_of(tile, config, 3)
        return _apply(self.operation, self.codes.by_formula(codes, step, config, group), operand)

    def in_halves(self: Any, tile: Tile, config: Any) -> Tile:
        scale, codes = self._operand_of(tile, config, 3)
        zero = 0.0
        if self.has_offset:
            zero, codes = self.codes._operand_of(codes, config, 3)
        return self.innermost.scaled_halves(codes, config, self.group, zero, scale)

    def in_stored_order(self, values: Tile, config: Any) -> Tile:
        return self.codes.in_stored_order(values, config)


@dataclass(frozen=True)
class Exponents(Rescaled):
    """The operand is bytes, each of which stands for `2 ** (byte - 127)`."""

    @property
    def is_short(self) -> bool:
        return False  # It has float32's range.

    def numbers(self) -> Tensor:
        return powers_of(self.operand)

    def decode_operand(self, stored: Tile, config: Any) -> Tile:
        bits = ntl.maximum(ntl.cast(stored, ntl.int32) << 23, _BITS_OF_LEAST_POWER)
        return ntl.cast(bits, ntl.float32, bitcast=True)


@dataclass(frozen=True)
class Nibbles(Rescaled):
    """Each byte of the operand serves two neighbouring blocks of a row, the low nibble first."""

    @property
    def min_block_k(self) -> int:
        return max(self.codes.min_block_k, 2 * self.block_k)

    def numbers(self) -> Tensor:
        return widen(torch.stack([self.operand & 15, self.operand >> 4], -1).flatten(-2))

    def _bound(self, bind: Bind, codes: Any, group: int, loads_ahead: bool) -> Rescaled:
        return super()._bound(bind, codes, group, True)  # A step's bytes are too few to pipeline.

    def _bound_operands(self, bind: Bind, group: int) -> dict[str, Any]:
        return Rescaled._bound_operands(replace(self, block_k=2 * self.block_k), bind, 2 * group)

    def decode_operand(self, stored: Tile, config: Any) -> Tile:
        return f32(ntl.join(stored & 15, stored >> 4))
