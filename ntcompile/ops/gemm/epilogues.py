"""What a matmul may do to its result, while that is still in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.ops.activation import activate
from ntcompile.ops.arithmetic import Tile, activated, clamped, tanh
from ntcompile.ops.base import widen
from ntcompile.ops.parts import Part, T


class Epilogue(Part[T]):
    """An elementwise step on a matmul. Its operands broadcast to the matmul's shape.

    In a projection, an operand may be a `LowRank`, and one may be another `Projection` of x.
    """

    def apply(self, values: Tile) -> Tile:
        """Kernel: the step on a float32 tile. Here each operand is a float32 tile too."""
        raise NotImplementedError

    def reference(self, values: Tensor) -> Tensor:
        """The same in PyTorch. Python's operators mean the same on tensors as on tiles."""
        return self.apply(values)


def reference_of(epilogue: tuple[Epilogue[Tensor], ...], values: Tensor) -> Tensor:
    for part in epilogue:
        values = part.reference(values)
    return values


@dataclass(frozen=True)
class LowRank(Part[T]):
    """`left @ right.T * scale`, computed where it is used."""

    left: T
    right: T
    scale: float

    def reference(self: LowRank[Tensor]) -> Tensor:
        return widen(self.left) @ widen(self.right).T * self.scale


@dataclass(frozen=True)
class Add(Epilogue[Any]):
    """A bias, a residual or a number."""

    addend: Any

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

    def apply(self, values: Tile) -> Tile:
        return values * self.factor


@dataclass(frozen=True)
class SigmoidGate(Epilogue[Any]):
    """Multiply by the sigmoid of `logits`."""

    logits: Any

    def reference(self, values: Tensor) -> Tensor:
        return values * widen(self.logits).sigmoid()

    def apply(self, values: Tile) -> Tile:
        return values / (1 + ntl.exp(-self.logits))


@dataclass(frozen=True)
class Tanh(Epilogue[Any]):
    def reference(self, values: Tensor) -> Tensor:
        return values.tanh()

    def apply(self, values: Tile) -> Tile:
        return tanh(values)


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
    def apply(self, values: Tile) -> Tile:
        return values * values
