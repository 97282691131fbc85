from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import Op, empty_in_order, operator, widen
from ntcompile.ops.parts import T

# A program holds whole rows.
MAX_WIDTH = 1 << 14


def _split(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved_in: bool, interleaved_out: bool
) -> Tensor:
    first, second = _split(widen(x), interleaved_in)
    (first_cos, second_cos), (first_sin, second_sin) = (
        _split(table, interleaved_out) if table.shape[-1] == x.shape[-1] else (table, table)
        for table in (widen(cos), widen(sin))
    )
    rotated = (first * first_cos - second * first_sin, second * second_cos + first * second_sin)
    return torch.stack(rotated, -1).flatten(-2) if interleaved_out else torch.cat(rotated, -1)


@operator("rope")
@dataclass(kw_only=True)
class Rope(Op[T]):
    """Rotate the pairs `(a, b)` of one or two inputs to `(a cos - b sin, b cos + a sin)`.

    A pair is two neighbours of the last dimension when interleaved, else one element of each half.
    The tables broadcast against the inputs, and hold one entry for each pair or for each element
    of the output. `orders` is the outputs' memory orders, one after the other.
    """

    inputs: list[T]
    cos: T
    sin: T
    interleaved_in: bool = False
    interleaved_out: bool = False
    dtype: torch.dtype
    orders: list[int]

    def allocate(self: Rope[Tensor]) -> list[Tensor]:
        return [
            empty_in_order(x, x.shape, self.orders[i * x.ndim : (i + 1) * x.ndim], self.dtype)
            for i, x in enumerate(self.inputs)
        ]

    def reference(self: Rope[Tensor]) -> list[Tensor]:
        return [
            rotate(x, self.cos, self.sin, self.interleaved_in, self.interleaved_out)
            for x in self.inputs
        ]
