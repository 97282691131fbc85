from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import INFINITY, Tile, f32
from ntcompile.ops.base import CompositeOp, Op, empty_in_order, operator, widen
from ntcompile.ops.parts import Part, T

# A program holds whole rows, unless it computes one RMSNorm alone.
MAX_WHOLE_ROW = 1 << 14
# The backward holds several. It adds the gradients of as many uses as q, k and v are.
MAX_BACKWARD_ROW, MAX_OUTPUT_GRADS = 1 << 13, 3


@dataclass(frozen=True, kw_only=True)
class Norm(Part[T]):
    """`x * rsqrt(mean(x ** 2) + eps) * (weight + offset) + bias` over the last dimension.

    If it is `centred`, x is first less its mean: a LayerNorm. The one float32 element of a
    `dynamic_eps` takes the place of `eps`. The graph holds the result in `dtype`.
    """

    eps: float
    dynamic_eps: T | None = None
    weight: T | None = None
    offset: float = 0.0
    bias: T | None = None
    centred: bool = False
    dtype: torch.dtype = torch.float32

    def rstd(self: Norm[Tensor], x: Tensor) -> Tensor:
        eps = self.eps if self.dynamic_eps is None else self.dynamic_eps
        return torch.rsqrt(widen(x).square().mean(-1, keepdim=True) + eps)

    def reference(self: Norm[Tensor], x: Tensor) -> Tensor:
        x = widen(x)
        if self.centred:  # Unlike `mean`, this is exact for a constant row.
            x = x - torch.var_mean(x, -1, correction=0, keepdim=True)[1]
        x = x * self.rstd(x)
        x = x if self.weight is None else x * (widen(self.weight) + self.offset)
        return x if self.bias is None else x + self.bias

    def _eps(self: Norm[Tile]) -> Tile:
        return (
            self.eps if self.dynamic_eps is None else ntl.load(self.dynamic_eps.source.data_ptr())
        )

    def factor(self, squares: Tile, width: int, axis: int | None) -> Tile:
        """Kernel: `rstd`, from squares that add up to a row's along `axis`."""
        return ntl.rsqrt(ntl.sum(squares, axis) / width + self._eps())

    def mean_and_factor(self, rough_mean: Tile, totals: Tile, width: int) -> tuple[Tile, Tile]:
        """Kernel: from the sums of `x - rough_mean` and of its squares, side by side.

        The first corrects the mean's rounding, which a small eps would magnify in a constant row.
        """
        error, square = ntl.split(totals / width)
        variance = ntl.where(square < INFINITY, ntl.abs(square - error * error), square)
        return rough_mean + error, ntl.rsqrt(variance + self._eps())

    def weighted(self: Norm[Tile], values: Tile, step: Tile = None) -> Tile:
        """Kernel: apply the weight and the bias, or one step's part of them."""
        if self.weight is not None:
            weights = f32(self.weight if step is None else self.weight[step])
            values *= weights + self.offset if self.offset else weights
        if self.bias is not None:
            values += f32(self.bias if step is None else self.bias[step])
        return values

    def apply(self, values: Tile, width: int) -> tuple[Tile, Tile]:
        """Kernel: the norm of a float32 tile of whole rows, and their factors."""
        if self.centred:
            inside = ntl.arange(0, values.shape[1])[None, :] < width
            rough_mean = ntl.sum(values, 1)[:, None] / width
            offsets = ntl.where(inside, values - rough_mean, 0.0)
            totals = ntl.sum(ntl.join(offsets, offsets * offsets), 1, keep_dims=True)
            mean, factor = self.mean_and_factor(rough_mean, totals, width)
            values -= mean
        else:
            factor = self.factor(values * values, width, 1)[:, None]
        return self.weighted(values * factor), factor


@operator("norm")
@dataclass(kw_only=True)
class Normalize(CompositeOp[T]):
    """`norm(x)`. With a residual it is `norm(x + residual)`, and the sum is the second output.

    In a sandwich, x goes through a `first` norm before the sum. With `keep_rstd`, a last output
    holds each row's `rstd` in float32, for a backward pass.
    """

    x: T
    residual: T | None = None
    norm: Norm[T]
    first: Norm[T] | None = None
    keep_rstd: bool = False
    order: Sequence[int]

    @property
    def is_plain(self) -> bool:
        """Whether it is one RMSNorm, with a constant eps."""
        return not (self.norm.centred or self.first) and self.norm.dynamic_eps is None

    def _sum_dtype(self: Normalize[Tensor], residual: Tensor) -> torch.dtype:
        return torch.promote_types((self.first or self.x).dtype, residual.dtype)

    def allocate(self: Normalize[Tensor]) -> list[Tensor]:
        layouts: list[tuple[Any, torch.dtype]] = [(self.x.shape, self.norm.dtype)]
        if self.residual is not None:
            layouts.append((self.x.shape, self._sum_dtype(self.residual)))
        if self.keep_rstd:
            layouts.append(([*self.x.shape[:-1], 1], torch.float32))
        return [empty_in_order(self.x, shape, self.order, dtype) for shape, dtype in layouts]

    def reference(self: Normalize[Tensor]) -> list[Tensor]:
        x, further = self.x if self.first is None else self.first.reference(self.x), []
        if self.residual is not None:
            further.append(x := (x + self.residual).to(self._sum_dtype(self.residual)))
        if self.keep_rstd:
            further.append(self.norm.rstd(x))
        return [self.norm.reference(x), *further]


@operator("rms_norm_backward")
@dataclass(kw_only=True)
class RmsNormBackward(Op[T]):
    """The gradients of an RMSNorm's `x` and `weight`, from the sum of `output_grads`.

    `residual_grad` is added to the first.
    """

    x: T
    weight: T
    output_grads: list[T]
    residual_grad: T | None = None
    eps: float
    dtype: torch.dtype
    weight_dtype: torch.dtype
    order: list[int]

    def allocate(self: RmsNormBackward[Tensor]) -> list[Tensor]:
        x_grad = empty_in_order(self.x, self.x.shape, self.order, self.dtype)
        return [x_grad, x_grad.new_empty(self.weight.shape, dtype=self.weight_dtype)]

    def reference(self: RmsNormBackward[Tensor]) -> list[Tensor]:
        x, grad = widen(self.x), torch.stack(list(map(widen, self.output_grads))).sum(0)
        factor = Norm(eps=self.eps).rstd(x)
        normed, scaled = x * factor, grad * self.weight
        x_grad = factor * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        x_grad = x_grad if self.residual_grad is None else x_grad + self.residual_grad
        return [x_grad, (grad * normed).sum_to_size(self.weight.shape)]
