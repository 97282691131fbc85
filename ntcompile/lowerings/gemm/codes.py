"""The ways to store a weight's codes of 4 or 8 bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, f32
from ntcompile.ops.gemm import Weight

Bind = Callable[..., Any]

# A GPU converts integers to floats too slowly to keep up with its memory. Under this exponent, a
# byte that is moved to bit 15 of a float32 reads as 256 + byte.
_BYTE_PLACE, _EXPONENT_PLACE, _EXPONENT_OF_256 = 15, 23, 135
_LOAD_BYTES = 16


class Quantised(Weight[Any]):
    """Codes, and what is done to them. That folds into one multiply-add for each weight."""

    @property
    def min_block_k(self) -> int:
        return 16

    @property
    def columns_per_load(self) -> int:
        """The columns in what one thread loads at once."""
        return _LOAD_BYTES

    @property
    def group(self) -> int:
        """Runs of this many columns share their scales and zero points. Zero is a whole row."""
        return 0

    def bound(self, bind: Bind, config: Any) -> Weight[Any]:
        if config.block_k < self.min_block_k:
            raise ValueError(f"a tile of {config.block_k} columns is too narrow for this weight")
        return self.bound_in_runs(bind, math.gcd(self.group, config.block_k))

    def bound_in_runs(self, bind: Bind, run: int) -> Quantised:
        raise NotImplementedError

    def affine(self, tile: Tile, step: Tile, config: Any, run: int, a: Tile, b: Tile) -> Tile:
        """Kernel: `a * weights + b`, shaped by `in_runs`. Each run has one `a` and one `b`."""
        raise NotImplementedError

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        weights = self.affine(tile, step, config, self.group or config.block_k, 1.0, -0.0)
        return ntl.reshape(weights, config.tile_shape)


def in_runs(config: Any, tile: Tile, run: int) -> Tile:
    return ntl.reshape(tile, (config.tile_rows, config.block_k // run, run))


def _as_words(codes: Tensor) -> Tensor | None:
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

    def bound_in_runs(self, bind: Bind, run: int) -> Float8:
        words = _as_words(self.codes)
        return self.map(bind) if words is None else Float8(bind(words, columns=4), True)

    def load(self, step: Tile) -> Tile:
        return self.codes[step]

    def affine(self, tile: Tile, step: Tile, config: Any, run: int, a: Tile, b: Tile) -> Tile:
        if self.in_words:
            evens, odds = ntl.join(tile, tile >> 16), ntl.join(tile >> 8, tile >> 24)
            tile = ntl.cast(ntl.join(evens, odds), ntl.uint8)
        if config.has_fp8:
            values = f32(ntl.cast(tile, ntl.float8e4nv, bitcast=True))
        else:  # The same fields in a float16, whose exponent has a bias of 8 more.
            byte = ntl.cast(tile, ntl.int32)
            bits = ntl.where(byte & 0x7F == 0x7F, 0x7E00, (byte & 0x7F) << 7 | (byte & 0x80) << 8)
            values = f32(ntl.cast(ntl.cast(bits, ntl.uint16), ntl.float16, bitcast=True)) * 256.0
        return in_runs(config, values, run) * a + b


@dataclass(frozen=True)
class Integers(Quantised):
    """Each word holds a code of `bits` at each of `shifts`, for columns that are `span` apart."""

    words: Any
    bits: int = 8
    signed: bool = False
    shifts: tuple[int, ...] = (0,)
    span: int = 1

    @property
    def count(self) -> int:
        return len(self.shifts)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.words.shape[-1] * self.count

    @property
    def columns_per_load(self) -> int:
        return _LOAD_BYTES // self.words.itemsize * (self.count if self.span == 1 else 1)

    @property
    def sign_bit(self) -> int:
        return self.signed << (self.bits - 1)

    @property
    def shift_table(self) -> int:
        """The shifts in one number, counted in nibbles, with three bits for each."""
        return sum((shift // 4) << (3 * index) for index, shift in enumerate(self.shifts))

    def reference(self) -> Tensor:
        blocks = self.words.int().unflatten(-1, (-1, self.span))
        fields = [(blocks >> shift) & (2**self.bits - 1) for shift in self.shifts]
        codes = torch.stack(fields, -2).flatten(-3)
        return ((codes ^ self.sign_bit) - self.sign_bit).float()

    def bound_in_runs(self, bind: Bind, run: int) -> Quantised:
        if self.span > 1:  # Its codes need not share a tile, so a word is loaded once for each.
            blocks = self.words.unflatten(-1, (-1, 1, self.span))
            repeated = blocks.expand(*blocks.shape[:-2], self.count, self.span)
            return replace(self, words=bind(repeated, column_dims=3, is_streamed=False))
        if (words := _as_words(self.words)) is None:
            return replace(self, words=bind(self.words, columns=self.count))
        shifts = tuple(byte + shift for byte in (0, 8, 16, 24) for shift in self.shifts)
        return replace(self, words=words, shifts=shifts).bound_in_runs(bind, run)

    def load(self, step: Tile) -> Tile:
        return self.words[step]

    def _biased(self, words: Tile, shift: int) -> Tile:
        """The code at `shift`, made unsigned, plus 256. In a byte's upper half, plus 16."""
        if shift // 8 * 8 < _BYTE_PLACE:
            moved = words << (_BYTE_PLACE - shift // 8 * 8)
        else:
            moved = words >> (shift // 8 * 8 - _BYTE_PLACE)
        field = moved & ((2**self.bits - 1) << (_BYTE_PLACE + shift % 8))
        exponent = (_EXPONENT_OF_256 - shift % 8) << _EXPONENT_PLACE
        rest = exponent + (self.sign_bit << (_BYTE_PLACE + shift % 8))
        # Times one, which hides the constant: the and and the xor are then one instruction.
        return ntl.cast(field ^ (rest * ntl.num_programs(1)), ntl.float32, bitcast=True)

    def _fields(self, words: Tile, first: int, stride: int) -> Tile:
        """Every `stride`th code of each word, along new dimensions of two."""
        if stride == self.count:
            return self._biased(words, self.shifts[first])
        evens = self._fields(words, first, 2 * stride)
        odds = self._fields(words, first + stride, 2 * stride)
        return ntl.join(evens, odds)

    def _shift_of(self, index: Tile) -> Tile:
        return ((self.shift_table >> (3 * (index % self.count))) & 7) * 4

    def _less(self, config: Any, values: Tile, bias: int, a: Tile, b: Tile) -> Tile:
        # Folded into `b`, the bias costs 8 bits, which only a 16-bit product can spare.
        if config.dot_dtype == "torch.float32":
            return (values - (bias + self.sign_bit)) * a + b
        return values * a + (b - a * (bias + self.sign_bit))

    def _unbiased(self, config: Any, values: Tile, is_upper: Tile, a: Tile, b: Tile) -> Tile:
        """The compiler knows `is_upper` for each register, and so computes one side."""
        upper, lower = self._less(config, values, 16, a, b), self._less(config, values, 256, a, b)
        return ntl.where(is_upper[None, None, :], upper, lower)

    def affine(self, tile: Tile, step: Tile, config: Any, run: int, a: Tile, b: Tile) -> Tile:
        words = ntl.cast(tile, ntl.int32)
        if self.span > 1:
            values = self._biased(words >> self._shift_of(config.columns(step) // self.span), 0)
            return self._less(config, in_runs(config, values, run), 256, a, b)
        values = in_runs(config, self._fields(words, 0, 1), run)
        return self._unbiased(config, values, self._shift_of(ntl.arange(0, run)) % 8 > 0, a, b)


@dataclass(frozen=True)
class TilePacked(Integers):
    """The layout of PyTorch's `_weight_int4pack_mm`, which is that of a tensor core's operand.

    `words` is (N / 8, K / (32 * depth), 8 rows x 4 lanes, depth). Nibble `4 * e + p` of a lane's
    word `d` is column `32 * d + 8 * p + 2 * lane + e` of those `32 * depth`.
    """

    bits: int = 4
    shifts: tuple[int, ...] = tuple(range(0, 32, 4))
    depth: int = 4

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, tiles_n, tiles_k, _, _ = self.words.shape
        return *stack, 8 * tiles_n, self.min_block_k * tiles_k

    @property
    def row_block(self) -> int:
        return 8

    @property
    def min_block_k(self) -> int:
        return 32 * self.depth

    def _by_row(self) -> Tensor:
        """(N / 8, 8, K / (32 * depth), lane, depth)"""
        return self.words.unflatten(-2, (8, 4)).transpose(-4, -3)

    def reference(self) -> Tensor:
        nibbles = torch.stack([(self._by_row() >> shift) & 15 for shift in self.shifts], -1)
        by_column = nibbles.unflatten(-1, (2, 4)).movedim((-4, -2), (-2, -1))
        return by_column.reshape(self.shape).float()

    def bound_in_runs(self, bind: Bind, run: int) -> TilePacked:
        words = bind(self._by_row().flatten(-2), row_dims=2, column_dims=2, columns=8)
        return replace(self, words=words)

    def _tiles(self, config: Any) -> int:
        return config.tile_rows * config.block_k // self.min_block_k

    def affine(self, tile: Tile, step: Tile, config: Any, run: int, a: Tile, b: Tile) -> Tile:
        stored = ntl.reshape(self._fields(tile, 0, 1), (self._tiles(config), 4, self.depth, 2, 4))
        values = in_runs(config, ntl.permute(stored, (0, 2, 4, 1, 3)), run)
        return self._unbiased(config, values, ntl.arange(0, run) // 8 % 2 > 0, a, b)

    def in_stored_order(self, values: Tile, config: Any) -> Tile:
        by_column = ntl.reshape(values, (self._tiles(config), self.depth, 4, 4, 2))
        return ntl.permute(by_column, (0, 3, 1, 4, 2))
