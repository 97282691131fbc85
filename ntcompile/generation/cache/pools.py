"""The cache's memory on the device."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ntcompile._compat.dynamo import maybe_mark_dynamic
from ntcompile.generation.cache.pages import slots_of
from ntcompile.generation.cache.spec import EMPTY_SLOT, PAGE_SIZE, SPARE_SLOT, CacheSpec
from ntcompile.generation.request import Request

# Of the memory that is left, the rest is for the steps themselves.
_SHARE = 0.8


def writable(slots: Tensor) -> Tensor:
    return slots.where(slots != EMPTY_SLOT, SPARE_SLOT)


class Pools:
    """`layers` has the keys and the values of each layer, as [slots, heads, size]."""

    def __init__(self, spec: CacheSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.capacities = [0] * len(spec.windows)
        self.layers = [
            [torch.empty(0, heads, size, dtype=dtype, device=device) for heads, size, dtype in pair]
            for pair in ((layer.key, layer.value) for layer in spec.layers)
        ]

    def affordable_bytes(self) -> int:
        if self.device.type != "cuda":
            return int(_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device.index)
        ours = min(free + torch.cuda.memory_reserved(self.device), allowed)
        held = sum(pool.nbytes for layer in self.layers for pool in layer)
        return int(_SHARE * (ours - torch.cuda.memory_allocated(self.device) + held))

    def grow(self, capacities: list[int]) -> None:
        """One tensor at a time, so that little is held twice."""
        for layer, group in zip(self.layers, self.spec.groups):
            for index, old in enumerate(layer):
                if (slots := capacities[group] * PAGE_SIZE) > len(old):
                    layer[index] = old.new_zeros(slots, *old.shape[1:])
                    layer[index][: len(old)] = old
                    maybe_mark_dynamic(layer[index], 0)
        self.capacities = capacities

    def _slots(self, request: Request, start: int, stop: int) -> Sequence[Tensor]:
        """For each layer."""
        groups = range(len(self.capacities))
        slots = np.stack([slots_of(request, group, start, stop) for group in groups])
        on_device = torch.from_numpy(slots).to(self.device)
        return [on_device[group] for group in self.spec.groups]

    def load_past(self, request: Request) -> None:
        slots = self._slots(request, 0, request.past_length)
        for layer, past, places in zip(self.layers, request.past, slots):
            for pool, states in zip(layer, past):
                # Under a sliding window the past may begin late.
                padding = 0, 0, request.past_length - states.shape[1], 0
                states = torch.nn.functional.pad(states, padding)
                pool[writable(places)] = states.transpose(0, 1).to(pool)

    def read(self, request: Request, start: int, stop: int) -> list[list[Tensor]]:
        """A copy of each layer's keys and values, as [heads, tokens, size]."""
        pairs = zip(self.layers, self._slots(request, start, stop))
        return [[pool[slots].transpose(0, 1) for pool in layer] for layer, slots in pairs]
