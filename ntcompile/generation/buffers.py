"""The tensors that the compiled function works on, for one batch size and one capacity."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ntcompile._compat.dynamo import maybe_mark_dynamic
from ntcompile._compat.torch import zero_all

_LEAST_CAPACITY = 256
_CAPACITY_STEP = 4096


def capacity_for(length: int) -> int:
    """Few sizes, because each has CUDA graphs of its own."""
    if length > _CAPACITY_STEP:
        return -(-length // _CAPACITY_STEP) * _CAPACITY_STEP
    return max(1 << (length - 1).bit_length(), _LEAST_CAPACITY)


def _dynamic(tensor: Tensor, *dims: int) -> Tensor:
    for dim in dims:
        maybe_mark_dynamic(tensor, dim)
    return tensor


class Buffers:
    """Slot `i` of each tensor belongs to token `i`. `kv` has each layer's keys and values."""

    def __init__(self, memory: Sequence[Tensor], batch: int, capacity: int) -> None:
        """`memory` has a tensor of [slots, heads, size] for each of `kv`, which all sizes share."""
        self.capacity, device = capacity, memory[0].device
        self.tokens, self.positions, self.visible = (
            _dynamic(torch.zeros(batch, capacity, dtype=dtype, device=device), 0, 1)
            for dtype in (torch.int64, torch.int64, torch.bool)
        )
        # How many tokens are cached, and the place of the last real token in a padded chunk.
        self.length = torch.zeros((), dtype=torch.int64, device=device)
        self.last = torch.zeros(1, dtype=torch.int64, device=device)
        self.range = torch.arange(capacity, device=device)
        shapes = ((batch, tensor.shape[1], capacity, tensor.shape[2]) for tensor in memory)
        # Not views, whose bases Dynamo would guard on.
        self.kv = [
            _dynamic(tensor.new_empty(0).set_(tensor.untyped_storage(), 0, shape, ()), 0, 2)
            for tensor, shape in zip(memory, shapes)
        ]

    def offsets(self, count: int) -> Tensor:
        return _dynamic(self.range[:count].detach(), 0)

    def load(
        self,
        tokens: Tensor,
        visible: Tensor | None,
        positions: Tensor | None,
        kv: Sequence[Tensor],
        cached_length: int,
    ) -> None:
        """Each of `kv` ends at `cached_length`. Under a sliding window it may begin late."""
        count = tokens.shape[1]
        # A hidden slot is still multiplied by zero, and may hold a NaN from an earlier request.
        zero_all([self.tokens, *self.kv])
        self.tokens[:, :count] = tokens
        self.visible.fill_(True)
        if visible is not None:
            self.visible[:, :count] = visible
        if positions is not None:
            self.positions[:, :count] = positions
            following = self.range[: self.capacity - count] + 1
            self.positions[:, count:] = self.positions[:, count - 1, None] + following
        for ours, theirs in zip(self.kv, kv):
            ours[:, :, cached_length - theirs.shape[2] : cached_length] = theirs
        self.length.fill_(cached_length)
