from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .base import Op, T, operator, widen
from .gate import activate


@operator("gated_matmul")
@dataclass(kw_only=True)
class GatedMatmul(Op[T]):
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`, where `x` has many rows."""

    x: T
    gate_weight: T
    up_weight: T
    activation: str

    def allocate(self: GatedMatmul[Tensor]) -> list[Tensor]:
        return [self.x.new_empty((self.x.shape[0], self.gate_weight.shape[0]))]

    def reference(self: GatedMatmul[Tensor]) -> list[Tensor]:
        gate, up = (widen(self.x) @ widen(w).T for w in (self.gate_weight, self.up_weight))
        return [activate(gate, self.activation) * up]
