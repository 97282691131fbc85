"""What every quantised weight has in common, and the codes of fp8."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.gemm.weights import Weight

Bind = Callable[..., Any]

LOAD_BYTES = 16
# A scale of this many bits, times a code with its bias, is exact in float32.
SHORT_BITS = 15
# A word's four e4m3 codes as float32. Triton's own cast would first take the word apart.
_WIDEN_FP8 = (
    "{ .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd; mov.b32 {low, high}, $4; "
    "cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high; "
    "mov.b32 {a, b}, ab; mov.b32 {c, d}, cd; "
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)


class Quantised(Weight[Any]):
    """Codes, and what is done to them. That folds into `a * code + b` for each run of columns."""

    @property
    def min_block_k(self) -> int:
        return 16

    @property
    def columns_per_load(self) -> int:
        """The columns in what one thread loads at once."""
        return LOAD_BYTES

    @property
    def reach_of_load(self) -> int | None:
        """The run of columns that those lie in, or None if they are not alone in their words."""
        return self.columns_per_load

    @property
    def has_nibble_pairs(self) -> bool:
        """Whether `as_halves` can take two neighbouring columns from a word at once."""
        return False

    @property
    def group(self) -> int:
        """Runs of this many columns share their scales and zero points. Zero is a whole row."""
        return 0

    @property
    def has_offset(self) -> bool:
        return False

    @property
    def sign_bit(self) -> int:
        """What `sums_by_load` adds to each code, to make it unsigned."""
        return 0

    @property
    def may_cancel(self) -> bool:
        """Whether the sums of one row subtract a multiple of x."""
        return self.has_offset or self.innermost.sign_bit > 0

    @property
    def is_biased(self) -> bool:
        """Whether a weight of zero is decoded as the difference of two products with `a`."""
        return self.has_offset

    @property
    def scale_bits(self) -> int:
        """Once bound, at most how many significant bits `a` has."""
        return 0

    @property
    def can_fold(self) -> bool:
        """Not if an offset follows a scale that `fold` would round, and so no longer cancels it."""
        return True

    @property
    def shortens_scales(self) -> bool:
        return self.is_biased and self.scale_bits > SHORT_BITS and self.can_fold

    @property
    def innermost(self) -> Quantised:
        """The codes alone."""
        return self

    def bound(self, bind: Bind, config: Any) -> Weight[Any]:
        if config.block_k < self.min_block_k:
            raise ValueError(f"a tile of {config.block_k} columns is too narrow for this weight")
        run = math.gcd(self.group, config.block_k)
        return self.bound_in_runs(bind, run, in_bytes=config.scales_sums and config.fold == 1)

    def bound_in_runs(self, bind: Bind, run: int, in_bytes: bool) -> Quantised:
        """With `in_bytes`, each byte goes straight to the thread that the tensor cores want."""
        raise NotImplementedError

    def fold(self, tile: Tile, config: Any, ndim: int) -> tuple[Tile, ...]:
        """Kernel: the innermost codes' tile, and the `a` and the `b` that make weights of it.

        Those two are numbers, or (rows, runs) with `ndim` dimensions. A long scale is rounded, so
        that a weight of zero is exactly zero, and an outlier of x that meets it adds nothing.
        """
        return self.split(tile, config, ndim, 1.0, -0.0, self.shortens_scales)

    def split(
        self, tile: Tile, config: Any, ndim: int, a: Tile, b: Tile, shortens: bool
    ) -> tuple[Tile, ...]:
        """Kernel: `fold` for `a * weights + b`."""
        return tile, a, b

    def affine(self, tile: Tile, step: Tile, config: Any, run: int, a: Tile, b: Tile) -> Tile:
        """Kernel: `a * codes + b`, shaped by `in_runs`. Each run has one `a` and one `b`."""
        raise NotImplementedError

    def unfolded(self, tile: Tile, step: Tile, config: Any, run: int) -> Tile:
        """Kernel: the weights by their formula's own steps, shaped by `in_runs`."""
        return self.affine(tile, step, config, run, 1.0, -0.0)

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        weights = self._in_runs(tile, step, config, self.group or config.block_k)
        return ntl.reshape(weights, config.tile_shape)

    def _in_runs(self, tile: Tile, step: Tile, config: Any, run: int) -> Tile:
        # In float32, folding would round where the formula is exact.
        if config.dot_dtype == "torch.float32" or not self.can_fold:
            return self.unfolded(tile, step, config, run)
        codes, a, b = self.fold(tile, config, 3)
        return self.innermost.affine(codes, step, config, run, a, b)

    def sums_by_load(self, tile: Tile, config: Any, x: Tile) -> tuple[Tile, Tile, Tile]:
        """Kernel: over the columns of each load, the sums of `codes * x`, of `x` and of `|x|`."""
        raise NotImplementedError

    def as_halves(self, tile: Tile, config: Any) -> Tile:
        """Kernel: codes that come in nibble pairs, in the product's dtype of 16 bits."""
        raise NotImplementedError


def in_runs(config: Any, tile: Tile, run: int) -> Tile:
    return ntl.reshape(tile, (config.tile_rows, config.block_k // run, run))


def by_load(config: Any, tile: Tile, rows: int) -> Tile:
    return ntl.reshape(tile, (rows, config.num_sums, config.fold))


def as_words(codes: Tensor) -> Tensor | None:
    """Bytes as int32, if they are aligned. Triton would give each byte a register of its own."""
    multiples = (codes.storage_offset(), codes.shape[-1], *codes.stride()[:-1])
    is_aligned = codes.stride(-1) == 1 and not any(number % 4 for number in multiples)
    return codes.view(torch.int32) if codes.itemsize == 1 and is_aligned else None


@dataclass(frozen=True)
class Float8(Quantised):
    """e4m3"""

    codes: Any
    in_words: bool = False

    def reference(self) -> Tensor:
        return self.codes.float()

    def bound_in_runs(self, bind: Bind, run: int, in_bytes: bool) -> Float8:
        words = as_words(self.codes)
        return self.map(bind) if words is None else Float8(bind(words, columns=4), True)

    def load(self, step: Tile) -> Tile:
        return self.codes[step]

    def _values(self, tile: Tile, config: Any) -> Tile:
        if self.in_words and config.has_fp8:
            first, second, third, fourth = ntl.inline_asm_elementwise(
                _WIDEN_FP8, "=f,=f,=f,=f,r", [tile], [ntl.float32] * 4, True, 1
            )
            return ntl.join(ntl.join(first, third), ntl.join(second, fourth))
        if self.in_words:
            evens, odds = ntl.join(tile, tile >> 16), ntl.join(tile >> 8, tile >> 24)
            tile = ntl.cast(ntl.join(evens, odds), ntl.uint8)
        if config.has_fp8:
            return f32(ntl.cast(tile, ntl.float8e4nv, bitcast=True))
        # The same fields in a float16, whose exponent has a bias of 8 more.
        byte = ntl.cast(tile, ntl.int32)
        bits = ntl.where(byte & 0x7F == 0x7F, 0x7E00, (byte & 0x7F) << 7 | (byte & 0x80) << 8)
        return f32(ntl.cast(ntl.cast(bits, ntl.uint16), ntl.float16, bitcast=True)) * 256.0

    def affine(self, tile: Tile, step: Tile, config: Any, run: int, a: Tile, b: Tile) -> Tile:
        return in_runs(config, self._values(tile, config), run) * a + b

    def sums_by_load(self, tile: Tile, config: Any, x: Tile) -> tuple[Tile, Tile, Tile]:
        inputs = by_load(config, x, 1)
        products = by_load(config, self._values(tile, config), config.block_n) * inputs
        return ntl.sum(products, 2), ntl.sum(inputs, 2), ntl.sum(ntl.abs(inputs), 2)
