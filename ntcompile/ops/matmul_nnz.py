"""A matmul, and counts of its entries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import CompositeOp, operator, widen
from ntcompile.ops.gemm.epilogues import Epilogue, reference_of
from ntcompile.ops.parts import Part, T


@dataclass(frozen=True)
class Count(Part[T]):
    """How many entries pass a test such as `abs(y) > threshold`, `per` "column", "row" or "all".

    The threshold is a number, or has one for each column. A NaN passes "!=", and a `negated` test
    of the other kinds. A row counts as often as its entry of `row_weights`, a bool or an integer.
    """

    comparison: str = "!="
    threshold: Any = 0.0
    absolute: bool = False
    negated: bool = False
    per: str = "column"
    row_weights: T | None = None

    def passes(self, tested: Any, threshold: Any) -> Any:
        """For tensors, or for tiles in a kernel. `tested` is already absolute, if it is to be."""
        if self.comparison == "!=":
            flags = tested != threshold
        elif self.comparison == ">":
            flags = tested > threshold
        elif self.comparison == ">=":
            flags = tested >= threshold
        elif self.comparison == "<":
            flags = tested < threshold
        else:
            flags = tested <= threshold
        return ~flags if self.negated else flags

    def reference(self: Count[Tensor], y: Tensor) -> Tensor:
        flags = self.passes(widen(y).abs() if self.absolute else widen(y), self.threshold)
        weighted = flags if self.row_weights is None else flags * self.row_weights[:, None]
        return weighted.sum()[None] if self.per == "all" else weighted.sum(int(self.per == "row"))


@operator("matmul_nnz")
@dataclass(kw_only=True)
class MatmulNnz(CompositeOp[T]):
    """`y = epilogue(a @ b)`, and then each of its `counts`.

    With steps `after_rounding`, that is rounded to the operands' dtype, and `y` is what they make
    of it in `dtype`. `keep_rounded` adds the value before them as a last output, for a backward.
    """

    a: T
    b: T
    epilogue: tuple[Epilogue[T], ...] = ()
    counts: tuple[Count[T], ...] = (Count(),)
    after_rounding: tuple[Epilogue[T], ...] = ()
    keep_rounded: bool = False
    dtype: torch.dtype | None = None

    def allocate(self: MatmulNnz[Tensor]) -> list[Tensor]:
        y = self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.dtype)
        lengths = {"row": y.shape[0], "column": y.shape[1], "all": 1}
        counts = (y.new_empty(lengths[count.per], dtype=torch.int64) for count in self.counts)
        return [y, *counts, self.a.new_empty(y.shape)] if self.keep_rounded else [y, *counts]

    def reference(self: MatmulNnz[Tensor]) -> list[Tensor]:
        kept = reference_of(self.epilogue, widen(self.a) @ widen(self.b)).to(self.a.dtype)
        y = reference_of(self.after_rounding, widen(kept))
        y = y.to(torch.promote_types(self.a.dtype, self.dtype or self.a.dtype))
        counts = (count.reference(y) for count in self.counts)
        return [y, *counts, kept] if self.keep_rounded else [y, *counts]
