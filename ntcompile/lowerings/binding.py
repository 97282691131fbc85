"""Parts as a kernel sees them: each tensor is replaced by its name in the generated function."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops import Norm
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.gemm.epilogues import Epilogue, LowRank
from ntcompile.ops.gemm.gathered import GatheredLowRank
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.parts import map_operands
from ntcompile.runtime import Symbol

_ALL = slice(None)


@dataclass(frozen=True)
class Load:
    """An epilogue's operand, and the variable that its part reads.

    For a `LowRank`, the operand is its right factor.
    """

    operand: Symbol
    variable: Symbol
    has_rows: bool
    left: Symbol | None = None
    scale: float = 1.0
    # With these, that factor is a stack.
    ids: Symbol | None = None


@dataclass(frozen=True)
class BoundEpilogue:
    parts: tuple[Epilogue[Symbol], ...] = ()
    loads: tuple[Load, ...] = ()
    # The variable for an inner projection, and that projection's own epilogue.
    inner: Symbol | None = None
    inner_parts: tuple[Epilogue[Symbol], ...] = ()


class Binding:
    """The operands that parts add to one launch."""

    def __init__(self) -> None:
        self.tensors: dict[Symbol, Any] = {}

    def operand(self, tensor: Tensor | float, shape: str, role: str) -> Symbol:
        symbol = Symbol(f"{role}{len(self.tensors)}", shape)
        self.tensors[symbol] = tensor
        return symbol

    def norm(self, norm: Norm[Tensor] | None) -> Any:
        """Each operand becomes a row. One kernel serves every eps, and every dtype."""
        if norm is None:
            return None
        bound = norm.map(lambda row: self.operand(row[None], "_ _", "norm"))
        return replace(bound, eps=self.operand(norm.eps, "", "eps"), dtype=None)

    def epilogue(
        self,
        epilogue: tuple[Epilogue[Tensor], ...],
        width: int,
        shape: str = "m n",
        transposed: bool = False,
        rows: slice = _ALL,
    ) -> BoundEpilogue:
        """Each operand becomes a matrix of `width` columns, with one row or with all of `rows`."""
        height, columns = shape.split()
        loads: list[Load] = []
        inner: dict[str, Any] = {}

        def bind(operand: Any) -> Symbol:
            if isinstance(operand, Projection):
                inner["inner_parts"] = map_operands(operand.epilogue, bind, LowRank)
                return inner.setdefault("inner", Symbol(f"inner{len(self.tensors)}"))
            if isinstance(operand, LowRank):
                left = self.operand(operand.left[rows], f"{height} _", "left")
                ids, dims = None, [columns, "_"]
                if isinstance(operand, GatheredLowRank):
                    ids = self.operand(operand.ids[rows, None], f"{height} _", "ids")
                    dims = ["_", *dims]
                right = self.operand(operand.right, " ".join(dims), "right")
                variable = Symbol(f"{right.name}_values")
                loads.append(Load(right, variable, True, left, operand.scale, ids))
                return loads[-1].variable
            matrix = torch.atleast_2d(operand).expand(-1, width)
            matrix = matrix if len(matrix) == 1 else matrix[rows]
            dims = [height if (has_rows := len(matrix) != 1) else "_", columns]
            if transposed:
                matrix, dims = matrix.T, dims[::-1]
            symbol = self.operand(matrix, " ".join(dims), "operand")
            loads.append(Load(symbol, Symbol(f"{symbol.name}_values"), has_rows))
            return loads[-1].variable

        parts = map_operands(epilogue, bind, (Projection, LowRank))
        return BoundEpilogue(parts, tuple(loads), **inner)


def load_operands(epilogue: Any) -> None:
    for load in epilogue.loads:
        load.variable = f32(load.operand)


def apply_epilogue(epilogue: Any, values: Tile, inner_values: Tile = None) -> Tile:
    """The operands have been loaded. `inner_values` is the inner projection's sums."""
    if epilogue.inner is not None:
        for part in epilogue.inner_parts:
            inner_values = part.apply(inner_values)
        epilogue.inner = inner_values
    for part in epilogue.parts:
        values = part.apply(values)
    return values
