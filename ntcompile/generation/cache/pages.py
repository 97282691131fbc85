"""Give requests their pages, within a budget of bytes. This is bookkeeping on the host alone."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from ntcompile.generation.cache.allocator import Allocator
from ntcompile.generation.cache.spec import EMPTY_SLOT, PAGE_SIZE, CacheSpec, pages_for
from ntcompile.generation.request import Request

_LEAST_CAPACITY = 64


def _slots(pages: Sequence[int]) -> np.ndarray:
    firsts = np.array(pages, np.int32)[:, None] * PAGE_SIZE
    return (firsts + np.arange(PAGE_SIZE, dtype=np.int32)).ravel()


def slots_of(request: Request, group: int, start: int, stop: int) -> np.ndarray:
    """Where the keys and values of the tokens from `start` to `stop` are read."""
    slots = _slots(request.pages[group][start // PAGE_SIZE : pages_for(stop)])
    slots = slots[start % PAGE_SIZE :][: stop - start]
    if (hidden := request.hidden) is not None:
        slots[hidden[(hidden >= start) & (hidden < stop)] - start] = EMPTY_SLOT
    return slots


def source_slots(request: Request) -> np.ndarray:
    """Where the keys and values of the encoder's output are read."""
    return _slots(request.pages[-1])[: request.source_length]


def _prefixes(request: Request) -> list[bytes]:
    """For each whole page of the prompt, a hash of all that its contents depend on."""
    if request.past_length or request.is_isolated:
        return []
    layout = [
        b"" if part is None else part.tobytes() for part in (request.positions, request.hidden)
    ]
    key = request.salt, layout, request.rope_length(0)
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16)
    whole = request.prompt_length // PAGE_SIZE * PAGE_SIZE
    prefixes = []
    for page in np.array(request.tokens[:whole], np.int64).reshape(-1, PAGE_SIZE):
        digest.update(page.tobytes())
        prefixes.append(digest.digest())
    return prefixes


class Pages:
    """The pools grow when they run out, for as long as `budget()` bytes hold them."""

    def __init__(self, spec: CacheSpec, budget: Callable[[], int], lag: int = 0) -> None:
        # How many cached tokens a step may read again.
        self.lag = lag
        self.windows, self.page_bytes, self.budget = spec.windows, spec.page_bytes, budget
        self.allocators = [Allocator() for _ in self.page_bytes]
        self._prefixes: dict[Request, list[bytes]] = {}

    @property
    def capacities(self) -> list[int]:
        return [allocator.capacity for allocator in self.allocators]

    def _bytes(self, pages: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes))

    def _first_needed(self, request: Request, group: int, cached: int) -> int:
        """The first page that a later step may read, once `cached` tokens are cached."""
        if group == len(self.windows) or (window := self.windows[group]) is None:
            return 0
        if request.revisable_from is not None:
            cached = min(cached, request.revisable_from - 1)
        return max(cached - self.lag - window + 1, 0) // PAGE_SIZE

    def _peak(self, request: Request, length: int, chunk: int) -> list[int]:
        """The most pages that `request` holds at once, on its way to `length` tokens."""
        whole, peaks = pages_for(length), []
        # A past is loaded whole, with the first chunk after it.
        loaded = pages_for(request.past_length + chunk) if request.past_length else 0
        for group in range(len(self.windows)):
            in_window = (
                whole - self._first_needed(request, group, length - max(chunk, 2 * self.lag)) + 1
            )
            peaks.append(min(max(in_window, loaded), whole))
        return peaks + self._of_source(request)

    def _of_source(self, request: Request) -> list[int]:
        """The pages for the group of cross-attention, if there is one."""
        return [pages_for(request.source_length)] * (len(self.allocators) - len(self.windows))

    def fits_alone(self, request: Request, length: int, chunk: int) -> bool:
        wanted = [count + 1 for count in self._peak(request, length, chunk)]
        has_them = all(count <= have for count, have in zip(wanted, self.capacities))
        return has_them or self._bytes(wanted) <= self.budget()

    def _capacities_for(self, counts: Sequence[int]) -> list[int] | None:
        """The least at which each group has its count of free pages, if the budget allows it."""
        short = [max(count - a.num_free, 0) for a, count in zip(self.allocators, counts)]
        least = [capacity + more for capacity, more in zip(self.capacities, short)]
        return least if not any(short) or self._bytes(least) <= self.budget() else None

    def _make_room(self, counts: Sequence[int]) -> bool:
        if all(count <= a.num_free for count, a in zip(counts, self.allocators)):
            return True
        if (least := self._capacities_for(counts)) is None:
            return False
        for allocator, capacity, size in zip(self.allocators, least, self.page_bytes):
            if capacity > allocator.capacity:  # Doubling keeps the copies of the pool few.
                spare = (self.budget() - self._bytes(least)) // len(least) // max(size, 1)
                allocator.grow(
                    min(max(2 * allocator.capacity, capacity, _LEAST_CAPACITY), capacity + spare)
                )
        return True

    def _cached_pages(self, request: Request, prefixes: list[bytes]) -> int:
        """The most pages that `request` can skip. Its last token is read for its logits."""
        most, runs = 0, [0] * len(self.windows)
        for count, prefix in enumerate(prefixes[: (len(request.tokens) - 1) // PAGE_SIZE], 1):
            runs = [run + 1 if a.has(prefix) else 0 for run, a in zip(runs, self.allocators)]
            if all(
                run and run >= count - self._first_needed(request, group, count * PAGE_SIZE)
                for group, run in enumerate(runs)
            ):
                most = count
        return most

    def admit(self, request: Request, chunk: int, headroom: int) -> bool:
        """Give it any cached prefix, if the rest of its tokens and `headroom` more pages fit."""
        if request not in self._prefixes:
            self._prefixes[request] = _prefixes(request)
        prefixes = self._prefixes[request]
        shared = self._cached_pages(request, prefixes)
        for group, allocator in enumerate(self.allocators):
            first = self._first_needed(request, group, shared * PAGE_SIZE)
            request.pages.append([0] * first + list(map(allocator.share, prefixes[first:shared])))
            request.dropped.append(first)
        request.cached = max(shared * PAGE_SIZE, request.past_length)

        held = [shared - first for first in request.dropped]
        peak = self._peak(request, len(request.tokens), chunk)
        if self._capacities_for([most - own + headroom for most, own in zip(peak, held)]):
            return True
        self._release_pages(request)
        return False

    def extend(self, request: Request, length: int) -> bool:
        """Give it pages for `length` tokens, in place of those that have left its windows."""
        for group, (allocator, pages) in enumerate(zip(self.allocators, request.pages)):
            first = min(self._first_needed(request, group, request.cached), len(pages))
            for index in range(request.dropped[group], first):
                allocator.release(pages[index])
                pages[index], request.dropped[group] = 0, index + 1
        wanted = [pages_for(length)] * len(self.windows) + self._of_source(request)
        counts = [max(count - len(pages), 0) for count, pages in zip(wanted, request.pages)]
        if not self._make_room(counts):
            return False
        for allocator, pages, count in zip(self.allocators, request.pages, counts):
            pages += (allocator.take() for _ in range(count))
        return True

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Offer other requests the pages that a step fills. Attention follows all its writes."""
        prefixes = self._prefixes[request][: stop // PAGE_SIZE]
        for allocator, pages in zip(self.allocators, request.pages):
            for index in range(start // PAGE_SIZE, len(prefixes)):
                allocator.publish(pages[index], prefixes[index])

    def forget_prefixes(self) -> None:
        for allocator in self.allocators:
            allocator.forget_prefixes()

    def release(self, request: Request) -> None:
        self._prefixes.pop(request, None)
        self._release_pages(request)

    def _release_pages(self, request: Request) -> None:
        for allocator, pages, first in zip(self.allocators, request.pages, request.dropped):
            for page in reversed(pages[first:]):  # The start of a prefix then lasts longest.
                allocator.release(page)
        request.evict()
