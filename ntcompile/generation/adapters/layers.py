"""The layers of the cache that a model gets in a step. They read and write our pools.

This is plain PyTorch. The backend fuses it into the attention that follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import StaticLayer

from ntcompile._compat.recurrent import Slots, StateLayer


class PagedLayer(StaticLayer):
    """It writes the slots `writes`, and shows the slots `reads`. `length` tokens come before."""

    def __init__(self, pools: list[Tensor], writes: Any, reads: Tensor, length: Any) -> None:
        self.pools, self.writes, self.reads, self.cumulative_length = pools, writes, reads, length
        self.batch_size, self.max_cache_len = reads.shape
        self.dtype, self.device, self.is_initialized = pools[0].dtype, pools[0].device, True

    @property
    def keys(self) -> Tensor:
        return self.pools[0][self.reads].transpose(1, 2).contiguous()

    @property
    def values(self) -> Tensor:
        return self.pools[1][self.reads].transpose(1, 2).contiguous()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for pool, new in zip(self.pools, (keys, values)):
            # Under autocast the two may differ in type, and a dynamic cache then widens the values.
            pool[self.writes] = new.transpose(1, 2).to(pool.dtype)
        return self.keys, self.values

    def update_indexer(self, keys: Tensor) -> Tensor:
        self.pools[2][self.writes] = keys[:, :, None]
        return self.pools[2][self.reads][:, :, 0]


class HybridLayer(PagedLayer, StateLayer):
    """For a layer that has both attention and a recurrence."""

    lazy_initialization = StateLayer.lazy_initialization

    def __init__(self, paged: PagedLayer, slots: Slots, states: Sequence[Tensor]) -> None:
        StateLayer.__init__(self, slots, states, paged.cumulative_length)
        PagedLayer.__init__(self, paged.pools, paged.writes, paged.reads, paged.cumulative_length)
