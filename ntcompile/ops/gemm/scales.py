"""The scales, zero points and offsets of a quantised weight."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.base import widen
from ntcompile.ops.gemm.quantised import SHORT_BITS, Bind, Quantised

_FLOAT16_BITS, _FLOAT32_BITS = 11, 24


def _apply(operation: str, left: Any, right: Any) -> Any:
    if operation == "add":
        return left + right
    if operation == "sub":
        return left - right
    return left * right if operation == "mul" else left / right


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
    # In a kernel, whether each step has operands of its own.
    varies: bool = field(default=False, kw_only=True)
    # In a kernel, whether the operand is a factor that is stored in at most 16 bits.
    is_short: bool = field(default=False, kw_only=True)

    @property
    def is_number(self) -> bool:
        return isinstance(self.operand, float)

    @property
    def is_scale(self) -> bool:
        return self.operation in ("mul", "div")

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

    def _repeated(self, group: int) -> Tensor:
        """A view with dimensions that multiply to at least (N, K / group)."""
        *stack, n, k = self.shape
        rows, columns = self.operand.shape[-2:]
        repeats = triton.cdiv(self.block_k or k, group)
        return self.operand[..., None, :, None].expand(
            *stack, rows, self.block_n or n, columns, repeats
        )

    def reference(self) -> Tensor:
        operand = self.operand
        if not self.is_number:
            n, k = self.shape[-2:]
            operand = widen(self._repeated(1).flatten(-2).flatten(-3, -2)[..., :n, :k])
        return _apply(self.operation, self.codes.reference(), operand)

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Rescaled:
        codes, operand = self.codes.bound_in_groups(bind, group, in_bytes), self.operand
        is_short = self.operation == "mul" and not self.is_number and operand.itemsize <= 2
        if not self.is_number:
            layout = {"row_dims": 2, "column_dims": 2, "columns": group, "is_streamed": False}
            operand = bind(self._repeated(group), **layout, padding=int(self.operation == "div"))
        bound = replace(self, codes=codes, operand=operand, block_k=group)
        return replace(bound, varies=self.block_k > 0, is_short=is_short)

    def load(self, step: Tile) -> Tile:
        if self.is_number:
            return self.codes.load(step)
        # Triton gives their product the layout of the later load, and moves the other's elements.
        stored = self.operand[step]
        return stored, self.codes.load(step)

    def load_ahead(self, step: Tile) -> Tile:
        if self.varies:
            stored = self.operand[step]
            return stored, self.codes.load_ahead(step)
        return self.codes.load_ahead(step)

    def load_rest(self, step: Tile, ahead: Tile) -> Tile:
        if self.is_number:
            return self.codes.load_rest(step, ahead)
        if self.varies:
            stored, rest = ahead
        else:
            stored, rest = self.operand[step], ahead
        return stored, self.codes.load_rest(step, rest)

    def _operand_of(self, tile: Tile, config: Any, ndim: int) -> tuple[Tile, Tile]:
        """The operand, and the rest of the tile."""
        if self.is_number:
            return self.operand, tile
        stored, codes = tile
        operand = ntl.reshape(f32(stored), (config.tile_rows, config.block_k // self.block_k))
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

    def in_stored_order(self, values: Tile, config: Any) -> Tile:
        return self.codes.in_stored_order(values, config)
