"""Weights that are stored in floating point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile
from ntcompile.ops.gemm import Weight


@dataclass(frozen=True)
class Dense(Weight[Any]):
    """Any strides: a weight that is stored as (K, N) is given transposed."""

    matrix: Any

    def reference(self) -> Tensor:
        return self.matrix

    def load(self, step: Tile) -> Tile:
        return self.matrix[step]

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        return tile


@dataclass(frozen=True)
class Rounded(Dense):
    """A weight that the graph rounds to 16 bits, as autocast does."""

    to_bfloat16: bool

    def reference(self) -> Tensor:
        return self.matrix.to(torch.bfloat16 if self.to_bfloat16 else torch.float16)

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        return ntl.cast(
            ntl.cast(tile, ntl.float32), ntl.bfloat16 if self.to_bfloat16 else ntl.float16
        )
