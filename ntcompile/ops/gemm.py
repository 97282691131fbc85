"""A product made of parts. The kinds of each part are in `lowerings/gemm/`.

A part has a `reference` in PyTorch, and beside it the methods that a kernel inlines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import Op, T, operator, widen
from ntcompile.ops.parts import CompositeOp, Part, map_operands

# What the kernel for few rows takes.
MAX_ROWS = 32
MAX_PROJECTIONS = 4
MAX_RANK = 128
# Each further step rewrites the whole call, and lengthens its kernel.
MAX_EPILOGUE = 16
# With more rows, few inputs are zero in all of them.
MAX_SPARSE_ROWS = 8


class Prologue(Part[T]):
    """A function of each row of x. An operand is one row, or has the shape of x."""

    def as_op(self, x: Tensor) -> Op[Tensor]:
        """The same as an op of its own, whose first output the weights multiply."""
        raise NotImplementedError

    def further_outputs(self, results: list[Tensor]) -> list[Tensor]:
        """Those of that op's outputs which are the product's too."""
        return results[1:]

    def writing_to(self, outputs: list[Tensor]) -> Prologue[Any]:
        """This part with those further outputs among its operands."""
        return self

    def statistics(self, config: Any, x: Any) -> tuple[Any, Any]:
        """Kernel: two numbers that need a pass over a row before its product begins."""
        return 0.0, 0.0

    def apply(self, values: Any, step: Any, statistics: Any) -> tuple[Any, Any]:
        """Kernel: what the weights multiply, given one step's float32 tile, and terms to sum."""
        raise NotImplementedError

    def factor(self, config: Any, terms: Any) -> Any:
        """Kernel: a number that scales the row's products, given a tile of the summed terms."""
        raise NotImplementedError

    def store(self, config: Any, x: Any, statistics: Any, factor: Any) -> None:
        """Kernel: write the further outputs that need the factor."""


class Weight(Part[T]):
    """A way to store an (N, K) matrix, or a stack of them. The first operand is the largest.

    A row of an operand serves one row of the matrix, a block of them, or all.
    """

    @property
    def shape(self: Any) -> tuple[int, ...]:
        return tuple(self.operands[0].shape)

    @property
    def row_block(self) -> int:
        """The matrix can be cut between blocks of this many rows."""
        return 1

    def reference(self) -> Tensor:
        raise NotImplementedError

    def bound(self, bind: Callable[..., Any], config: Any) -> Weight[Any]:
        """This part as a kernel reads it. `bind` turns a view of an operand into its name."""
        return self.map(bind)

    def load(self, step: Any) -> Any:
        """Kernel: one step's tile as it is stored. This may run while earlier kernels do."""
        raise NotImplementedError

    def load_ahead(self, step: Any) -> Any:
        """Kernel: the pieces of that tile which are too narrow for Triton to pipeline."""
        return 0

    def load_rest(self, step: Any, ahead: Any) -> Any:
        """Kernel: `load`, given those pieces."""
        return self.load(step)

    def decode(self, tile: Any, step: Any, config: Any) -> Any:
        """Kernel: the values of a tile from `load`. Its last dimension runs along K."""
        raise NotImplementedError

    def in_stored_order(self, values: Any, config: Any) -> Any:
        """Kernel: a tile like the decoded one, with the columns of each load side by side."""
        return values


class Epilogue(Part[T]):
    """An elementwise step on a product. Its operands broadcast to the product's shape.

    In a projection, an operand may be a `LowRank`, and one may be another `Projection` of x.
    """

    def reference(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def apply(self, values: Any) -> Any:
        """Kernel: the same on a float32 tile. Here each operand is a float32 tile too."""
        raise NotImplementedError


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
class Projection(Part[T]):
    """`epilogue(x @ weight.T)`"""

    weight: Weight[T]
    epilogue: tuple[Epilogue[T], ...] = ()

    @property
    def inner(self) -> Projection[T] | None:
        """The projection that the epilogue reads, if any."""
        found: list[Any] = []
        map_operands(self.epilogue, found.append, Projection)
        return next((operand for operand in found if isinstance(operand, Projection)), None)

    def then(self, *epilogue: Epilogue[T]) -> Projection[T]:
        return Projection(self.weight, self.epilogue + epilogue)

    def reference(self: Projection[Tensor], x: Tensor) -> Tensor:
        def value(operand: Any) -> Tensor:
            if isinstance(operand, LowRank):
                return operand.reference()
            return operand.reference(x) if isinstance(operand, Projection) else operand

        product = x @ self.weight.reference().to(x.dtype).T
        return reference_of(map_operands(self.epilogue, value, (Projection, LowRank)), product)


@operator("dequantize")
@dataclass(kw_only=True)
class Dequantize(CompositeOp[T]):
    """The matrix that a weight stands for. A product of few rows reads the weight instead."""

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

    `dot_dtype` is the one in which eager multiplies, if that is not `dtype`.
    `preload_weights` promises that no kernel that may still be running writes to the weights.
    With `skips_zeros`, the weights that meet only zeros of x need not be read.
    """

    x: T
    prologue: Prologue[T] | None = None
    projections: tuple[Projection[T], ...]
    dtype: torch.dtype
    dot_dtype: torch.dtype | None = None
    preload_weights: bool = False
    skips_zeros: bool = False

    @property
    def weights(self) -> list[Weight[T]]:
        return [p.weight for outer in self.projections for p in (outer, outer.inner) if p]

    @property
    def has_adapter(self) -> bool:
        found: list[Any] = []
        map_operands(self.projections, found.append, LowRank)
        return any(isinstance(operand, LowRank) for operand in found)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.dot_dtype or self.dtype

    def allocate(self: Gemm[Tensor]) -> list[Tensor]:
        widths = (projection.weight.shape[0] for projection in self.projections)
        products = [self.x.new_empty((self.x.shape[0], n), dtype=self.dtype) for n in widths]
        if self.prologue is None:
            return products
        return products + self.prologue.further_outputs(self.prologue.as_op(self.x).allocate())

    def reference(self: Gemm[Tensor]) -> list[Tensor]:
        x, further = self.x, []
        if self.prologue is not None:
            results = self.prologue.as_op(x).reference()
            x, further = results[0], self.prologue.further_outputs(results)
        return [*(projection.reference(widen(x)) for projection in self.projections), *further]
