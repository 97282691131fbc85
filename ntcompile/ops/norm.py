from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ntcompile.ops.base import Op, empty_in_order, operator, widen
from ntcompile.ops.parts import T

# A program of the norms other than the plain RMSNorm holds whole rows.
MAX_WHOLE_ROW = 1 << 14
# The backward holds several. It adds the gradients of as many uses as q, k and v are.
MAX_BACKWARD_ROW, MAX_OUTPUT_GRADS = 1 << 13, 3


def _rstd(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(widen(x).square().mean(-1, keepdim=True) + eps)


def normalise(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    normed = widen(x) * _rstd(x, eps)
    return normed if weight is None else normed * (widen(weight) + offset)


@operator("rms_norm")
@dataclass(kw_only=True)
class RmsNorm(Op[T]):
    """`x * rsqrt(mean(x ** 2) + eps) * (weight + offset)` over the last dimension.

    With a residual, `x + residual` is normalised, and is the second output.
    """

    x: T
    residual: T | None = None
    weight: T | None = None
    eps: float
    offset: float = 0.0
    dtype: torch.dtype
    order: list[int]

    def allocate(self: RmsNorm[Tensor]) -> list[Tensor]:
        dtypes = [self.dtype]
        if self.residual is not None:
            dtypes.append(torch.promote_types(self.x.dtype, self.residual.dtype))
        return [empty_in_order(self.x, self.x.shape, self.order, dtype) for dtype in dtypes]

    def reference(self: RmsNorm[Tensor]) -> list[Tensor]:
        total = self.x if self.residual is None else self.x + self.residual
        normed = normalise(total, self.weight, self.eps, self.offset)
        return [normed] if self.residual is None else [normed, total]


@operator("rms_norm_dynamic_eps")
@dataclass(kw_only=True)
class RmsNormDynamicEps(RmsNorm[T]):
    """A norm whose eps is the one float32 element of `dynamic_eps`. No fusion takes it in."""

    dynamic_eps: T

    def reference(self: RmsNormDynamicEps[Tensor]) -> list[Tensor]:
        return RmsNorm.reference(replace(self, eps=self.dynamic_eps))  # type: ignore[arg-type]


@operator("rms_norm_with_rstd")
@dataclass(kw_only=True)
class RmsNormWithRstd(RmsNorm[T]):
    """A last output holds each row's `rsqrt(mean(x ** 2) + eps)` in float32."""

    def allocate(self: RmsNormWithRstd[Tensor]) -> list[Tensor]:
        column = [*self.x.shape[:-1], 1]
        return [*RmsNorm.allocate(self), empty_in_order(self.x, column, self.order, torch.float32)]

    def reference(self: RmsNormWithRstd[Tensor]) -> list[Tensor]:
        total = self.x if self.residual is None else self.x + self.residual
        return [*RmsNorm.reference(self), _rstd(total, self.eps)]


@operator("layer_norm")
@dataclass(kw_only=True)
class LayerNorm(RmsNorm[T]):
    """The norm of `x - mean(x)`, plus a bias."""

    bias: T | None = None

    def reference(self: LayerNorm[Tensor]) -> list[Tensor]:
        total = self.x if self.residual is None else self.x + self.residual
        # Unlike `mean`, this is exact for a constant row.
        _, mean = torch.var_mean(widen(total), -1, correction=0, keepdim=True)
        normed = normalise(widen(total) - mean, self.weight, self.eps, self.offset)
        normed = normed if self.bias is None else normed + self.bias
        return [normed] if self.residual is None else [normed, total]


@operator("sandwich_norm")
@dataclass(kw_only=True)
class SandwichNorm(RmsNorm[T]):
    """`x` goes through a first RMSNorm, whose result has `first_dtype`, before the sum."""

    first_weight: T | None = None
    first_eps: float
    first_offset: float = 0.0
    first_dtype: torch.dtype

    def allocate(self: SandwichNorm[Tensor]) -> list[Tensor]:
        assert self.residual is not None
        dtypes = self.dtype, torch.promote_types(self.first_dtype, self.residual.dtype)
        return [empty_in_order(self.x, self.x.shape, self.order, dtype) for dtype in dtypes]

    def reference(self: SandwichNorm[Tensor]) -> list[Tensor]:
        assert self.residual is not None
        first = normalise(self.x, self.first_weight, self.first_eps, self.first_offset)
        total = (first + self.residual).to(
            torch.promote_types(self.first_dtype, self.residual.dtype)
        )
        return [normalise(total, self.weight, self.eps, self.offset), total]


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
        factor = _rstd(x, self.eps)
        normed, scaled = x * factor, grad * self.weight
        x_grad = factor * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        x_grad = x_grad if self.residual_grad is None else x_grad + self.residual_grad
        return [x_grad, (grad * normed).sum_to_size(self.weight.shape)]
