"""One text that the engine extends: its tokens, its settings, and its place in the cache."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ntcompile.generation.lora import Adapter, Layout


class Cached(NamedTuple):
    """Of one text: its states, and each layer's keys and values as [heads, tokens, size]."""

    layers: Sequence[Sequence[Tensor]] = ()
    states: Sequence[Tensor] = ()
    cross: Sequence[Sequence[Tensor]] = ()


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The settings of `ntcompile::sample` for one text. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    penalty: float = 1.0
    # The tokens that are penalised from the start. Each new token joins them.
    penalised: Sequence[int] = ()
    # A text that is shorter than `min_length` gets none of the `banned` tokens.
    min_length: int = 0
    banned: Sequence[int] = ()
    # No text gets these.
    suppressed: Sequence[int] = ()


class Stretch(NamedTuple):
    """RoPE depends on the length of the call's longest text, once that is over `limit`."""

    limit: int
    # That length while the prompt is read.
    length: int
    # Whether each greater length has frequencies of its own.
    is_gradual: bool


@dataclasses.dataclass(eq=False)
class Request:
    """`tokens` is the only record of its progress. All else can be computed again from them."""

    tokens: list[int]
    max_length: int
    ends: Collection[int] = ()
    sampling: Sampling = Sampling()
    # Of the prompt's tokens, unless they count from zero. New tokens count on from the last.
    positions: np.ndarray | None = None
    # The indices of the prompt's tokens that nothing attends to.
    hidden: np.ndarray | None = None
    stretch: Stretch | None = None
    # With none, any adapters are run by the model's own layers.
    adapter: Adapter | None = None
    # What is cached of the first `past_length` tokens, and of the source that an encoder has read.
    past: Cached = dataclasses.field(default_factory=Cached)
    past_length: int = 0
    max_chunk: int = sys.maxsize
    # Whether `logits` receives those from which the last token was chosen.
    keeps_logits: bool = False
    # If set, the client may replace the tokens from this index on, and it releases the request.
    revisable_from: int | None = None

    logits: Tensor | None = dataclasses.field(default=None, init=False)
    is_finished: bool = dataclasses.field(default=False, init=False)
    error: Exception | None = dataclasses.field(default=None, init=False)
    # Only requests with the same salt share pages.
    salt: bytes = dataclasses.field(default=b"", init=False)
    # Whether it must be read with no other prompt in the step, and from none of their pages.
    is_isolated: bool = dataclasses.field(default=False, init=False)
    # Whether it is being read again, because it gave NaN beside another text or after padding.
    had_nan: bool = dataclasses.field(default=False, init=False)
    # Tokens in flight count only if this is still what it was at their launch.
    revision: int = dataclasses.field(default=0, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.evict()

    def evict(self) -> None:
        self.revision += 1
        self.row: int | None = None
        # For each group of layers, its pages in order, and how many a window has let go.
        self.pages: list[list[int]] = []
        self.dropped: list[int] = []
        # How many tokens are in the cache once the launched steps have run.
        self.cached = 0
        # How many of those steps give it a token.
        self.in_flight = 0
        # How many of its pages the device's tables list. With none, they lack its settings too.
        self.listed_pages = 0
        self.is_past_loaded = False
        # While it takes part in rounds of drafts: how many tokens were cached when it joined them.
        self.base: int | None = None
        # How many of its tokens the drafter has read, and which copy of its states is its own.
        self.drafted = self.state_copy = 0

    def disown_steps(self) -> None:
        """The tokens of its steps in flight will not count, and the device's tables are stale."""
        self.in_flight = self.listed_pages = 0
        self.revision += 1

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.is_finished = token in self.ends or len(self.tokens) >= self.max_length

    def fail(self, error: Exception) -> None:
        self.error, self.is_finished = error, True

    def update(self) -> None:
        """After any other change to its tokens or its limits."""
        length = len(self.tokens)
        has_ended = length > self.prompt_length and self.tokens[-1] in self.ends
        self.is_finished = has_ended or length >= self.max_length or self.error is not None

    @property
    def is_runnable(self) -> bool:
        return not self.is_finished and len(self.tokens) + self.in_flight < self.max_length

    @property
    def may_follow_padding(self) -> bool:
        return not (self.past_length or self.past.states or self.had_nan)

    def is_first(self, index: int) -> bool:
        """Whether no token has entered its states before this one."""
        return not (index or self.past.states)

    @property
    def layout(self) -> Layout | None:
        return None if self.adapter is None else self.adapter.layout

    @property
    def source_length(self) -> int:
        return self.past.cross[0][0].shape[1] if self.past.cross else 0

    def rope_length(self, index: int) -> int:
        """The length that RoPE is stretched to while a token is read, or zero."""
        if self.stretch is None:
            return 0
        limit, length, is_gradual = self.stretch
        length += max(index + 1 - self.prompt_length, 0)
        return 0 if length <= limit else length if is_gradual else limit + 1

    @property
    def position_shift(self) -> int:
        """A new token's position, less its index."""
        return 0 if self.positions is None else int(self.positions[-1]) - len(self.positions) + 1

    def positions_of(self, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop) + self.position_shift
        if self.positions is not None:
            given = self.positions[start:stop]
            positions[: len(given)] = given
        return positions
