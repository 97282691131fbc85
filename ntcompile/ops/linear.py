from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ntcompile.ops.activation import activate
from ntcompile.ops.base import Op, T, operator, widen
from ntcompile.ops.norm import normalise

MAX_ROWS = 32
MAX_WEIGHTS = 3


@operator("linear")
@dataclass(kw_only=True)
class Linear(Op[T]):
    """`x @ weight.T + bias` for each of up to three weights, where `x` has few rows.

    With `eps`, `x` is RMS-normalised first. With a `gate`, the two products become the one output
    `gate(first) * second`. A residual is added to a sole output.

    `preload_weights` promises that no kernel that may still be running writes to the weights.
    """

    x: T
    weights: list[T]
    biases: list[T | None]
    eps: float | None = None
    norm_weight: T | None = None
    norm_offset: float = 0.0
    gate: str | None = None
    residual: T | None = None
    preload_weights: bool = False

    def allocate(self: Linear[Tensor]) -> list[Tensor]:
        weights = self.weights[:1] if self.gate else self.weights
        return [weight.new_empty((self.x.shape[0], weight.shape[0])) for weight in weights]

    def reference(self: Linear[Tensor]) -> list[Tensor]:
        x = widen(self.x)
        if self.eps is not None:
            x = normalise(x, self.norm_weight, self.eps, self.norm_offset)
        outputs = [
            x @ widen(weight).T + (0 if bias is None else bias)
            for weight, bias in zip(self.weights, self.biases)
        ]
        if self.gate:
            outputs = [activate(outputs[0], self.gate) * outputs[1]]
        return outputs if self.residual is None else [outputs[0] + self.residual]
