"""What every quantised weight has in common, and the codes of fp8.

A weight is `a * code + b`, with one `a` and one `b` for each group of neighbouring columns. A
kernel may decode each weight, or scale the sums: `a * sum(code * x) + b * sum(x)`. That is the same
only for finite values, and only as accurate while the two terms do not cancel. They do where an
outlier of x meets weights of zero. In either case a program computes its result again by decoding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import INFINITY, Tile, cast_to, dot, f32
from ntcompile.ops.gemm.weights import Weight

Bind = Callable[..., Any]

# A scale of this many bits, times a code with its bias, is exact in float32.
SHORT_BITS = 15
# The columns of one step that scales sums on the tensor cores.
DOT_COLUMNS = 128
# Terms this many times larger than their sum round, in float32, by less than a 16-bit result does.
_FLOAT16_ROOM, _BFLOAT16_ROOM = 2.0**8, 2.0**11
# A word's four e4m3 codes as float32. Triton's own cast would first take the word apart.
_WIDEN_FP8 = (
    "{ .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd; mov.b32 {low, high}, $4; "
    "cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high; "
    "mov.b32 {a, b}, ab; mov.b32 {c, d}, cd; "
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)


class Quantised(Weight[Any]):
    """Codes, and what is done to them."""

    is_quantised = True

    @property
    def load_extent(self) -> int | None:
        """The least group that can scale a thread's sums, or None if others share its words."""
        return self.columns_per_load

    @property
    def has_nibble_pairs(self) -> bool:
        """Whether `as_halves` can take two neighbouring columns from a word at once."""
        return False

    @property
    def is_in_dot_order(self) -> bool:
        """Whether each word has codes that one thread of the tensor cores wants."""
        return False

    @property
    def group(self) -> int:
        """Groups of this many columns share their scales and zero points. Zero is a whole row."""
        return 0

    @property
    def has_offset(self) -> bool:
        return False

    @property
    def sign_bit(self) -> int:
        """What `sums_by_run` adds to each code, to make it unsigned."""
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
    def has_one_scale(self) -> bool:
        """Whether its steps make one `a` and one `b`. Not if an offset would miss a rounded `a`."""
        return True

    @property
    def shortens_scales(self) -> bool:
        return self.is_biased and self.scale_bits > SHORT_BITS and self.has_one_scale

    @property
    def decodes_in_halves(self) -> bool:
        """Once bound, whether `in_halves` rounds no more than a formula in 16 bits does."""
        return False

    @property
    def innermost(self) -> Quantised:
        """The codes alone."""
        return self

    def bound(self, bind: Bind, config: Any) -> Weight[Any]:
        if config.block_k < self.min_block_k:
            raise ValueError(f"a tile of {config.block_k} columns is too narrow for this weight")
        group = math.gcd(self.group, config.block_k)
        return self.bound_in_groups(
            bind, group, in_bytes=config.scales_sums and config.thread_columns == 1
        )

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Quantised:
        """With `in_bytes`, each byte goes straight to the thread that the tensor cores want."""
        raise NotImplementedError

    def scale_and_offset(self, tile: Tile, config: Any, ndim: int) -> tuple[Tile, ...]:
        """Kernel: the innermost codes' tile, and the `a` and the `b` that make weights of it.

        Those two are numbers, or (rows, groups) with `ndim` dimensions. A long scale is rounded, so
        that a weight of zero is exactly zero, and an outlier of x that meets it adds nothing.
        """
        return self.split(tile, config, ndim, 1.0, -0.0, self.shortens_scales)

    def split(
        self, tile: Tile, config: Any, ndim: int, a: Tile, b: Tile, shortens: bool
    ) -> tuple[Tile, ...]:
        """Kernel: `scale_and_offset` for `a * weights + b`."""
        return tile, a, b

    def affine(self, tile: Tile, step: Tile, config: Any, group: int, a: Tile, b: Tile) -> Tile:
        """Kernel: `a * codes + b`, shaped by `in_groups`. Each group has one `a` and one `b`."""
        raise NotImplementedError

    def by_formula(self, tile: Tile, step: Tile, config: Any, group: int) -> Tile:
        """Kernel: the weights by their formula's own steps, shaped by `in_groups`."""
        return self.affine(tile, step, config, group, 1.0, -0.0)

    def in_halves(self, tile: Tile, config: Any) -> Tile:
        """Kernel: the weights, computed two at a time in the matmul's dtype of 16 bits."""
        raise NotImplementedError

    def for_dot(self, tile: Tile, step: Tile, config: Any) -> Tile:
        if self.decodes_in_halves and config.has_ptx and config.dot_dtype != "torch.float32":
            return ntl.reshape(self.in_halves(tile, config), config.tile_shape)
        return cast_to(self.decode(tile, step, config), config.dot_dtype)

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        weights = self._in_groups(tile, step, config, self.group or config.block_k)
        return ntl.reshape(weights, config.tile_shape)

    def _in_groups(self, tile: Tile, step: Tile, config: Any, group: int) -> Tile:
        # In float32, one scale and one offset would round where the formula is exact.
        if config.dot_dtype == "torch.float32" or not self.has_one_scale:
            return self.by_formula(tile, step, config, group)
        codes, a, b = self.scale_and_offset(tile, config, 3)
        return self.innermost.affine(codes, step, config, group, a, b)

    def scales_sums(self, on_tensor_cores: bool) -> bool:
        """Each load or each step must have one scale, and its codes must run along K."""
        codes = self.innermost
        if self.operands[0].stride(-1) != 1:
            return False
        if not on_tensor_cores:
            return codes.load_extent is not None and self.group % codes.load_extent == 0
        fits = self.group % DOT_COLUMNS == 0 and self.min_block_k <= DOT_COLUMNS
        return fits and codes.has_nibble_pairs

    def row_sums(self, tile: Tile, config: Any, x: Tile) -> tuple[Tile, Tile]:
        """Kernel: each thread's sum of the weights times one row, and a margin for each.

        Margins add up, and their total is negative if too much has cancelled.
        """
        codes, a, b = self.scale_and_offset(tile, config, 3)
        if 0 < self.group < config.thread_columns:
            sums = self._sums_by_group(codes, config, x, a)
            return sums, ntl.abs(sums)
        if self.group:
            a, b = _for_each_load(config, a, self.group), _for_each_load(config, b, self.group)
        products, totals, sizes = self.innermost.sums_by_run(
            codes, config, x, config.thread_columns
        )
        sums = products * a + totals * b if self.has_offset else products * a
        if not self.may_cancel:
            return sums, ntl.abs(sums)
        offset = ntl.abs(f32(b)) if self.has_offset else -0.0
        if self.innermost.sign_bit:
            offset += ntl.abs(f32(a)) * self.innermost.sign_bit
        return sums, ntl.abs(sums) - sizes * (1 / _room(config)) * offset

    def _sums_by_group(self, codes: Tile, config: Any, x: Tile, a: Tile) -> Tile:
        """Where a load has several groups. Only codes with which nothing cancels allow that."""
        products, _, _ = self.innermost.sums_by_run(codes, config, x, self.group)
        scaled = products * ntl.reshape(a, products.shape)
        return ntl.sum(
            ntl.reshape(
                scaled, (config.block_n, config.num_sums, config.thread_columns // self.group)
            ),
            2,
        )

    def row_margins(self, sums: Tile, margins: Tile) -> Tile:
        """Kernel: where nothing can cancel, the steps' own are left unused, and so cost nothing."""
        return margins if self.may_cancel else ntl.abs(sums)

    def add_scaled_dot(
        self, tile: Tile, config: Any, x: Tile, acc: Tile, terms: Tile
    ) -> tuple[Tile, Tile]:
        """Kernel: `acc + weights @ x`, and the greatest terms so far that may have cancelled."""
        codes, a, b = self.scale_and_offset(tile, config, 2)
        scaled = acc + dot(self.innermost.as_halves(codes, config), x, None, False) * a
        if not self.has_offset:
            return scaled, terms
        # A matmul with ones leaves the sums of x where `acc` needs them.
        totals = dot(ntl.full(config.tile_shape, 1.0, x.dtype), x, None, False)
        return scaled + totals * b, ntl.maximum(terms, _greatest_term(config, totals, b))

    def is_dot_unsound(self, config: Any, sums: Tile, terms: Tile) -> Tile:
        """Kernel: whether several rows' sums are not finite, or have lost too much."""
        greatest = ntl.max(ntl.where(ntl.abs(sums) < INFINITY, ntl.abs(sums), INFINITY))
        if not self.has_offset:
            return greatest == INFINITY
        return (greatest == INFINITY) | (ntl.max(terms) > greatest * _room(config))

    def sums_by_run(self, tile: Tile, config: Any, x: Tile, run: int) -> tuple[Tile, Tile, Tile]:
        """Kernel: over each `run` stored columns, the sums of `codes * x`, of `x` and of `|x|`."""
        raise NotImplementedError

    def as_halves(self, tile: Tile, config: Any) -> Tile:
        """Kernel: codes that come in nibble pairs, in the matmul's dtype of 16 bits."""
        raise NotImplementedError


def _room(config: Any) -> float:
    return _FLOAT16_ROOM if config.dot_dtype == "torch.float16" else _BFLOAT16_ROOM


def _for_each_load(config: Any, by_group: Tile, group: int) -> Tile:
    """Reshaping the sums into groups instead would make Triton sum x across threads."""
    ones = ntl.full(
        (config.tile_rows, config.block_k // group, group // config.thread_columns),
        1.0,
        ntl.float32,
    )
    return ntl.reshape(by_group * ones, (config.block_n, config.num_sums))


def _upper_rows(config: Any, tile: Tile, columns: int) -> Tile:
    """A thread holds rows `r` and `r + 8` of a result, so taking the first costs nothing."""
    by_pair = ntl.reshape(tile, (config.tile_rows // 16, 2, 8, columns))
    upper, _ = ntl.split(ntl.permute(by_pair, (0, 2, 3, 1)))
    return upper


def _greatest_term(config: Any, totals: Tile, b: Tile) -> Tile:
    """About the greatest `totals * b` that each thread holds. The rows of `totals` are equal."""
    rows = _upper_rows(config, ntl.abs(totals), config.chunks * config.block_m)
    by_thread = ntl.reshape(
        rows, (config.tile_rows // 16, 8, config.chunks * config.block_m // 8, 4, 2)
    )
    offsets = ntl.abs(b * ntl.full((config.tile_rows, 1), 1.0, ntl.float32))
    return ntl.max(ntl.max(by_thread, 4), 2) * _upper_rows(config, offsets, 1)


def in_groups(config: Any, tile: Tile, group: int) -> Tile:
    return ntl.reshape(tile, (config.tile_rows, config.block_k // group, group))


def in_runs(config: Any, tile: Tile, rows: int, run: int) -> Tile:
    return ntl.reshape(tile, (rows, config.chunks * config.block_k // run, run))


def sums_of(config: Any, values: Tile, x: Tile, run: int) -> tuple[Tile, Tile, Tile]:
    """`sums_by_run`, given the codes' values in the order of x."""
    inputs = in_runs(config, x, 1, run)
    products = in_runs(config, values, config.block_n, run) * inputs
    return ntl.sum(products, 2), ntl.sum(inputs, 2), ntl.sum(ntl.abs(inputs), 2)


def from_e4m3(config: Any, bits: Tile) -> Tile:
    if config.has_fp8:
        return f32(ntl.cast(bits, ntl.float8e4nv, bitcast=True))
    # The same fields in a float16, whose exponent has a bias of 8 more.
    byte = ntl.cast(bits, ntl.int32)
    half = ntl.where(byte & 0x7F == 0x7F, 0x7E00, (byte & 0x7F) << 7 | (byte & 0x80) << 8)
    return f32(ntl.cast(ntl.cast(half, ntl.uint16), ntl.float16, bitcast=True)) * 256.0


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

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Float8:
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
        return from_e4m3(config, tile)

    def affine(self, tile: Tile, step: Tile, config: Any, group: int, a: Tile, b: Tile) -> Tile:
        return in_groups(config, self._values(tile, config), group) * a + b

    def sums_by_run(self, tile: Tile, config: Any, x: Tile, run: int) -> tuple[Tile, Tile, Tile]:
        return sums_of(config, self._values(tile, config), x, run)
