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
    """An attention layer. A query sees the last `window` tokens, its own too."""

    # Its keys, its values, and the keys of its indexer if its attention is sparse.
    parts: tuple[Heads, ...]
    window: int | None = None

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * sum(heads * size * dtype.itemsize for heads, size, dtype in self.parts)


class State(NamedTuple):
    """What a recurrent or a convolutional layer keeps of a text. No step can be undone in it."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The layers that have the same window are a group, and a token has one slot in all of them."""

    layers: tuple[PagedKV, ...]
    states: tuple[State, ...] = ()
    # The layers that attend to an encoder's output. They are one more group, which never grows.
    cross: tuple[PagedKV, ...] = ()

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.states)

    @property
    def windows(self) -> list[int | None]:
        """Of each group. A model with no attention has one all the same, which takes no memory."""
        return list(dict.fromkeys(layer.window for layer in self.layers)) or [None]

    @property
    def groups(self) -> list[int]:
        """The group of each layer, and then of each cross-attention layer."""
        windows = self.windows
        own = [windows.index(layer.window) for layer in self.layers]
        return own + [len(windows)] * len(self.cross)

    @property
    def page_bytes(self) -> list[int]:
        sizes = [0] * (len(self.windows) + bool(self.cross))
        for layer, group in zip(self.layers + self.cross, self.groups):
            sizes[group] += layer.page_bytes
        return sizes
