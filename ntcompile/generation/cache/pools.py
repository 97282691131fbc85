"""The cache's memory on the device."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from ntcompile._compat.dynamo import maybe_mark_dynamic
from ntcompile.generation.cache.pages import slots_of, source_slots
from ntcompile.generation.cache.spec import EMPTY_SLOT, PAGE_SIZE, SPARE_SLOT, CacheSpec
from ntcompile.generation.request import Cached, Request
from ntcompile.lowerings.arranging import power_of_two

# Of the memory that is left, the rest is for the steps themselves.
_SHARE = 0.8


def _grow(pools: list[Tensor], size: int) -> None:
    """One tensor at a time, so that little is held twice."""
    for index, old in enumerate(pools):
        if size > len(old):
            pools[index] = old.new_zeros(size, *old.shape[1:])
            pools[index][: len(old)] = old
            maybe_mark_dynamic(pools[index], 0)


def writable(slots: Tensor) -> Tensor:
    return slots.where(slots != EMPTY_SLOT, SPARE_SLOT)


class Pools:
    """`layers` has the parts of each attention layer, as [slots, heads, size].

    Those of cross-attention or of a drafter come last. `own` is the model's part of `spec`.
    """

    def __init__(self, spec: CacheSpec, own: CacheSpec, device: torch.device) -> None:
        self.spec, self.own, self.device = spec, own, device
        self.capacities = [0] * len(spec.page_bytes)
        self.layers = [
            [torch.empty(0, *shape, dtype=dtype, device=device) for *shape, dtype in layer.parts]
            for layer in spec.layers + spec.cross
        ]
        self.states = [torch.empty(0, *s, dtype=dtype, device=device) for s, dtype in spec.states]

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pools in (*self.layers, self.states) for pool in pools)

    def affordable_bytes(self) -> int:
        """For the pages. Any states get as much again."""
        share = _SHARE / (2 if self.states else 1)
        if self.device.type != "cuda":
            return int(share * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device.index)
        ours = min(free + torch.cuda.memory_reserved(self.device), allowed)
        return int(share * (ours - torch.cuda.memory_allocated(self.device) + self.nbytes))

    def grow(self, capacities: list[int]) -> None:
        for layer, group in zip(self.layers, self.spec.groups):
            _grow(layer, capacities[group] * PAGE_SIZE)
        self.capacities = capacities

    def reserve_states(self, rows: int) -> bool:
        """Whether they had to move. The first row is for padding."""
        size = (power_of_two(rows - 1) + 1) * self.spec.state_copies
        if is_short := bool(self.states) and len(self.states[0]) < size:
            _grow(self.states, size)
        return is_short

    def _slots(self, request: Request, start: int, stop: int) -> list[Tensor]:
        """For each layer."""
        slots = [slots_of(request, group, start, stop) for group in range(len(self.spec.windows))]
        slots += [source_slots(request)] if self.spec.cross else []
        on_device = [torch.from_numpy(own).to(self.device) for own in slots]
        return [on_device[group] for group in self.spec.groups]

    def load_past(self, request: Request) -> None:
        """Before its first step. A text with no past starts from states of zero."""
        past, request.is_past_loaded = past_of(request), True
        if past.layers:
            slots = self._slots(request, 0, request.past_length)
            for layer, parts, places in zip(self.layers, (*past.layers, *past.cross), slots):
                for pool, part in zip(layer, parts, strict=True):
                    pool[writable(places)] = part.transpose(0, 1).to(pool)
        for index, pool in enumerate(self.states):
            pool[self.spec.state_row(request)] = (
                past.states[index] if index < len(past.states) else 0
            )

    def read(self, request: Request, start: int, stop: int) -> Cached:
        """A copy."""
        pairs = zip(self.layers[: len(self.own.layers)], self._slots(request, start, stop))
        layers = [[pool[slots].transpose(0, 1) for pool in layer] for layer, slots in pairs]
        states, row = self.states[: len(self.own.states)], self.spec.state_row(request)
        return Cached(layers, [pool[row].clone() for pool in states])


def past_of(request: Request) -> Cached:
    """Under a sliding window the past may begin late. Zeros then come before it."""

    def whole(cached: Tensor) -> Tensor:
        missing = request.past_length - cached.shape[1]
        return torch.nn.functional.pad(cached, (0, 0, missing, 0)) if missing else cached

    return request.past._replace(layers=[list(map(whole, parts)) for parts in request.past.layers])
