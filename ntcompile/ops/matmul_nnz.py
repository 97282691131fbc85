from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import T, operator, widen
from ntcompile.ops.gemm import Epilogue, reference_of
from ntcompile.ops.parts import CompositeOp


def count_columns(y: Tensor, counted: str) -> Tensor:
    if counted == "nothing":
        return y.new_zeros(y.shape[1], dtype=torch.int64)
    if counted == "nonzero":
        return (y != 0).sum(0)
    return ({"positive": y, "magnitude": y.abs()}[counted] > 0).sum(0)


@operator("matmul_nnz")
@dataclass(kw_only=True)
class MatmulNnz(CompositeOp[T]):
    """`y = epilogue(a @ b)`, and how many entries of each column of `y` count.

    An entry counts when it is "nonzero", "positive", or has a "magnitude" above zero, which NaN
    has not. Counting "nothing" shows what the count costs. If `squared`, `y` is rounded to the
    operands' dtype and then squared in `dtype`. `keep_unsquared` adds the value before that as a
    third output, for a backward pass.
    """

    a: T
    b: T
    epilogue: tuple[Epilogue[T], ...] = ()
    counted: str = "nonzero"
    squared: bool = False
    keep_unsquared: bool = False
    dtype: torch.dtype | None = None

    def allocate(self: MatmulNnz[Tensor]) -> list[Tensor]:
        y = self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.dtype)
        counts = y.new_empty(y.shape[1], dtype=torch.int64)
        return [y, counts, self.a.new_empty(y.shape)] if self.keep_unsquared else [y, counts]

    def reference(self: MatmulNnz[Tensor]) -> list[Tensor]:
        unsquared = reference_of(self.epilogue, widen(self.a) @ widen(self.b)).to(self.a.dtype)
        y = unsquared.to(torch.promote_types(self.a.dtype, self.dtype or self.a.dtype))
        y = y.square() if self.squared else y
        counts = count_columns(y, self.counted)
        return [y, counts, unsquared] if self.keep_unsquared else [y, counts]
