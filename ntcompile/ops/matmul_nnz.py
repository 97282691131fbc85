from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import Op, T, operator, widen


def count_columns(y: Tensor, counted: str) -> Tensor:
    if counted == "nothing":
        return y.new_zeros(y.shape[1], dtype=torch.int64)
    if counted == "nonzero":
        return (y != 0).sum(0)
    return ({"positive": y, "magnitude": y.abs()}[counted] > 0).sum(0)


@operator("matmul_nnz")
@dataclass(kw_only=True)
class MatmulNnz(Op[T]):
    """`y = activation(a @ b + bias)`, and how many entries of each column of `y` count.

    The activation is None, "relu" or "relu_squared". An entry counts when it is "nonzero",
    "positive", or has a "magnitude" above zero, which NaN has not. Counting "nothing" shows what
    the count costs. `keep_relu` adds the value before squaring as a third output, for a backward
    pass. `dtype` is a wider type to square in.
    """

    a: T
    b: T
    bias: T | None = None
    activation: str | None = None
    counted: str = "nonzero"
    keep_relu: bool = False
    dtype: torch.dtype | None = None

    def allocate(self: MatmulNnz[Tensor]) -> list[Tensor]:
        y = self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.dtype)
        counts = y.new_empty(y.shape[1], dtype=torch.int64)
        return [y, counts, self.a.new_empty(y.shape)] if self.keep_relu else [y, counts]

    def reference(self: MatmulNnz[Tensor]) -> list[Tensor]:
        product = widen(self.a) @ widen(self.b)
        if self.bias is not None:
            product = product + self.bias
        rectified = (product.relu() if self.activation else product).to(self.a.dtype)
        y = rectified.to(torch.promote_types(self.a.dtype, self.dtype or self.a.dtype))
        y = y.square() if self.activation == "relu_squared" else y
        counts = count_columns(y, self.counted)
        return [y, counts, rectified] if self.keep_relu else [y, counts]
