"""Decide what each step does. This runs on the host alone, and knows no tensor."""

from __future__ import annotations

import dataclasses
import heapq
from bisect import bisect
from collections import OrderedDict
from collections.abc import Collection
from itertools import chain, islice
from typing import NamedTuple

import torch

from ntcompile.generation.buckets import token_bucket
from ntcompile.generation.cache.pages import Pages
from ntcompile.generation.cache.spec import PAGE_SIZE
from ntcompile.generation.lora import Adapter
from ntcompile.generation.protocols import Interface
from ntcompile.generation.request import Request
from ntcompile.generation.rounds import Pace

# Running texts wait for no longer than this many full prefill steps take.
_PREFILLS_IN_A_ROW = 2
# A step reads all the weights, so it takes at least this share of a full one's time.
_LEAST_PREFILL = 1 / 16
# A prefill step takes no further prompt once its mask, of tokens x keys, would be larger.
_MAX_MASK = 1 << 26
# To read prompts as rows takes another compiled graph, which fewer texts are not worth.
_LEAST_TEXTS_FOR_ROWS = 16
# Up to here, a prompt's padding costs less than a step of its own.
_SHORT_PROMPT = 128


class Limits(NamedTuple):
    """The most tokens of a prefill step, and the most rows of a decode step."""

    tokens: int
    rows: int


class Chunk(NamedTuple):
    request: Request
    start: int
    stop: int
    # The tokens before this one are hidden from it.
    first: int = 0

    @property
    def hides_tokens(self) -> bool:
        hidden = self.request.hidden
        return hidden is not None and bool(((hidden >= self.start) & (hidden < self.stop)).any())

    @property
    def may_follow_padding(self) -> bool:
        return not self.start and self.request.may_follow_padding


@dataclasses.dataclass
class Step:
    """It reads `chunks` of prompts. With none, it reads each `sampled` request's last token."""

    chunks: list[Chunk]
    # The requests that get a token, and its index in each. In a round, the most that it can be.
    sampled: list[Request]
    indices: list[int]
    # All its tokens have the same.
    rope_length: int = 0
    is_round: bool = False
    is_for_drafter: bool = False

    @property
    def padded_width(self) -> int:
        """Of its chunks, where each has a row of its own."""
        return token_bucket(max(chunk.stop - chunk.start for chunk in self.chunks))


def _can_join(request: Request, adapters: Collection[Adapter | None]) -> bool:
    """Whether a step that has these adapters can take its own too."""
    if not adapters or request.adapter in adapters:
        return True
    first, layout = next(iter(adapters)), request.layout
    return first is not None and first.layout is layout and len(adapters) < first.layout.slots


def _sharing_a_step(requests: list[Request]) -> list[Request]:
    """The oldest, and those whose adapters fit beside its own. An adapter's rows are adjacent."""
    by_adapter: dict[Adapter | None, list[Request]] = {}
    for request in requests:
        if request.adapter in by_adapter or _can_join(request, by_adapter):
            by_adapter.setdefault(request.adapter, []).append(request)
    return list(chain.from_iterable(by_adapter.values()))


def _can_draft(request: Request) -> bool:
    is_behind = request.cached + 1 < len(request.tokens)
    return not (request.keeps_logits or request.stretch or is_behind)


def _width_as_a_row(request: Request) -> int | None:
    """Prompts that have the same are padded to one length. None if it must be read alone."""
    length = len(request.tokens)
    is_whole = 1 < length == request.prompt_length <= request.max_chunk
    is_plain = is_whole and request.may_follow_padding and request.stretch is None
    return token_bucket(max(length, _SHORT_PROMPT)) if is_plain else None


class Scheduler:
    """First come, first served. When pages run out, the youngest request gives up its own.

    Unless the model can be `packed`, a step has one prompt, or texts that are equally long. Unless
    it `masks_sources`, so are their encoder's outputs.
    """

    def __init__(
        self, pages: Pages, limits: Limits, interface: Interface, pace: Pace | None
    ) -> None:
        self.pages, self.limits, self.pace = pages, limits, pace
        self.packed, self.masks_sources = interface.is_packed, interface.masks_sources
        self.pads_prompts, self.keeps_cuts = interface.pads_prompts, interface.depends_on_cuts
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        # The requests that hold a row and pages, the oldest first.
        self.resident: dict[Request, None] = {}
        # Row zero is for padding.
        self.num_rows = 1
        self._free_rows: list[int] = []
        self._prefills, self._has_been_busy = 0.0, False

    def add(self, request: Request) -> None:
        """Again whenever its client has revised it."""
        if not request.is_runnable:
            self.waiting.pop(request, None)
        elif request not in self.resident:
            self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if request.row is not None:
            del self.resident[request]
            heapq.heappush(self._free_rows, request.row)
        self.pages.release(request)

    def preempt(self, request: Request) -> None:
        """It will read its tokens again."""
        self.remove(request)
        if request.is_runnable:
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)

    def schedule(self, may_preempt: bool) -> Step | None:
        """While a step is in flight, its requests must stay."""
        reading: list[Request] = []
        decoding: list[Request] = []
        for request in self.resident:
            if request.is_runnable:
                (decoding if self._is_decoding(request) else reading).append(request)
        is_decode_due = decoding and self.packed and self._prefills >= _PREFILLS_IN_A_ROW
        if not is_decode_due and (step := self._prefill(reading, len(decoding), may_preempt)):
            tokens = sum(chunk.stop - chunk.start for chunk in step.chunks)
            self._prefills += max(tokens / self.limits.tokens, _LEAST_PREFILL)
            return step
        self._prefills, decoding = 0.0, _sharing_a_step(decoding)
        if self.pace is None or not decoding:
            return self._decode(decoding, may_preempt)
        return self._round_or_decode(self.pace, decoding, may_preempt)

    def _is_decoding(self, request: Request) -> bool:
        """Whether a decode step reads its next token."""
        if not self.keeps_cuts:
            return request.cached + 1 >= len(request.tokens) + request.in_flight
        return request.cached + 1 >= request.prompt_length and not request.is_first(request.cached)

    def _chunk_end(self, request: Request, most: int) -> int:
        start = request.cached
        if self.keeps_cuts:
            into_chunk = (start - request.past_length) % request.max_chunk
            end = min(request.prompt_length, start - into_chunk + request.max_chunk)
            # A token that is left over would be read as a decode step reads it.
            return end if end <= start + most else min(start + most, end - 2)
        stop = min(len(request.tokens), start + min(most, request.max_chunk))
        length = request.rope_length(start)
        if request.rope_length(stop - 1) == length:
            return stop
        # It reads its own tokens again.
        return start + bisect(range(start, stop), length, key=request.rope_length)

    def _round_or_decode(
        self, pace: Pace, requests: list[Request], may_preempt: bool
    ) -> Step | None:
        can_draft = all(map(_can_draft, requests))
        is_round = can_draft and pace.wants_round(requests)
        changing = [request for request in requests if (request.base is not None) != is_round]
        if any(request.in_flight for request in changing):  # The host must know their lengths.
            return None
        for request in changing:
            if not is_round:
                pace.speculation.leave(request)
            elif unread := pace.speculation.unread(request)[: self.limits.tokens]:
                request.drafted, first = unread.stop, pace.speculation.first_token(request)
                chunk = Chunk(request, unread.start, unread.stop, first)
                return Step([chunk], [], [], is_for_drafter=True)
            else:
                pace.speculation.join(request)
        if is_round:
            return self._round(requests, pace.speculation.count, may_preempt)
        pace.note_plain_step()
        return None if changing else self._decode(requests, may_preempt)

    def _round(self, requests: list[Request], count: int, may_preempt: bool) -> Step | None:
        """It gives each text at least one token, and only that one is counted until it has run."""
        requests, lengths = requests[: self.limits.rows], {}
        for request in requests:
            most = request.cached + request.in_flight * (count - 1) + count
            lengths[request] = min(most, request.max_length - 1)
            if not (self._extend(request, lengths[request], may_preempt) or may_preempt):
                return None
        sampled = self._sample(requests)
        return (
            Step([], sampled, list(map(lengths.__getitem__, sampled)), is_round=True)
            if sampled
            else None
        )

    def _sample(self, requests: list[Request]) -> list[Request]:
        """Those that were not preempted."""
        sampled = [request for request in requests if request.row is not None]
        for request in sampled:
            request.cached += 1
            request.in_flight += 1
        return sampled

    def _extend(self, request: Request, length: int, may_preempt: bool) -> bool:
        while request.row is not None and not self.pages.extend(request, length):
            if not may_preempt:
                return False
            self.preempt(next(reversed(self.resident)))
        return request.row is not None

    def _admit(self, running: int, may_preempt: bool) -> Request | None:
        request = next(iter(self.waiting))
        # With a page to spare for each running text, a newcomer is not preempted at once.
        while not self.pages.admit(request, self.limits.tokens, headroom=running):
            if running or not may_preempt:
                return None
            if not self.resident:
                raise CacheFull(request)
            self.preempt(next(reversed(self.resident)))  # It only waits for its client.
        del self.waiting[request]
        self.resident[request] = None
        request.row = heapq.heappop(self._free_rows) if self._free_rows else self.num_rows
        self.num_rows = max(self.num_rows, request.row + 1)
        return request

    def _gather_rows(self) -> list[Request]:
        """Bring forward the prompts that fit in one step with the oldest, a row each."""
        self._has_been_busy |= len(self.waiting) + len(self.resident) >= _LEAST_TEXTS_FOR_ROWS
        if not (self.pads_prompts and self._has_been_busy):
            return []
        queue = list(islice(self.waiting, self.limits.rows))
        if not queue or (width := _width_as_a_row(queue[0])) is None:
            return []
        rows = [request for request in queue if _width_as_a_row(request) == width]
        rows = rows[: self.limits.tokens // token_bucket(max(len(r.tokens) for r in rows))]
        for request in reversed(rows):
            self.waiting.move_to_end(request, last=False)
        return rows

    def _prefill(self, reading: list[Request], running: int, may_preempt: bool) -> Step | None:
        step, tokens, keys = Step([], [], []), 0, 0
        adapters: set[Adapter | None] = set()
        running += len(reading)
        rows = [] if reading or running >= self.limits.rows else self._gather_rows()
        while tokens < self.limits.tokens and (
            reading or (self.waiting and running < self.limits.rows)
        ):
            request = reading[0] if reading else next(iter(self.waiting))
            is_alone = request.is_isolated or request.stretch is not None or not self.packed
            is_alone &= request not in rows
            if tokens and (is_alone or tokens * (keys + len(request.tokens)) > _MAX_MASK):
                break
            if not _can_join(request, adapters):
                break
            if reading:
                del reading[0]
            elif self._admit(running, may_preempt):
                running += 1
            else:
                break
            start = request.cached
            if self._is_decoding(request):
                if self._extend(request, start + 1, may_preempt and not tokens):
                    continue
                self.preempt(request)
                break
            stop = self._chunk_end(request, self.limits.tokens - tokens)
            step.rope_length = request.rope_length(start)
            if not self._extend(request, stop, may_preempt and not tokens):
                break
            self.pages.publish(request, start, stop)
            step.chunks.append(Chunk(request, start, stop))
            adapters.add(request.adapter)
            request.cached, tokens, keys = stop, tokens + stop - start, keys + stop
            if stop == len(request.tokens):
                request.in_flight += 1
                step.sampled.append(request)
                step.indices.append(stop)
            if is_alone or len(step.chunks) == self.limits.rows:
                break
        return step if tokens else None

    def _kind(self, request: Request) -> tuple[int, int, int]:
        """What all the texts of a decode step have in common."""
        return (
            request.rope_length(request.cached),
            0 if self.packed else request.cached,
            0 if self.masks_sources else request.source_length,
        )

    def _decode(self, requests: list[Request], may_preempt: bool) -> Step | None:
        if not requests:
            return None
        kind = self._kind(requests[0])
        requests = [request for request in requests if self._kind(request) == kind]
        requests = requests[: self.limits.rows]
        for request in requests:
            has_room = request.cached % PAGE_SIZE != 0
            if not (
                has_room or self._extend(request, request.cached + 1, may_preempt) or may_preempt
            ):
                return None
        # The longest first, so that attention does not end with a few long sweeps.
        sampled = sorted(self._sample(requests), key=lambda request: -request.cached)
        indices = [request.cached for request in sampled]
        return Step([], sampled, indices, rope_length=kind[0]) if sampled else None


class CacheFull(torch.OutOfMemoryError):
    """A request has the cache to itself, and still does not fit."""

    def __init__(self, request: Request) -> None:
        super().__init__(f"the KV cache has no room for a text of {len(request.tokens):,} tokens")
        self.request = request
