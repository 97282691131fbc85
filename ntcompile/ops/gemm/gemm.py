"""The ops that multiply by a weight, or write one out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.activation import GatedActivation
from ntcompile.ops.base import CompositeOp, operator, widen
from ntcompile.ops.gemm.epilogues import (
    Activate,
    Add,
    Clamp,
    Epilogue,
    LowRank,
    Multiply,
    reference_of,
)
from ntcompile.ops.gemm.prologues import Prologue
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import Part, T, leaves_of, map_operands

# The rows up to which our kernels are faster for any weight, and for any of 16 bits.
FEW_ROWS, FEW_16_BIT_ROWS = 32, 64
MAX_PROJECTIONS = 4
MAX_RANK = 128
# Each further step rewrites the whole call, and lengthens its kernel.
MAX_EPILOGUE = 16
# With more rows, few inputs are zero in all of them.
MAX_SPARSE_ROWS = 8


def most_rows(dtype: torch.dtype) -> int:
    """A matmul that is known to have more is left to Inductor."""
    return FEW_16_BIT_ROWS if dtype.itemsize == 2 else FEW_ROWS


@dataclass(frozen=True)
class Projection(Part[T]):
    """`epilogue(x @ weight.T)`"""

    weight: Weight[T]
    epilogue: tuple[Epilogue[T], ...] = ()

    @property
    def inner(self) -> Projection[T] | None:
        """The projection that the epilogue reads, if any."""
        return next(iter(leaves_of(self.epilogue, Projection)), None)

    def then(self, *epilogue: Epilogue[T]) -> Projection[T]:
        return Projection(self.weight, self.epilogue + epilogue)

    def reference(self: Projection[Tensor], x: Tensor) -> Tensor:
        def value(operand: Any) -> Tensor:
            if isinstance(operand, LowRank):
                return operand.reference()
            return operand.reference(x) if isinstance(operand, Projection) else operand

        sums = x @ self.weight.reference().to(x.dtype).T
        return reference_of(map_operands(self.epilogue, value, (Projection, LowRank)), sums)


def gated(op: GatedActivation[Any], gate: Projection[Any], up: Projection[Any]) -> Projection[Any]:
    """One projection for `op` of two."""
    if op.gate_max is not None:
        gate = gate.then(Clamp(None, op.gate_max))
    if (op.up_min, op.up_max) != (None, None):
        up = up.then(Clamp(op.up_min, op.up_max))
    if op.up_shift:
        up = up.then(Add(op.up_shift))
    return up.then(Multiply(gate.then(Activate(op.activation, op.slope))))


@operator("dequantize")
@dataclass(kw_only=True)
class Dequantize(CompositeOp[T]):
    """The matrix that a weight stands for. A matmul of few rows reads the weight instead."""

    weight: Weight[T]
    dtype: torch.dtype

    def allocate(self: Dequantize[Tensor]) -> list[Tensor]:
        return [self.operands[0].new_empty(self.weight.shape, dtype=self.dtype)]

    def reference(self: Dequantize[Tensor]) -> list[Tensor]:
        return [self.weight.reference()]


@operator("gemm")
@dataclass(kw_only=True)
class Gemm(CompositeOp[T]):
    """One output of `dtype` for each projection of `prologue(x)`, then the prologue's own.

    `dtypes` has one for each projection, if they differ.
    `rounding` applies to what the weights multiply, after the prologue.
    `dot_dtype` is the one in which eager multiplies, if that is not `dtype`.
    `preload_weights` promises that no kernel that may still be running writes to the weights.
    With `skips_zeros`, the weights that meet only zeros of x need not be read.
    """

    x: T
    prologue: Prologue[T] | None = None
    rounding: Rounding[T] | None = None
    projections: tuple[Projection[T], ...]
    dtype: torch.dtype
    dtypes: tuple[torch.dtype, ...] = ()
    dot_dtype: torch.dtype | None = None
    preload_weights: bool = False
    skips_zeros: bool = False

    @property
    def weights(self) -> list[Weight[T]]:
        return [p.weight for outer in self.projections for p in (outer, outer.inner) if p]

    @property
    def has_adapter(self) -> bool:
        return bool(leaves_of(self.projections, LowRank))

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.dot_dtype or self.dtype

    @property
    def output_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.dtypes or (self.dtype,) * len(self.projections)

    def allocate(self: Gemm[Tensor]) -> list[Tensor]:
        outputs = [
            self.x.new_empty((self.x.shape[0], projection.weight.shape[0]), dtype=dtype)
            for projection, dtype in zip(self.projections, self.output_dtypes)
        ]
        if self.prologue is None:
            return outputs
        return outputs + self.prologue.further_outputs(self.prologue.as_op(self.x).allocate())

    def reference(self: Gemm[Tensor]) -> list[Tensor]:
        x, further = self.x, []
        if self.prologue is not None:
            results = self.prologue.as_op(x).reference()
            x, further = results[0], self.prologue.further_outputs(results)
        if self.rounding is not None:
            x = self.rounding.reference(x)
        return [*(projection.reference(widen(x)) for projection in self.projections), *further]
