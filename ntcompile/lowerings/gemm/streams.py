"""A product's parts, bound to the operands and the variables of the kernel for few rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.binding import Binding, BoundEpilogue
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.gemm.weight_tiles import Matrix, bind_weight
from ntcompile.ops import Gemm
from ntcompile.ops.arithmetic import Tile, dot, f32
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.prologues import Prologue
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import Symbol

_VARIABLES = ("acc", "inner_acc", "margins", "inner_margins", "terms", "statistics")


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
class Stream:
    """A projection, and the programs from `start` to `end` that compute it."""

    start: int
    end: int
    # The outputs of its last program, if that is not full.
    remainder: int
    weight: Weight[Matrix]
    inner_weight: Weight[Matrix] | None
    rows: tuple[Rows, ...]
    following: Stream | None

    def __iter__(self) -> Iterator[Stream]:
        return itertools.chain([self], self.following or ())

    @property
    def has_operands(self) -> bool:
        return bool(self.rows[0].epilogue.loads)


def real_outputs(config: SkinnyConfig, stream: Any, first: Tile = 0) -> Tile:
    """How many of this program's outputs from `first` on exist, or None if all do."""
    if not stream.remainder:
        return None
    is_last = ntl.program_id(0) == stream.end - 1
    return ntl.where(is_last, stream.remainder, config.block_n * config.rounds) - first


def load_epilogue(config: SkinnyConfig, rows: Any) -> None:
    """Before the sums, so that the epilogue does not wait for them."""
    for load in rows.epilogue.loads:
        if load.left is None:
            load.variable = f32(load.operand)
        elif config.block_m == 1:
            load.variable = ntl.sum(f32(load.operand) * f32(load.left), 1)[:, None] * load.scale
        else:
            load.variable = (
                dot(f32(load.operand), ntl.trans(f32(load.left)), None, False) * load.scale
            )


class _Binder(Binding):
    def __init__(self, config: SkinnyConfig, call: Gemm[Tensor], further: list[Tensor]) -> None:
        super().__init__()
        self.config, count = config, len(call.x)
        self.parts = (
            [slice(i, i + 1) for i in range(count)] if config.block_m == 1 else [slice(None)]
        )
        self.m = "_" if config.block_m == 1 else "m"
        self.xs = [self.operand(call.x[part], f"{self.m} K", "x") for part in self.parts]
        prologue = call.prologue and replace(call.prologue, output=next(iter(further), None))
        self.prologues: list[Any] = [
            prologue and self._prologue(prologue, part) for part in self.parts
        ]

    def _prologue(self, prologue: Prologue[Tensor], part: slice) -> Any:
        def bind(operand: Tensor) -> Symbol:
            return self.operand(
                operand[None] if operand.ndim == 1 else operand[part], "_ K", "prologue"
            )

        return prologue.map(bind)

    def stream(self, start: int, pairs: list[tuple[Projection[Tensor], Tensor]]) -> Stream:
        (projection, output), *rest = pairs
        columns, width, rows = f"N{len(rest)}", output.shape[1], []
        for part, x, prologue in zip(self.parts, self.xs, self.prologues):
            shape = f"{self.m} {columns}"
            epilogue = self.epilogue(projection.epilogue, width, shape, transposed=True, rows=part)
            stored = self.operand(output[part].T, f"{columns} {self.m}", "output")
            variables = (Symbol(f"{stored.name}_{name}") for name in _VARIABLES)
            rows.append(Rows(x, prologue, epilogue, stored, *variables))
        per_program = self.config.block_n * self.config.rounds
        end, inner = start + triton.cdiv(width, per_program), projection.inner
        return Stream(
            start,
            end,
            width % per_program if self.config.scales_sums else 0,
            bind_weight(self, self.config, projection.weight),
            None if inner is None else bind_weight(self, self.config, inner.weight),
            tuple(rows),
            self.stream(end, rest) if rest else None,
        )


def bind_streams(
    config: SkinnyConfig, call: Gemm[Tensor], outputs: list[Tensor]
) -> tuple[SkinnyConfig, dict[Symbol, Tensor]]:
    """The first operand is x, which every program reads, and so sets the grid."""
    binder = _Binder(config, call, outputs[len(call.projections) :])
    streams = binder.stream(0, list(zip(call.projections, outputs)))
    return replace(config, streams=streams), binder.tensors
