from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ntcompile.ops.base import Op, T, empty_in_order, operator, widen

# A program of the norms other than the plain RMSNorm holds whole rows.
MAX_WHOLE_ROW = 1 << 14


def normalise(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    x = widen(x)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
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


@operator("layer_norm")
@dataclass(kw_only=True)
class LayerNorm(RmsNorm[T]):
    """The norm of `x - mean(x)`, plus a bias."""

    bias: T | None = None

    def reference(self: LayerNorm[Tensor]) -> list[Tensor]:
        total = self.x if self.residual is None else self.x + self.residual
        centred = widen(total) - widen(total).mean(-1, keepdim=True)
        normed = normalise(centred, self.weight, self.eps, self.offset)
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
