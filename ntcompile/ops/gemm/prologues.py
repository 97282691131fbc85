"""What a product may do to x first."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import (
    Tile,
    apply_norm_weight,
    f32,
    inverse_rms,
    mean_and_factor,
    rounded,
)
from ntcompile.ops.base import Op
from ntcompile.ops.norm import LayerNorm, RmsNorm, SandwichNorm
from ntcompile.ops.parts import Part, T


class Prologue(Part[T]):
    """A function of each row of x. An operand is one row, or has the shape of x."""

    def as_op(self, x: Tensor) -> Op[Tensor]:
        """The same as an op of its own, whose first output the weights multiply."""
        raise NotImplementedError

    def further_outputs(self, results: list[Tensor]) -> list[Tensor]:
        """Those of that op's outputs which are the product's too."""
        return results[1:]

    def writing_to(self, outputs: list[Tensor]) -> Prologue[Any]:
        """This part with those further outputs among its operands."""
        return self

    def statistics(self, config: Any, x: Any) -> tuple[Any, Any]:
        """Kernel: two numbers that need a pass over a row before its product begins."""
        return 0.0, 0.0

    def apply(self, values: Any, step: Any, statistics: Any) -> tuple[Any, Any]:
        """Kernel: what the weights multiply, given one step's float32 tile, and terms to sum."""
        raise NotImplementedError

    def factor(self, config: Any, terms: Any) -> Any:
        """Kernel: a number that scales the row's products, given a tile of the summed terms."""
        raise NotImplementedError

    def store(self, config: Any, x: Any, statistics: Any, factor: Any) -> None:
        """Kernel: write the further outputs that need the factor."""


def _weighted(values: Tile, weight: Tile, step: Tile, offset: float) -> Tile:
    return apply_norm_weight(values, None if weight is None else weight[step], offset)


@dataclass(frozen=True, kw_only=True)
class RmsNormed(Prologue[Any]):
    """Its factor is one number, so it can follow the product, and x is read once."""

    weight: Any = None
    eps: float
    offset: float = 0.0
    dtype: torch.dtype

    def as_op(self, x: Tensor) -> RmsNorm[Tensor]:
        return RmsNorm(x=x, **vars(self), order=[0, 1])

    def apply(self, values: Tile, step: Tile, statistics: Tile) -> tuple[Tile, Tile]:
        return _weighted(values, self.weight, step, self.offset), values * values

    def factor(self, config: Any, terms: Tile) -> Tile:
        return inverse_rms(terms, config.width, self.eps, True)


@dataclass(frozen=True, kw_only=True)
class LayerNormed(RmsNormed):
    bias: Any = None

    def as_op(self, x: Tensor) -> LayerNorm[Tensor]:
        return LayerNorm(x=x, **vars(self), order=[0, 1])

    def statistics(self, config: Any, x: Tile) -> tuple[Tile, Tile]:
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
        return mean_and_factor(rough_mean, ntl.sum(both, 0), config.width, self.eps)

    def apply(self, values: Tile, step: Tile, statistics: Tile) -> tuple[Tile, Tile]:
        mean, scale = statistics
        normed = _weighted((values - mean) * scale, self.weight, step, self.offset)
        return normed if self.bias is None else normed + f32(self.bias[step]), 0.0

    def factor(self, config: Any, terms: Tile) -> Tile:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class SandwichNormed(RmsNormed):
    """The norm of `residual + norm(x)`. That sum is the product's last output."""

    residual: Any
    first_weight: Any = None
    first_eps: float
    first_offset: float = 0.0
    first_dtype: torch.dtype
    total: Any = None

    def as_op(self, x: Tensor) -> SandwichNorm[Tensor]:
        fields = {name: field for name, field in vars(self).items() if name != "total"}
        return SandwichNorm(x=x, **fields, order=[0, 1])

    def writing_to(self, outputs: list[Tensor]) -> SandwichNormed:
        return replace(self, total=outputs[0])

    def statistics(self, config: Any, x: Tile) -> tuple[Tile, Tile]:
        squares = ntl.zeros((config.chunks, config.block_k), ntl.float32)
        for step in range(config.steps):
            values = f32(x[step])
            squares += values * values
        return 0.0, inverse_rms(squares, config.width, self.first_eps, True)

    def apply(self, values: Tile, step: Tile, statistics: Tile) -> tuple[Tile, Tile]:
        _, scale = statistics
        branch = _weighted(values * scale, self.first_weight, step, self.first_offset)
        total = rounded(branch + f32(self.residual[step]), self.total)
        if ntl.program_id(0) == 0:
            self.total[step] = total
        return _weighted(f32(total), self.weight, step, self.offset), f32(total) * f32(total)


@dataclass(frozen=True, kw_only=True)
class Shared(Prologue[Any]):
    """A norm that others read too. Its result is the product's last output."""

    norm: RmsNormed
    normed: Any = None

    def as_op(self, x: Tensor) -> RmsNorm[Tensor]:
        return self.norm.as_op(x)

    def further_outputs(self, results: list[Tensor]) -> list[Tensor]:
        return results

    def writing_to(self, outputs: list[Tensor]) -> Shared:
        return replace(self, normed=outputs[0])

    def statistics(self, config: Any, x: Tile) -> tuple[Tile, Tile]:
        return self.norm.statistics(config, x)

    def apply(self, values: Tile, step: Tile, statistics: Tile) -> tuple[Tile, Tile]:
        return self.norm.apply(values, step, statistics)

    def factor(self, config: Any, terms: Tile) -> Tile:
        return self.norm.factor(config, terms)

    def store(self, config: Any, x: Tile, statistics: Tile, factor: Tile) -> None:
        if ntl.program_id(0) == 0:
            for step in range(config.steps):
                values, _ = self.norm.apply(f32(x[step]), step, statistics)
                self.normed[step] = values * factor
