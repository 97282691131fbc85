"""What the layers of a model keep for each token, and for each text."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

PAGE_SIZE = 16
# No request gets the first page. Its first slot always holds zeros, and stands for a key that
# does not exist or is hidden. Its second takes the writes of padding, and of hidden tokens.
EMPTY_SLOT, SPARE_SLOT = 0, 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Heads(NamedTuple):
    heads: int
    size: int
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class PagedKV:
    """An attention layer's keys and values. A query sees the last `window` tokens, its own too."""

    key: Heads
    value: Heads
    window: int | None = None


class State(NamedTuple):
    """What a recurrent or a convolutional layer keeps of a text. No step can be undone in it."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The layers that have the same window are a group, and a token has one slot in all of them."""

    layers: tuple[PagedKV, ...]
    states: tuple[State, ...] = ()

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.states)

    @property
    def windows(self) -> list[int | None]:
        return list(dict.fromkeys(layer.window for layer in self.layers))

    @property
    def groups(self) -> list[int]:
        """The group of each layer."""
        windows = self.windows
        return [windows.index(layer.window) for layer in self.layers]

    @property
    def page_bytes(self) -> list[int]:
        sizes = [0] * len(self.windows)
        for layer, group in zip(self.layers, self.groups):
            for heads, size, dtype in (layer.key, layer.value):
                sizes[group] += PAGE_SIZE * heads * size * dtype.itemsize
        return sizes
