"""Codes of 4 bits that name entries of a table, as NF4's and FP4's do, and bitsandbytes' scales."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.base import widen
from ntcompile.ops.gemm.integers import Integers, Interleaved
from ntcompile.ops.gemm.quantised import Bind, Quantised, in_groups, sums_of
from ntcompile.ops.gemm.scales import Rescaled

E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
BITSANDBYTES_VALUES = {"nf4": _NF4, "fp4": _FP4}
# The scales that share one scale of their own.
NESTED_BLOCK = 256

# It reads five bits of the index, so a table of 16 that is held twice needs no mask.
_FROM_LANE = "shfl.sync.idx.b32 $0, $2, $1, 31, 0xffffffff;"


@dataclass(frozen=True)
class Codebook(Quantised):
    """`values[codes]`. Each lane of a warp holds one value, and a lookup is a shuffle."""

    codes: Integers
    values: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def min_block_k(self) -> int:
        return self.codes.min_block_k

    @property
    def columns_per_load(self) -> int:
        return self.codes.columns_per_load

    @property
    def load_extent(self) -> int | None:
        """A thread can sum any part of a load of neighbouring columns by itself."""
        return 8 if self.codes.load_extent == self.columns_per_load else None

    @property
    def entries(self) -> tuple[tuple[int, float], ...]:
        return tuple(enumerate(self.values))

    @property
    def own_value(self) -> str:
        """The instructions by which a lane takes its entry of the table."""
        choices = "".join(
            f"setp.eq.u32 own, lane, {code}; "
            f"selp.f32 $0, 0f{struct.pack('>f', value).hex()}, $0, own; "
            for code, value in self.entries
        )
        start = "mov.u32 lane, %laneid; and.b32 lane, lane, 15; mov.b32 $0, 0;"
        return f"{{ .reg .u32 lane; .reg .pred own; {start} {choices}}}"

    @property
    def is_in_dot_order(self) -> bool:
        return self.codes.is_in_dot_order

    @property
    def always_scales_sums(self) -> bool:  # type: ignore[override]
        return isinstance(self.codes, Interleaved) and self.codes.depth == 1

    def reference(self) -> Tensor:
        codes = self.codes.reference().int()
        return torch.tensor(self.values, dtype=torch.float32, device=codes.device)[codes]

    def bound_in_groups(self, bind: Bind, group: int, in_bytes: bool) -> Codebook:
        return replace(self, codes=self.codes.bound_in_groups(bind, group, False))  # type: ignore[arg-type]

    def load(self, step: Tile) -> Tile:
        return self.codes.load(step)

    def _each_code(self, words: Tile, held: Tile, first: int = 0, stride: int = 1) -> Tile:
        """Every `stride`th code of each word, or its `held` value, along new dimensions of two."""
        if stride < self.codes.count:
            evens = self._each_code(words, held, first, 2 * stride)
            return ntl.join(evens, self._each_code(words, held, first + stride, 2 * stride))
        code = words >> self.codes.shifts[first]
        if held is None:
            return code
        return ntl.inline_asm_elementwise(_FROM_LANE, "=f,r,f", [code, held], ntl.float32, True, 1)

    def _shuffled(self, words: Tile, config: Any) -> Tile:
        # Triton loads the words in the tensor cores' layout only if all that meets them is loaded
        # too. Elsewhere a constant lets a lane find its value once, before any loop.
        is_for_dot = config.thread_columns == 1
        zeros = (words & 1) >> 1 if is_for_dot else ntl.zeros(words.shape, ntl.int32)
        held = ntl.inline_asm_elementwise(self.own_value, "=f,r", [zeros], ntl.float32, True, 1)
        return self._each_code(words, held)

    def _gathered(self, words: Tile) -> Tile:
        """For the interpreter, which has no lanes."""
        places, table = ntl.arange(0, 16), ntl.zeros((16,), ntl.float32)
        for entry in self.entries:
            table = ntl.where(places == entry[0], entry[1], table)
        codes = self._each_code(words, None) & 15
        return ntl.gather(table, ntl.reshape(codes, (codes.numel,)), 0)

    def _values(self, tile: Tile, config: Any) -> Tile:
        words = ntl.cast(tile, ntl.int32)
        values = self._shuffled(words, config) if config.has_ptx else self._gathered(words)
        return self.codes.in_column_order(values, config.tile_size)

    def affine(self, tile: Tile, step: Tile, config: Any, group: int, a: Tile, b: Tile) -> Tile:
        return in_groups(config, self._values(tile, config), group) * a + b

    def sums_by_run(self, tile: Tile, config: Any, x: Tile, run: int) -> tuple[Tile, Tile, Tile]:
        return sums_of(config, self._values(tile, config), x, run)


@dataclass(frozen=True, kw_only=True)
class Blockwise(Rescaled):
    """Each scale serves `block` elements of the weight, which may go on in the next row.

    The operands have a row for each `rows` rows of the weight. With a `table`, the scales are bytes
    that stand for `table[byte] * factors + offset`, with a factor for each `NESTED_BLOCK` of them.
    """

    block: int
    rows: int
    table: Any = None
    factors: Any = None
    offset: Any = None

    @classmethod
    def of(
        cls, codes: Codebook, shape: Any, block: int, reshape: Any, scales: Any, *nested: Any
    ) -> Blockwise:
        """From bitsandbytes' flat tensors. `nested` is the table, the factors and the offset."""
        n, k = shape
        rows = math.lcm(k, block * (NESTED_BLOCK if nested else 1)) // k
        rows = n if n % rows else rows
        counts = {"table": 1, "factors": n // rows, "offset": 1}
        others = {name: reshape(t, (count, -1)) for (name, count), t in zip(counts.items(), nested)}
        scales = reshape(scales, (n // rows, -1))
        return cls(codes, "mul", scales, 1, math.gcd(k, block), block=block, rows=rows, **others)

    @property
    def row_block(self) -> int:
        return self.rows

    @property
    def is_short(self) -> bool:
        return False

    def numbers(self) -> Tensor:
        scales, (n, k) = widen(self.operand), self.shape[-2:]
        if self.table is not None:
            entries = self.table.flatten()[self.operand.int()]
            factors = self.factors.repeat_interleave(NESTED_BLOCK, -1)[..., : scales.shape[-1]]
            scales = widen(entries) * factors + self.offset
        line = scales.flatten(-2).repeat_interleave(self.block // self.block_k, -1)
        return line[..., : n * k // self.block_k].unflatten(-1, (n, -1))

    def _bound_operands(self, bind: Bind, group: int) -> dict[str, Any]:
        *stack, n, k = self.shape

        def wrapped(operand: Tensor, elements: int) -> Any:
            """Each of its own serves `elements` of the weight's."""
            view = operand[..., None].expand(*stack, -1, -1, triton.cdiv(elements, group))
            layout = {"column_dims": 3, "columns": group, "is_streamed": False}
            return bind(view, **layout, wrapped=(n, k // group))

        bound = {"operand": wrapped(self.operand, self.block)}
        if self.table is not None:
            bound["factors"] = wrapped(self.factors, self.block * NESTED_BLOCK)
            bound["offset"] = wrapped(self.offset, n * k)
            bound["table"] = wrapped(self.table, triton.cdiv(n * k, NESTED_BLOCK))
        return bound

    def load_operand(self, step: Tile) -> Tile:
        if self.table is None:
            return self.operand[step]
        return self.operand[step], self.factors[step], self.offset[step]

    def decode_operand(self, stored: Tile, config: Any) -> Tile:
        if self.table is None:
            return ntl.cast(stored, ntl.float32)
        codes, factors, offset = stored
        # The experts of a stack have equal tables, so the first serves them all.
        return (
            ntl.load(self.table.source.data_ptr() + ntl.cast(codes, ntl.int32)) * factors + offset
        )
