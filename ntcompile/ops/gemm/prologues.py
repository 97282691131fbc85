"""The norm that a matmul applies to x first. Its kernel sees a row in steps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl

from ntcompile.ops.arithmetic import Tile, f32, rounded
from ntcompile.ops.norm import Norm, Normalize, Scale, StoredNorm, scaled_tile
from ntcompile.ops.parts import Part, T

_SHARED_FIELDS = ("norm", "first", "residual", "scale", "siblings", "addend", "last_scale")


@dataclass(frozen=True, kw_only=True)
class Prologue(Part[T]):
    """The fields of a `Normalize`, whose further outputs are the matmul's last ones.

    Its first output is among them if it `is_shared`. With a residual it is an RMSNorm, and has no
    addend. Without an addend it has no `last_scale`.
    """

    norm: Norm[T]
    first: Norm[T] | None = None
    residual: T | None = None
    scale: Scale[T] | None = None
    siblings: tuple[Norm[T], ...] = ()
    addend: T | None = None
    last_scale: Scale[T] | None = None
    is_shared: bool = False
    # In a kernel, those outputs.
    total: Any = None
    stored: tuple[StoredNorm[Any], ...] = ()

    def as_op(self, x: T) -> Normalize[T]:
        return Normalize(
            x=x, **{name: getattr(self, name) for name in _SHARED_FIELDS}, order=(0, 1)
        )

    @classmethod
    def of(cls, op: Normalize[T], is_shared: bool) -> Prologue[T]:
        return cls(**{name: getattr(op, name) for name in _SHARED_FIELDS}, is_shared=is_shared)

    def further_outputs(self, results: list[Any]) -> list[Any]:
        """Those of that op's outputs which are the matmul's too."""
        return results if self.is_shared else results[1:]

    def writing_to(self, further: list[T]) -> Prologue[T]:
        outputs = list(further)
        total = None if self.residual is None else outputs.pop(self.is_shared)
        norms = self.further_outputs([self.norm, *self.siblings])
        return replace(
            self, siblings=(), total=total, stored=tuple(map(StoredNorm, norms, outputs))
        )

    @property
    def is_factor_last(self) -> bool:
        """An RMSNorm's factor is one number, so it can follow the matmul, and x is read once."""
        return not self.norm.centred and self.addend is None

    @property
    def has_only_a_weight(self) -> bool:
        """Whether it is one RMSNorm, with a weight and nothing else, that only the matmul reads."""
        has_more = self.is_shared or self.norm.scale or len(self.operands) > 1
        return (
            self.is_factor_last and self.norm.weight is not None and not (has_more or self.siblings)
        )

    def statistics(self, config: Any, x: Tile) -> tuple[Tile, Tile]:
        """Kernel: the mean and the factor that need a pass over a row before its matmul begins."""
        if self.norm.centred:
            return self._mean_and_factor(config, x)
        norm = self.first if self.is_factor_last else self.norm
        if norm is None:
            return 0.0, 0.0
        squares = ntl.zeros((config.chunks, config.block_k), ntl.float32)
        for step in range(config.steps):
            values = f32(x[step])
            squares += values * values
        return 0.0, norm.factor(squares, config.width, None)

    def _mean_and_factor(self, config: Any, x: Tile) -> tuple[Tile, Tile]:
        sums = ntl.zeros((config.chunks, config.block_k), ntl.float32)
        for step in range(config.steps):
            sums += f32(x[step])
        rough_mean = ntl.sum(sums) / config.width
        places = ntl.arange(0, config.chunks)[:, None] * config.block_k
        places += ntl.arange(0, config.block_k)[None, :]
        offsets = ntl.zeros((config.chunks, config.block_k), ntl.float32)
        squares = offsets
        for step in range(config.steps):
            inside = places < config.width - step * config.chunks * config.block_k
            centred = ntl.where(inside, f32(x[step]) - rough_mean, 0.0)
            offsets += centred
            squares += centred * centred
        both = ntl.reshape(ntl.join(offsets, squares), (config.chunks * config.block_k, 2))
        return self.norm.mean_and_factor(rough_mean, ntl.sum(both, 0), config.width)

    def _summed(self: Prologue[Tile], values: Tile, step: Tile, statistics: Tile) -> Tile:
        if self.residual is None:
            return values
        if self.first is not None:
            values = self.first.weighted(values * statistics[1], step)
        values = scaled_tile(values + f32(self.residual[step]), self.scale)
        return f32(rounded(values, self.total))

    def _normed(
        self: Prologue[Tile], norm: Norm[Tile], values: Tile, step: Tile, statistics: Tile
    ) -> Tile:
        """All but a factor that comes last."""
        if self.is_factor_last:
            return norm.weighted(values, step)
        mean, factor = statistics
        values = norm.weighted((values - mean) * factor, step)
        values = values if self.addend is None else values + f32(self.addend[step])
        return scaled_tile(values, self.last_scale)

    def apply(self, values: Tile, step: Tile, statistics: Tile) -> tuple[Tile, Tile]:
        """Kernel: what the weights multiply, given one step's float32 tile, and squares to sum."""
        values = self._summed(values, step, statistics)
        if self.total is not None and ntl.program_id(0) == 0:
            self.total[step] = values
        squares = values * values if self.is_factor_last else 0.0
        return self._normed(self.norm, values, step, statistics), squares

    def factor(self, config: Any, squares: Tile) -> Tile:
        """Kernel: what multiplies the matmul's sums."""
        return self.norm.factor(squares, config.width, None) if self.is_factor_last else 1.0

    def store(self, config: Any, x: Tile, statistics: Tile, factor: Tile) -> None:
        """Kernel: write the norms that others read."""
        if self.stored and ntl.program_id(0) == 0:
            for step in range(config.steps):
                values = self._summed(f32(x[step]), step, statistics)
                for each in self.stored:
                    each.output[step] = self._normed(each.norm, values, step, statistics) * factor
