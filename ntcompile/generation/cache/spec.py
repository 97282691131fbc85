"""What the layers of a model keep for each token, and for each text."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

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


class Group(NamedTuple):
    """Layers that have the same window. `table` is their place among the page tables."""

    table: int
    window: int | None


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The layers that have the same window are a group, and a token has one slot in all of them."""

    layers: tuple[PagedKV, ...]
    states: tuple[State, ...] = ()
    # The layers that attend to an encoder's output. They are one more group, which never grows.
    cross: tuple[PagedKV, ...] = ()
    # Whether each text has two rows of states, which rounds of drafts use in turn.
    has_spare_states: bool = False

    @property
    def state_copies(self) -> int:
        return 1 + self.has_spare_states

    def state_row(self, request: Any) -> int:
        return request.row * self.state_copies + request.state_copy

    def groups_of(self, part: CacheSpec) -> tuple[Group, ...]:
        """For some of its layers. If those are none, the first group stands in."""
        windows = part.windows if part.layers else self.windows[:1]
        return tuple(Group(self.windows.index(window), window) for window in windows)

    @property
    def state_bytes(self) -> int:
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self.states)
        return sum(sizes) * self.state_copies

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
