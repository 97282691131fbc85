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


def _only_element(operand: Tile) -> Tile:
    return f32(ntl.load(operand.source.data_ptr()))


@dataclass(frozen=True)
class Scale(Part[T]):
    """A number, or else the one element of a tensor."""

    number: float = 1.0
    element: T | None = None


def scaled(x: Tensor, scale: Scale[Tensor] | None) -> Tensor:
    return x if scale is None else x * (scale.number if scale.element is None else scale.element)


def scaled_tile(values: Tile, scale: Scale[Tile] | None) -> Tile:
    if scale is None:
        return values
    return values * (scale.number if scale.element is None else _only_element(scale.element))


@dataclass(frozen=True, kw_only=True)
class Norm(Part[T]):
    """`x * rsqrt(mean(x ** 2) + eps) * (weight + offset) + bias` over the last dimension.

    If it is `centred`, x is first less its mean: a LayerNorm. The one float32 element of a
    `dynamic_eps` takes the place of `eps`. The graph holds the result, times `scale`, in `dtype`.
    """

    eps: float
    dynamic_eps: T | None = None
    weight: T | None = None
    offset: float = 0.0
    bias: T | None = None
    centred: bool = False
    scale: Scale[T] | None = None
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
        return scaled(x if self.bias is None else x + self.bias, self.scale)

    def _eps(self: Norm[Tile]) -> Tile:
        return self.eps if self.dynamic_eps is None else _only_element(self.dynamic_eps)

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

    def weighted_by(self, values: Tile, weights: Tile) -> Tile:
        return values * (f32(weights) + self.offset if self.offset else f32(weights))

    def weighted(self: Norm[Tile], values: Tile, step: Tile = None) -> Tile:
        """Kernel: apply the weight, the bias and the scale, or one step's part of them."""
        if self.weight is not None:
            values = self.weighted_by(values, self.weight if step is None else self.weight[step])
        if self.bias is not None:
            values += f32(self.bias if step is None else self.bias[step])
        return scaled_tile(values, self.scale)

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


@dataclass(frozen=True)
class StoredNorm(Part[T]):
    """In a kernel, a norm and the output that it is written to."""

    norm: Norm[T]
    output: T


@operator("norm")
@dataclass(kw_only=True)
class Normalize(CompositeOp[T]):
    """`(norm(x) + addend) * last_scale`. With a residual, x is this sum, the second output:

        (first(x) + residual_norm(residual)) * scale

    The `siblings` are further outputs: norms of the sum that differ from `norm` only in their
    weights and scales. With `keep_rstd`, a last output holds each row's `rstd` in float32, for a
    backward pass.
    """

    x: T
    residual: T | None = None
    norm: Norm[T]
    first: Norm[T] | None = None
    residual_norm: Norm[T] | None = None
    scale: Scale[T] | None = None
    siblings: tuple[Norm[T], ...] = ()
    addend: T | None = None
    last_scale: Scale[T] | None = None
    keep_rstd: bool = False
    order: Sequence[int]

    @property
    def is_one_rms_norm(self) -> bool:
        others = (self.first, self.residual_norm, self.siblings)
        scales = (self.scale, self.norm.scale, self.last_scale)
        return not (self.norm.centred or any(others) or any(scales)) and self.addend is None

    @property
    def is_plain(self) -> bool:
        """Whether it is one RMSNorm, with a constant eps."""
        return self.is_one_rms_norm and self.norm.dynamic_eps is None

    def _sum_dtype(self: Normalize[Tensor], residual: Tensor) -> torch.dtype:
        terms = (self.first or self.x, self.residual_norm or residual)
        return torch.promote_types(*(term.dtype for term in terms))

    def allocate(self: Normalize[Tensor]) -> list[Tensor]:
        layouts: list[tuple[Any, torch.dtype]] = [(self.x.shape, self.norm.dtype)]
        if self.residual is not None:
            layouts.append((self.x.shape, self._sum_dtype(self.residual)))
        layouts += [(self.x.shape, sibling.dtype) for sibling in self.siblings]
        if self.keep_rstd:
            layouts.append(([*self.x.shape[:-1], 1], torch.float32))
        return [empty_in_order(self.x, shape, self.order, dtype) for shape, dtype in layouts]

    def reference(self: Normalize[Tensor]) -> list[Tensor]:
        x, further = self.x if self.first is None else self.first.reference(self.x), []
        if (residual := self.residual) is not None:
            x = x + (self.residual_norm.reference(residual) if self.residual_norm else residual)
            further.append(x := scaled(x, self.scale).to(self._sum_dtype(residual)))
        further += [sibling.reference(x) for sibling in self.siblings]
        if self.keep_rstd:
            further.append(self.norm.rstd(x))
        normed = self.norm.reference(x)
        normed = normed if self.addend is None else normed + self.addend
        return [scaled(normed, self.last_scale), *further]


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
