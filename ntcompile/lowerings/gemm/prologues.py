"""What a product may do to x first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, apply_norm_weight, inverse_rms
from ntcompile.ops import RmsNorm
from ntcompile.ops.gemm import Prologue


@dataclass(frozen=True, kw_only=True)
class RmsNormed(Prologue[Any]):
    weight: Any = None
    eps: float
    offset: float = 0.0
    dtype: torch.dtype

    def as_op(self, x: Tensor) -> RmsNorm[Tensor]:
        return RmsNorm(x=x, **vars(self), order=[0, 1])

    def apply(self, values: Tile, step: Tile) -> Tile:
        weight = None if self.weight is None else self.weight[step]
        return apply_norm_weight(values, weight, self.offset)

    def factor(self, squares: Tile, width: int) -> Tile:
        return inverse_rms(squares, width, self.eps, True)
