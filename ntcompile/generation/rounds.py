"""Speculative decoding, on the host: what a round is, and when one is worth its cost.

In a round, a drafter appends guesses to each text, the model reads them in one step, and the
sampler keeps those that it would have chosen. The keys of wrong drafts are overwritten later.

A recurrent state cannot be overwritten, so it lags behind its text. Rounds read a window of
`LAG_WINDOW` tokens from the state's end, some known and some drafts, and write the new state to a
spare row. Once the whole window is known, that row becomes the text's, and the next window starts.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from ntcompile.generation.cache.spec import CacheSpec
from ntcompile.generation.protocols import Drafter
from ntcompile.generation.request import Request

LAG_WINDOW = 16
MAX_DRAFTS = LAG_WINDOW - 1
# With more tokens in a step, the matmuls are no longer bound by reading their weights.
_MAX_TOKENS = 128
# In plain steps: what the rounds may lose before a pause, and how much of a gain is remembered.
_MAX_LOSS, _MAX_CREDIT = 1.0, 8.0
_PAUSES = 4, 64


@dataclasses.dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    drafts: int
    # The model's cache, with the drafter's after it.
    cache: CacheSpec
    # In plain steps: what one pass of the drafter takes, and what a check takes beyond one step.
    pass_cost: float = 0.0
    check_cost: float = 0.0
    # After a pause, rounds wait until a text's last tokens, this many, have occurred in it before.
    quote_length: int = 0

    @property
    def lags(self) -> bool:
        return bool(self.cache.states)

    @property
    def count(self) -> int:
        """How many tokens of each text the model reads in a round."""
        return LAG_WINDOW if self.lags else self.drafts + 1

    @property
    def max_rows(self) -> int:
        return _MAX_TOKENS // self.count

    @property
    def passes(self) -> int:
        """A drafter's state must take in the last draft too."""
        own = self.drafter.cache
        return self.drafts + bool(own.states) if own.layers or own.states else 1

    @property
    def drafter_count(self) -> int:
        """How many it reads in each pass, which covers all that the last round has left unread."""
        if self.drafter.cache.states:
            return LAG_WINDOW
        return self.drafts + 1 if self.drafter.reads_features else 2

    def first_token(self, request: Request) -> int:
        """A token's input is a feature of the token before it, and a past has no features."""
        return request.past_length + 1 if self.drafter.reads_features else 0

    def unread(self, request: Request) -> range:
        """The tokens that the drafter must read before the request joins the rounds."""
        own = self.drafter.cache
        start = max(request.drafted, self.first_token(request))
        is_near = not own.states and request.cached - start < self.drafter_count
        return (
            range(0) if is_near or not (own.layers or own.states) else range(start, request.cached)
        )

    def join(self, request: Request) -> None:
        request.base = request.cached
        if self.lags:
            request.listed_pages = 0

    def leave(self, request: Request) -> None:
        """Its states may be behind its text, and a prefill step then brings them up."""
        if request.base is None:
            return
        if self.lags:
            windows = (len(request.tokens) - 1 - request.base) // LAG_WINDOW
            request.cached = request.base + windows * LAG_WINDOW
            request.state_copy ^= windows % 2
            request.listed_pages = 0
        margin = 0 if self.drafter.cache.states else self.drafter_count
        request.drafted = max(min(request.cached, len(request.tokens) - 1) - margin, 0)
        request.base = None


def _ends_in_a_quote(tokens: list[int], length: int) -> bool:
    """Whether its last tokens also stand earlier. `index` scans faster than a step reads keys."""
    if not length:
        return True
    quote, end = tokens[-length:], length - 1
    with contextlib.suppress(ValueError):
        while True:
            end = tokens.index(quote[-1], end, -1) + 1
            if tokens[end - length : end] == quote:
                return True
    return False


class Pace:
    """Rounds go on while they gain. Otherwise plain steps run, for longer each time."""

    def __init__(self, speculation: Speculation, max_rows: int) -> None:
        self.speculation = speculation
        self._max_rows = min(max_rows, speculation.max_rows)
        # For the benchmarks: each text in a round counts as one.
        self.rounds = self.tokens = 0
        self.reset()

    def reset(self) -> None:
        self._credit, self._pause, self._next_pause = 0.0, 0, _PAUSES[0]
        self._awaits_quote = False

    def wants_round(self, requests: Sequence[Request]) -> bool:
        if self._pause or len(requests) > self._max_rows:
            return False
        length = self.speculation.quote_length
        if self._awaits_quote and any(_ends_in_a_quote(r.tokens, length) for r in requests):
            self._awaits_quote = False
        return not self._awaits_quote

    def note_plain_step(self) -> None:
        self._pause = max(self._pause - 1, 0)

    def note_round(self, rows: int, tokens: int) -> None:
        s = self.speculation
        self.rounds, self.tokens = self.rounds + rows, self.tokens + tokens
        cost = 1 + s.check_cost + rows * s.count / (2 * _MAX_TOKENS) + s.passes * s.pass_cost
        # The cost is only an estimate, so a drafter that is mostly right is never paused.
        self._credit += tokens / rows - min(cost, 1 + s.drafts / 2)
        if self._credit >= _MAX_CREDIT:
            self._credit, self._next_pause = _MAX_CREDIT, _PAUSES[0]
        elif self._credit < -_MAX_LOSS and not self._pause:
            self._credit, self._pause, self._awaits_quote = 0.0, self._next_pause, True
            self._next_pause = min(2 * self._next_pause, _PAUSES[1])
