"""The config of the kernel for few rows: its tiles, and the call's parts bound to its operands."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.binding import Binding, BoundEpilogue
from ntcompile.lowerings.gemm.weight_tiles import Matrix, WeightConfig, bind_weights
from ntcompile.ops import Gemm
from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.gemm.prologues import Prologue
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import Symbol

_VARIABLES = ("acc", "inner_acc", "margins", "inner_margins", "terms", "statistics")


@dataclass(frozen=True, kw_only=True)
class FewRowsConfig(WeightConfig):
    block_m: int
    unroll: int = 1
    # The tiles of outputs that a program takes in turn. With several, each is one step.
    rounds: int = 1
    # Past the last column a norm may give any value, and so may a code of zero.
    masks_x: bool = False
    # The graph multiplies in float32. One chain on the tensor cores would have 4 times its error.
    sums_steps_apart: bool = False
    # The next kernel starts only after the sums. Sooner, its programs would crowd a few idle SMs.
    signals_late: bool = False
    # The call's parts, bound to the launch's operands.
    slices: tuple[ProjectionSlice, ...] = ()

    @property
    def has_one_slice(self) -> bool:
        return len(self.slices) == 1

    @property
    def is_batched(self) -> bool:
        """Whether each chunk is a matmul of its own on the tensor cores."""
        return self.chunks > 1 and not self.scales_sums

    @property
    def tile_shape(self) -> tuple[int, ...]:
        if self.block_m == 1:
            return self.block_n, self.chunks, self.block_k
        if self.is_batched:
            return self.chunks, self.block_n, self.block_k
        return self.tile_rows, self.block_k

    @property
    def x_shape(self) -> tuple[int, ...]:
        """Of a step's tile on the tensor cores."""
        return *self.tile_shape[:-2], self.block_m, self.block_k

    def columns_by_chunk(self, step: Tile) -> Tile:
        starts = (step * self.chunks + ntl.arange(0, self.chunks)) * self.block_k
        return starts[:, None] + ntl.arange(0, self.block_k)[None, :]

    def columns(self, step: Tile) -> Tile:
        columns = self.columns_by_chunk(step)
        if self.block_m == 1:
            return columns[None, :, :]
        return columns if self.chunks == 1 else columns[:, None, :]

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        if self.scales_sums and self.block_m > 1:
            return {"block_n": (16, 32, 64), "num_stages": (2, 3, 4, 5, 6)}
        if self.rounds > 1:
            return {"block_n": (2, 4, 8)}
        if self.block_m == 1:
            tiles = {"block_n": (1, 2, 4, 8, 16, 32), "block_k": (256, 512, 1024, 2048)}
            return {**tiles, "chunks": (1, 2, 4, 8), "num_warps": (2, 4, 8)}
        tiles = {"block_n": (16, 32, 64, 128), "block_k": (32, 64, 128, 256)}
        return {**tiles, "num_stages": (2, 3, 4, 5, 6)}


@dataclass(frozen=True)
class Rows:
    """One row of x, or all of them for the tensor cores, on their way through one projection."""

    x: Symbol
    prologue: Prologue[Symbol] | None
    epilogue: BoundEpilogue
    output: Symbol
    acc: Symbol
    inner_acc: Symbol
    margins: Symbol
    inner_margins: Symbol
    terms: Symbol
    statistics: Symbol


@dataclass(frozen=True)
class ProjectionSlice:
    """A projection, and the programs from `start` to `end` that compute it."""

    start: int
    end: int
    # The outputs of its last program, if that is not full.
    remainder: int
    weight: Weight[Matrix]
    inner_weight: Weight[Matrix] | None
    rows: tuple[Rows, ...]

    def has_this_program(self) -> Tile:
        return (ntl.program_id(0) >= self.start) & (ntl.program_id(0) < self.end)

    @property
    def has_operands(self) -> bool:
        return bool(self.rows[0].epilogue.loads)


def bind_slices(
    binding: Binding, config: FewRowsConfig, call: Gemm[Tensor], outputs: list[Tensor]
) -> tuple[ProjectionSlice, ...]:
    """The first operand is x, which every program reads, and so sets the grid."""
    is_by_row = config.block_m == 1
    parts = [slice(i, i + 1) for i in range(len(call.x))] if is_by_row else [slice(None)]
    height, further = "_" if is_by_row else "m", outputs[len(call.projections) :]
    prologue = call.prologue and call.prologue.writing_to(further)

    def bind_row(part: slice, operand: Tensor) -> Symbol:
        return binding.operand(operand[None] if operand.ndim == 1 else operand[part], "_ _", "norm")

    xs = [binding.operand(call.x[part], f"{height} K", "x") for part in parts]
    prologues: list[Any] = [prologue and prologue.map(partial(bind_row, part)) for part in parts]

    slices, end, per_program = [], 0, config.block_n * config.rounds
    for index, (projection, output) in enumerate(zip(call.projections, outputs)):
        width, rows = output.shape[1], []
        for part, x, bound in zip(parts, xs, prologues):
            epilogue = binding.epilogue(
                projection.epilogue, width, f"{height} N{index}", True, part
            )
            stored = binding.operand(output[part].T, f"N{index} {height}", "output")
            variables = (Symbol(f"{stored.name}_{name}") for name in _VARIABLES)
            rows.append(Rows(x, bound, epilogue, stored, *variables))
        start, end = end, end + triton.cdiv(width, per_program)
        remainder = width % per_program if config.scales_sums else 0
        weights = bind_weights(binding, config, projection)
        slices.append(ProjectionSlice(start, end, remainder, *weights, tuple(rows)))
    return tuple(slices)
