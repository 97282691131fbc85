"""The ways to store a weight's integer codes of 4 or 8 bits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import INFINITY, Tile, cast_to
from ntcompile.ops.gemm.quantised import Bind, Quantised, as_words, in_groups, in_runs
from ntcompile.ops.gemm.weights import LOAD_BYTES

# A GPU converts integers to floats too slowly to keep up with its memory. Under this exponent, a
# byte that is moved to bit 15 of a float32 reads as 256 + byte.
_BYTE_PLACE, _EXPONENT_PLACE, _EXPONENT_OF_256 = 15, 23, 135
# In the same way, with a nibble in their lowest bits, these read as 128 and 1,024 plus the nibble.
_BFLOAT16_OF_128, _FLOAT16_OF_1024 = 0x4300, 0x6400
# A code that is left in the lowest 24 bits of its word reads as a subnormal float32, with no bias.
# Its x is scaled by this power of two, so that the products are normal numbers.
_SUBNORMAL_BITS, _X_POWER = 24, 88
_UNSCALE = 2.0 ** (149 - _X_POWER)
_AND_XOR = "lop3.b32 $0, $1, 0x000F000F, $2, 0x6A;"
# `($1 + $2) * $3` on pairs. Before sm_90, bfloat16 has no other instruction than the fused one.
_SHIFT_AND_SCALE_FLOAT16 = "{ .reg .b32 sum; add.rn.f16x2 sum, $1, $2; mul.rn.f16x2 $0, sum, $3; }"
_SHIFT_AND_SCALE_BFLOAT16 = (
    "{ .reg .b32 sum, ones, zeros; mov.b32 ones, 0x3F803F80; mov.b32 zeros, 0x80008000; "
    "fma.rn.bf16x2 sum, $1, ones, $2; fma.rn.bf16x2 $0, sum, $3, zeros; }"
)
_RISING = tuple(range(0, 32, 4))


def _half_bias(config: Any) -> float:
    return 128.0 if config.dot_dtype == "torch.bfloat16" else 1024.0


def _with_bias(config: Any, words: Tile, sign_bit: int) -> Tile:
    """Words whose halves read as the bias plus their lowest nibbles, made unsigned."""
    if config.dot_dtype == "torch.bfloat16":
        return _masked(config, words, _BFLOAT16_OF_128 + sign_bit)
    return _masked(config, words, _FLOAT16_OF_1024 + sign_bit)


def _masked(config: Any, words: Tile, rest: int) -> Tile:
    if not config.has_ptx:
        return (words & 0x000F000F) ^ (rest * 0x10001)
    # With two constants, the compiler would take two instructions.
    rests = ntl.full(words.shape, rest * 0x10001, ntl.int32)
    return ntl.inline_asm_elementwise(_AND_XOR, "=r,r,r", [words, rests], ntl.int32, True, 1)


def _apart(config: Any, words: Tile) -> Tile:
    """The two numbers of each word, along a new dimension."""
    halves = ntl.join(ntl.cast(words, ntl.int16), ntl.cast(words >> 16, ntl.int16))
    if config.dot_dtype == "torch.bfloat16":
        return ntl.cast(halves, ntl.bfloat16, bitcast=True)
    return ntl.cast(halves, ntl.float16, bitcast=True)


def _twice(config: Any, values: Tile) -> Tile:
    """Words with a value in each half."""
    bits = ntl.cast(cast_to(values, config.dot_dtype), ntl.uint16, bitcast=True)
    return ntl.cast(bits, ntl.uint32) * 0x10001


def _scaled_pair(config: Any, words: Tile, shift: Tile, factor: Tile) -> Tile:
    """On whole words, since Triton would pair the halves in an order of its own."""
    both = ntl.inline_asm_elementwise(
        _SHIFT_AND_SCALE_BFLOAT16
        if config.dot_dtype == "torch.bfloat16"
        else _SHIFT_AND_SCALE_FLOAT16,
        "=r,r,r,r",
        [_with_bias(config, words, 0), shift, factor],
        ntl.int32,
        True,
        1,
    )
    return _apart(config, both)


def _unscale(size: Tile) -> Tile:
    """Infinite, so that the sums are made again, if they underflow or subnormals are flushed."""
    smallest = ntl.cast(ntl.full(size.shape, 1, ntl.int32), ntl.float32, bitcast=True)
    is_lost = (size > 0) & (size * 2.0 ** (_X_POWER - _SUBNORMAL_BITS) * smallest == 0)
    return ntl.where(is_lost, INFINITY, _UNSCALE)


@dataclass(frozen=True)
class Integers(Quantised):
    """Each word holds a code of `bits` at each of `shifts`, for columns `column_stride` apart."""

    words: Any
    bits: int = 8
    signed: bool = False
    shifts: tuple[int, ...] = (0,)
    column_stride: int = 1

    def __post_init__(self) -> None:
        if self.bits not in (4, 8) or any(s < 0 or s % self.bits for s in self.shifts):
            raise ValueError(f"a word cannot hold codes of {self.bits} bits at {self.shifts}")

    @property
    def count(self) -> int:
        return len(self.shifts)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.words.shape[-1] * self.count

    @property
    def columns_per_load(self) -> int:
        return LOAD_BYTES // self.words.itemsize * (self.count if self.column_stride == 1 else 1)

    @property
    def load_extent(self) -> int | None:
        return self.columns_per_load if self.column_stride == 1 else None

    @property
    def has_nibble_pairs(self) -> bool:
        is_in_order = self.shifts in ((0, 4), (4, 0), _RISING) and self.column_stride == 1
        is_full = self.count == 2 * self.words.itemsize
        return is_in_order and is_full and self.words.stride(-1) == 1

    @property
    def sign_bit(self) -> int:
        return self.signed << (self.bits - 1)

    @property
    def is_biased(self) -> bool:
        return True

    @property
    def sign_bits(self) -> int:
        """Those of a whole word, as an int32."""
        bits = sum(self.sign_bit << shift for shift in self.shifts)
        return bits - (bits >> 31 << 32)

    @property
    def shift_table(self) -> int:
        """The shifts in one number, counted in nibbles, with three bits for each."""
        return sum((shift // 4) << (3 * index) for index, shift in enumerate(self.shifts))

    def reference(self) -> Tensor:
        blocks = self.words.int().unflatten(-1, (-1, self.column_stride))
        fields = [(blocks >> shift) & (2**self.bits - 1) for shift in self.shifts]
        codes = torch.stack(fields, -2).flatten(-3)
        return ((codes ^ self.sign_bit) - self.sign_bit).float()

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Quantised:
        if in_bytes:
            pairs = bind(self.words.view(torch.uint8), columns=2)
            return replace(self, words=pairs, shifts=self.shifts[:2])
        if (
            self.column_stride > 1
        ):  # Its codes need not share a tile, so a word is loaded once for each.
            blocks = self.words.unflatten(-1, (-1, 1, self.column_stride))
            repeated = blocks.expand(*blocks.shape[:-2], self.count, self.column_stride)
            return replace(self, words=bind(repeated, column_dims=3, is_streamed=False))
        if (words := as_words(self.words)) is None:
            return replace(self, words=bind(self.words, columns=self.count))
        shifts = tuple(byte + shift for byte in (0, 8, 16, 24) for shift in self.shifts)
        return replace(self, words=words, shifts=shifts).bound_in_groups(bind, group, in_bytes)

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

    def _subnormal(self, words: Tile, shift: int) -> Tile:
        """The unsigned code at `shift`. One in the top byte moves down by a byte."""
        if shift >= _SUBNORMAL_BITS:
            return self._subnormal(words >> 8, shift - 8)
        return ntl.cast(words & ((2**self.bits - 1) << shift), ntl.float32, bitcast=True)

    def _fields(self, words: Tile, subnormal: bool, first: int = 0, stride: int = 1) -> Tile:
        """Every `stride`th code of each word, along new dimensions of two."""
        if stride == self.count and subnormal:
            return self._subnormal(words, self.shifts[first])
        if stride == self.count:
            return self._biased(words, self.shifts[first])
        evens = self._fields(words, subnormal, first, 2 * stride)
        odds = self._fields(words, subnormal, first + stride, 2 * stride)
        return ntl.join(evens, odds)

    def _shift_of(self, index: Tile) -> Tile:
        return ((self.shift_table >> (3 * (index % self.count))) & 7) * 4

    def _less(self, values: Tile, bias: int, a: Tile, b: Tile) -> Tile:
        return values * a + (b - a * (bias + self.sign_bit))

    def _unbiased(self, values: Tile, is_upper: Tile, a: Tile, b: Tile) -> Tile:
        """The compiler knows `is_upper` for each register, and so computes one side."""
        upper, lower = self._less(values, 16, a, b), self._less(values, 256, a, b)
        return ntl.where(is_upper[None, None, :], upper, lower)

    def affine(self, tile: Tile, step: Tile, config: Any, group: int, a: Tile, b: Tile) -> Tile:
        words = ntl.cast(tile, ntl.int32)
        if self.column_stride > 1:
            values = self._biased(
                words >> self._shift_of(config.columns(step) // self.column_stride), 0
            )
            return self._less(in_groups(config, values, group), 256, a, b)
        values = in_groups(config, self._fields(words, False), group)
        return self._unbiased(values, self._shift_of(ntl.arange(0, group)) % 8 > 0, a, b)

    def _row_in_stored_order(self, x: Tile, config: Any) -> Tile:
        return x

    def sums_by_run(self, tile: Tile, config: Any, x: Tile, run: int) -> tuple[Tile, Tile, Tile]:
        inputs = in_runs(config, self._row_in_stored_order(x, config), 1, run)
        unsigned = ntl.cast(tile, ntl.int32) ^ self.sign_bits
        values = in_runs(config, self._fields(unsigned, True), config.block_n, run)
        shifts = self._shift_of(ntl.arange(0, run))[None, None, :]
        places = ntl.where(shifts < _SUBNORMAL_BITS, shifts, shifts - 8)
        powers = ntl.cast((127 + _X_POWER - places) << _EXPONENT_PLACE, ntl.float32, bitcast=True)
        totals, sizes = ntl.sum(inputs, 2), ntl.sum(ntl.abs(inputs), 2)
        sums = ntl.sum(values * (inputs * powers), 2) * _unscale(sizes)
        return sums - totals * self.sign_bit if self.signed else sums, totals, sizes

    def _pair(self, config: Any, words: Tile) -> Tile:
        """The lowest nibbles of each word's halves, along a new dimension."""
        biased = _apart(config, _with_bias(config, words, self.sign_bit))
        return biased - (_half_bias(config) + self.sign_bit)

    def as_halves(self, tile: Tile, config: Any) -> Tile:
        byte = ntl.cast(tile, ntl.int32)
        apart = byte * 0x1001 if self.shifts[0] == 0 else byte * 0x100001 >> 4
        return ntl.reshape(self._pair(config, apart), config.tile_shape)

    def in_column_order(self, values: Tile, size: int) -> Tile:
        """Kernel: `size` values, one for each code of a tile, as the weight has them."""
        return values


@dataclass(frozen=True)
class Interleaved(Integers):
    """Nibbles in the order in which the tensor cores deal an operand out to their threads.

    `words` is (N, K / 8). Each `32 * depth` columns are 4 lanes of `depth` words, and nibble
    `4 * e + p` of a lane's word `d` is column `32 * d + 8 * p + 2 * lane + e` of those.
    """

    bits: int = 4
    shifts: tuple[int, ...] = _RISING
    depth: int = 4

    @property
    def min_block_k(self) -> int:
        return 32 * self.depth

    @property
    def load_extent(self) -> int:
        return self.min_block_k

    @property
    def has_nibble_pairs(self) -> bool:
        return True

    @property
    def is_in_dot_order(self) -> bool:
        return True

    @staticmethod
    def words_of(codes: Tensor, depth: int) -> Tensor:
        """Pack codes that have a byte each."""
        by_column = codes.unflatten(-1, (-1, depth, 4, 4, 2))
        stored = by_column.movedim((-2, -1), (-4, -2)).flatten(-5)
        return (stored[..., ::2] | stored[..., 1::2] << 4).contiguous().view(torch.int32)

    def _by_row(self) -> Tensor:
        """(N, K / (32 * depth), lane, depth). N may be several dimensions."""
        return self.words.unflatten(-1, (-1, 4, self.depth))

    def reference(self) -> Tensor:
        pairs = self._by_row().contiguous().flatten(-2).view(torch.uint8)
        nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        stored = nibbles.unflatten(-1, (4, self.depth, 2, 4))
        return stored.movedim((-4, -2), (-2, -1)).reshape(self.shape).float()

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Interleaved:
        return replace(self, words=bind(self.words, columns=8))

    def in_column_order(self, values: Tile, size: int) -> Tile:
        stored = ntl.reshape(values, (size // self.min_block_k, 4, self.depth, 2, 4))
        return ntl.permute(stored, (0, 2, 4, 1, 3))

    def _as_stored(self, values: Tile, size: int) -> Tile:
        by_column = ntl.reshape(values, (size // self.min_block_k, self.depth, 4, 4, 2))
        return ntl.permute(by_column, (0, 3, 1, 4, 2))

    def affine(self, tile: Tile, step: Tile, config: Any, group: int, a: Tile, b: Tile) -> Tile:
        by_column = self.in_column_order(self._fields(tile, False), config.tile_size)
        values = in_groups(config, by_column, group)
        return self._unbiased(values, ntl.arange(0, group) // 8 % 2 > 0, a, b)

    def in_stored_order(self, values: Tile, config: Any) -> Tile:
        return self._as_stored(values, config.tile_size)

    def _row_in_stored_order(self, x: Tile, config: Any) -> Tile:
        return self._as_stored(x, config.chunks * config.block_k)

    def _from_pairs(self, config: Any, a: Tile, b: Tile, c: Tile, d: Tile) -> Tile:
        """A tile of weights, given the pair at each of the four places of its words."""
        stored = ntl.join(ntl.join(a, c), ntl.join(b, d))
        return ntl.reshape(self.in_column_order(stored, config.tile_size), config.tile_shape)

    def as_halves(self, tile: Tile, config: Any) -> Tile:
        a, b = self._pair(config, tile), self._pair(config, tile >> 4)
        c, d = self._pair(config, tile >> 8), self._pair(config, tile >> 12)
        return self._from_pairs(config, a, b, c, d)

    def scaled_halves(self, tile: Tile, config: Any, group: int, zero: Tile, scale: Tile) -> Tile:
        """Kernel: `(codes - zero) * scale` in 16 bits. A group has whole runs of the lanes."""
        words = ntl.reshape(tile, (config.tile_rows, config.block_k // group, group // 8))
        # Triton loads words in the tensor cores' layout only if all that meets them is loaded too.
        shift = _twice(config, scale * 0.0 - _half_bias(config) - zero)
        factor = _twice(config, scale)
        a = _scaled_pair(config, words, shift, factor)
        b = _scaled_pair(config, words >> 4, shift, factor)
        c = _scaled_pair(config, words >> 8, shift, factor)
        d = _scaled_pair(config, words >> 12, shift, factor)
        return self._from_pairs(config, a, b, c, d)


@dataclass(frozen=True)
class TilePacked(Interleaved):
    """The layout of PyTorch's `_weight_int4pack_mm`, in which eight rows take turns.

    `words` is (N / 8, K / (32 * depth), 8 rows x 4 lanes, depth).
    """

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, tiles_n, tiles_k, _, _ = self.words.shape
        return *stack, 8 * tiles_n, self.min_block_k * tiles_k

    @property
    def row_block(self) -> int:
        return 8

    def _by_row(self) -> Tensor:
        return self.words.unflatten(-2, (8, 4)).transpose(-4, -3)

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> TilePacked:
        words = bind(self._by_row().flatten(-2), row_dims=2, column_dims=2, columns=8)
        return replace(self, words=words)
