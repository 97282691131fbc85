"""The norm that a matmul applies to x first. Its kernel sees a row in steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.ops.arithmetic import Tile, f32, rounded
from ntcompile.ops.norm import Norm, Normalize
from ntcompile.ops.parts import Part, T


@dataclass(frozen=True, kw_only=True)
class Prologue(Part[T]):
    """The fields of a `Normalize`. An operand is one row, or has the shape of x.

    In a sandwich, the sum is the matmul's last output. So is the norm, if it `is_shared`.
    """

    norm: Norm[T]
    first: Norm[T] | None = None
    residual: T | None = None
    is_shared: bool = False
    # In a kernel, that last output.
    output: Any = None

    def as_op(self, x: T) -> Normalize[T]:
        return Normalize(
            x=x, residual=self.residual, norm=self.norm, first=self.first, order=(0, 1)
        )

    def further_outputs(self, results: list[Tensor]) -> list[Tensor]:
        """Those of that op's outputs which are the matmul's too."""
        return results if self.is_shared else results[1:]

    def statistics(self, config: Any, x: Tile) -> tuple[Tile, Tile]:
        """Kernel: the mean and the factor that need a pass over a row before its matmul begins."""
        if self.norm.centred:
            return self._mean_and_factor(config, x)
        if self.first is None:
            return 0.0, 0.0
        squares = ntl.zeros((config.chunks, config.block_k), ntl.float32)
        for step in range(config.steps):
            values = f32(x[step])
            squares += values * values
        return 0.0, self.first.factor(squares, config.width, None)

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

    def apply(
        self: Prologue[Tile], values: Tile, step: Tile, statistics: Tile
    ) -> tuple[Tile, Tile]:
        """Kernel: what the weights multiply, given one step's float32 tile, and squares to sum."""
        mean, scale = statistics
        if self.norm.centred:
            return self.norm.weighted((values - mean) * scale, step), 0.0
        if self.first is not None and self.residual is not None:
            branch = self.first.weighted(values * scale, step)
            total = rounded(branch + f32(self.residual[step]), self.output)
            if ntl.program_id(0) == 0:
                self.output[step] = total
            values = f32(total)
        return self.norm.weighted(values, step), values * values

    def factor(self, config: Any, squares: Tile) -> Tile:
        """Kernel: an RMSNorm's is one number, so it can follow the matmul, and x is read once."""
        return 1.0 if self.norm.centred else self.norm.factor(squares, config.width, None)

    def store(self, config: Any, x: Tile, statistics: Tile, factor: Tile) -> None:
        """Kernel: write a shared norm."""
        if self.is_shared and ntl.program_id(0) == 0:
            for step in range(config.steps):
                values, _ = self.apply(f32(x[step]), step, statistics)
                self.output[step] = values * factor
