from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.attention.attention import Attention
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.base import operator
from ntcompile.ops.norm import Norm
from ntcompile.ops.parts import T


@operator("cached_attention")
@dataclass(kw_only=True)
class CachedAttention(FusedAttention[T]):
    """Write a new token for each query to the caches `key` and `value`, then attend to them.

    `new_key` and `new_value` first go through their norms, if any, and the key is rotated as the
    query is. `position` broadcasts to `[batch, tokens]`. If `consecutive`, each token's place
    among the new ones is added to its position. No position is the last slot. If the cache
    `rolls`, it first moves down by one slot. In a pool of pages, a position counts the slots of
    all pages, and every row sees what any row writes. `unshared_writes` promises that no row reads
    a slot that another writes.
    """

    mutates = ("key", "value")
    returns = "Tensor"

    new_key: T
    new_value: T
    position: T | None
    key_norm: Norm[T] | None = None
    value_norm: Norm[T] | None = None
    consecutive: bool = False
    rolls: bool = False
    unshared_writes: bool = False

    def unfused(self: CachedAttention[Tensor]) -> Attention[Tensor]:
        batch, _, tokens, _ = self.query.shape
        rows = torch.arange(batch, device=self.key.device)[:, None]
        first = rows * 0 - 1 if self.position is None else self.position
        slots = first + torch.arange(tokens, device=self.key.device) * self.consecutive
        if self.page_table is not None:
            rows, slots = slots // self.key.shape[2], slots % self.key.shape[2]
        new_key, new_value = self.prepared(self.new_key, self.key_norm), self.new_value
        if self.value_norm is not None:
            new_value = self.value_norm.reference(new_value).to(self.value.dtype)
        for cache, new in ((self.key, new_key), (self.value, new_value)):
            if self.rolls:
                cache.copy_(cache.roll(-1, 2))
            cache[rows, :, slots] = new.transpose(1, 2)
        return super().unfused()
