from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.ops.base import Op, empty_in_order, operator, widen
from ntcompile.ops.parts import T


def activate(x: Tensor, activation: str, slope: float = 1.0) -> Tensor:
    if activation == "relu":
        return x.relu()
    if activation == "silu":
        return x * torch.sigmoid(slope * x)
    return F.gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])


@operator("gated_activation")
@dataclass(kw_only=True)
class GatedActivation(Op[T]):
    """`activation(min(gate, gate_max)) * (clamp(up, up_min, up_max) + up_shift)`.

    The activation is "silu", which is `x * sigmoid(slope * x)`, "gelu" or "gelu_tanh".
    """

    gate: T
    up: T
    activation: str = "silu"
    slope: float = 1.0
    gate_max: float | None = None
    up_min: float | None = None
    up_max: float | None = None
    up_shift: float = 0.0
    dtype: torch.dtype
    order: list[int]

    def allocate(self: GatedActivation[Tensor]) -> list[Tensor]:
        return [empty_in_order(self.gate, self.gate.shape, self.order, self.dtype)]

    def reference(self: GatedActivation[Tensor]) -> list[Tensor]:
        gate, up = widen(self.gate), widen(self.up)
        if self.gate_max is not None:
            gate = gate.clamp(max=self.gate_max)
        if self.up_min is not None or self.up_max is not None:
            up = up.clamp(self.up_min, self.up_max)
        return [activate(gate, self.activation, self.slope) * (up + self.up_shift)]
