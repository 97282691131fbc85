"""An attention that has taken in the steps before it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.attention.attention import Attention
from ntcompile.ops.base import operator
from ntcompile.ops.norm import Norm
from ntcompile.ops.parts import Part, T
from ntcompile.ops.rope import rotate


@dataclass(frozen=True, kw_only=True)
class JointNorm(Norm[T]):
    """One RMSNorm over all the heads of a token, which lie end to end in its weight."""

    def reference(self: JointNorm[Tensor], x: Tensor) -> Tensor:
        tokens = x.transpose(1, 2)
        return Norm.reference(self, tokens.flatten(2)).view(tokens.shape).transpose(1, 2)


@dataclass(frozen=True)
class Latent(Part[T]):
    """The attention's one head of values is a latent, which each query head expands for itself.

    A head's values are `latent @ value_weight.T`. Its keys are `latent @ key_weight.T`, which meet
    `query`, beside the attention's one head of keys. The weights are `[heads, size, rank]`.
    """

    query: T
    key_weight: T
    value_weight: T

    def expanded(self: Latent[Tensor], call: Attention[Tensor]) -> Attention[Tensor]:
        call = call.gathered()
        keys, values = (call.value @ weight.mT for weight in (self.key_weight, self.value_weight))
        keys = torch.cat([keys, call.key.expand(*keys.shape[:3], -1)], -1)
        return replace(call, query=torch.cat([self.query, call.query], -1), key=keys, value=values)


@operator("fused_attention")
@dataclass(kw_only=True)
class FusedAttention(Attention[T]):
    """`query` first goes through its norm, if any.

    If there are tables, the first `rotated` elements of each head, or all, are then rotated. The
    tables broadcast to `[batch, 1, tokens, width or width / 2]`. The pairs are neighbours if they
    are `interleaved`, and with `to_halves` their results go to the two halves. With a `latent`,
    the scale is given.
    """

    query_norm: Norm[T] | None = None
    cos: T | None = None
    sin: T | None = None
    interleaved: bool = False
    to_halves: bool = False
    rotated: int | None = None
    latent: Latent[T] | None = None

    @property
    def output_size(self: Any) -> int:
        return self.value.shape[3] if self.latent is None else self.latent.value_weight.shape[1]

    @property
    def prepares_query(self) -> bool:
        return self.query_norm is not None or self.cos is not None

    def attention(self, **changes: Any) -> Attention[T]:
        """The attention alone."""
        return Attention(**self.fields_of(Attention) | changes)

    def after_preparing(self, query: T) -> FusedAttention[T]:
        """What is left to do, given the prepared `query`."""
        return FusedAttention(**vars(self.attention(query=query)), latent=self.latent)

    def prepared(self: FusedAttention[Tensor], x: Tensor, norm: Norm[Tensor] | None) -> Tensor:
        x = x if norm is None else norm.reference(x)
        if self.cos is not None and self.sin is not None:
            width = self.rotated or x.shape[-1]
            pairs = self.interleaved, self.interleaved and not self.to_halves
            x = torch.cat([rotate(x[..., :width], self.cos, self.sin, *pairs), x[..., width:]], -1)
        return x.to(self.key.dtype)

    def unfused(self: FusedAttention[Tensor]) -> Attention[Tensor]:
        """Take the earlier steps in plain PyTorch. Returns the attention that follows them."""
        call = self.attention(query=self.prepared(self.query, self.query_norm))
        return call if self.latent is None else self.latent.expanded(call)

    def reference(self: FusedAttention[Tensor]) -> list[Tensor]:
        return self.unfused().reference()
