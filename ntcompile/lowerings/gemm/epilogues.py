"""What a product may do to its result, while that is still in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, activated, clamped
from ntcompile.ops.activation import GatedActivation, activate
from ntcompile.ops.base import widen
from ntcompile.ops.gemm import Epilogue, Projection


@dataclass(frozen=True)
class Add(Epilogue[Any]):
    """A bias, a residual or a number."""

    addend: Any

    def reference(self, values: Tensor) -> Tensor:
        return values + self.addend

    def apply(self, values: Tile) -> Tile:
        return values + self.addend


@dataclass(frozen=True)
class AddScaled(Epilogue[Any]):
    """An adapter's bias."""

    addend: Any
    scale: float

    def reference(self, values: Tensor) -> Tensor:
        return values + widen(self.addend) * self.scale

    def apply(self, values: Tile) -> Tile:
        return values + self.addend * self.scale


@dataclass(frozen=True)
class Multiply(Epilogue[Any]):
    """By a gate, a scale or a number."""

    factor: Any

    def reference(self, values: Tensor) -> Tensor:
        return values * self.factor

    def apply(self, values: Tile) -> Tile:
        return values * self.factor


@dataclass(frozen=True)
class Activate(Epilogue[Any]):
    activation: str
    slope: float = 1.0

    def reference(self, values: Tensor) -> Tensor:
        return activate(values, self.activation, self.slope)

    def apply(self, values: Tile) -> Tile:
        return activated(values, self.activation, self.slope)


@dataclass(frozen=True)
class Clamp(Epilogue[Any]):
    low: float | None
    high: float | None

    def reference(self, values: Tensor) -> Tensor:
        return values.clamp(self.low, self.high)

    def apply(self, values: Tile) -> Tile:
        return clamped(values, self.low, self.high)


@dataclass(frozen=True)
class Square(Epilogue[Any]):
    def reference(self, values: Tensor) -> Tensor:
        return values.square()

    def apply(self, values: Tile) -> Tile:
        return values * values


def gated(op: GatedActivation[Any], gate: Projection[Any], up: Projection[Any]) -> Projection[Any]:
    """One projection for `op` of two."""
    if op.gate_max is not None:
        gate = gate.then(Clamp(None, op.gate_max))
    if (op.up_min, op.up_max) != (None, None):
        up = up.then(Clamp(op.up_min, op.up_max))
    if op.up_shift:
        up = up.then(Add(op.up_shift))
    return up.then(Multiply(gate.then(Activate(op.activation, op.slope))))
