"""Matmuls in which each row has a weight of its own, as in a batch that mixes LoRA adapters."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import CompositeOp, operator, widen
from ntcompile.ops.gemm.epilogues import LowRank
from ntcompile.ops.norm import Norm
from ntcompile.ops.parts import T


def gathered_product(x: Tensor, stack: Tensor, ids: Tensor) -> Tensor:
    """Row `i` is `x[i] @ stack[ids[i]].T`. Inductor computes this spelling with no copies."""
    return (widen(stack[ids]) * widen(x)[:, None]).sum(-1)


@dataclass(frozen=True)
class GatheredLowRank(LowRank[T]):
    """`right` is a stack, in which `ids` has a place for each row."""

    ids: T

    def reference(self: GatheredLowRank[Tensor]) -> Tensor:
        return gathered_product(self.left, self.right, self.ids) * self.scale


@operator("gathered_gemm")
@dataclass(kw_only=True)
class GatheredGemm(CompositeOp[T]):
    """The `gathered_product` of `norm(x)` with each of `stacks`, which have one shape.

    `norm(x)` is the last output, if there is a norm. `preload_weights` is that of a `Gemm`.
    """

    x: T
    norm: Norm[T] | None = None
    ids: T
    stacks: tuple[T, ...]
    preload_weights: bool = False

    def allocate(self: GatheredGemm[Tensor]) -> list[Tensor]:
        layouts = [((self.x.shape[0], stack.shape[1]), torch.float32) for stack in self.stacks]
        normed = [] if self.norm is None else [(self.x.shape, self.norm.dtype)]
        return [self.x.new_empty(shape, dtype=dtype) for shape, dtype in (*layouts, *normed)]

    def reference(self: GatheredGemm[Tensor]) -> list[Tensor]:
        x, further = self.x, []
        if self.norm is not None:
            further.append(x := self.norm.reference(x))
        return [*(gathered_product(x, stack, self.ids) for stack in self.stacks), *further]
