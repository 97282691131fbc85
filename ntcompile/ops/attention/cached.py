from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ntcompile.ops.attention.attention import Attention
from ntcompile.ops.base import operator
from ntcompile.ops.norm import Norm
from ntcompile.ops.parts import T
from ntcompile.ops.rope import rotate


@operator("cached_attention")
@dataclass(kw_only=True)
class CachedAttention(Attention[T]):
    """Write a new token for each query to the caches `key` and `value`, then attend to them.

    `query` and `new_key` first go through their norms, if any. If there are tables, the
    first `rotated` elements of each head, or all, are then rotated. The tables broadcast to
    `[batch, 1, tokens, width or width / 2]`, and `position` to `[batch, tokens]`. If `consecutive`,
    each token's place among the new ones is added to its position. No position is the last slot.
    If the cache `rolls`, it first moves down by one slot. In a pool of pages, a position counts
    the slots of all pages, and every row sees what any row writes.
    """

    mutates = ("key", "value")
    returns = "Tensor"

    new_key: T
    new_value: T
    position: T | None
    query_norm: Norm[T] | None = None
    key_norm: Norm[T] | None = None
    cos: T | None = None
    sin: T | None = None
    interleaved: bool = False
    rotated: int | None = None
    consecutive: bool = False
    rolls: bool = False

    def attention(self, query: T) -> Attention[T]:
        """The attention that follows the writes."""
        return replace(Attention(**self.fields_of(Attention)), query=query)

    def _prepared(self: CachedAttention[Tensor], x: Tensor, norm: Norm[Tensor] | None) -> Tensor:
        x = x if norm is None else norm.reference(x)
        if self.cos is not None and self.sin is not None:
            width, pairs = self.rotated or x.shape[-1], (self.interleaved, self.interleaved)
            x = torch.cat([rotate(x[..., :width], self.cos, self.sin, *pairs), x[..., width:]], -1)
        return x.to(self.key.dtype)

    def write(self: CachedAttention[Tensor]) -> Attention[Tensor]:
        """Make the writes in plain PyTorch."""
        batch, _, tokens, _ = self.query.shape
        rows = torch.arange(batch, device=self.key.device)[:, None]
        first = rows * 0 - 1 if self.position is None else self.position
        slots = first + torch.arange(tokens, device=self.key.device) * self.consecutive
        if self.page_table is not None:
            rows, slots = slots // self.key.shape[2], slots % self.key.shape[2]
        new_key = self._prepared(self.new_key, self.key_norm)
        for cache, new in ((self.key, new_key), (self.value, self.new_value)):
            if self.rolls:
                cache.copy_(cache.roll(-1, 2))
            cache[rows, :, slots] = new.transpose(1, 2)
        return self.attention(self._prepared(self.query, self.query_norm))

    def reference(self: CachedAttention[Tensor]) -> list[Tensor]:
        return self.write().reference()
