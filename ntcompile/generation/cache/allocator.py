"""The pages of one group of layers: who holds them, and which prefix each of them caches."""

from __future__ import annotations

from collections import Counter, OrderedDict


class Allocator:
    def __init__(self) -> None:
        # The number of pages, with the first, which is never given out.
        self.capacity = 1
        self._holders: Counter[int] = Counter()
        # The pages that nobody holds. Those that cache no prefix come first, then the oldest.
        self._free: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def grow(self, capacity: int) -> None:
        for page in reversed(range(self.capacity, capacity)):
            self._add_free(page)
        self.capacity = capacity

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if (prefix := self._prefix_of.pop(page, None)) is not None:
            del self._page_of[prefix]
        self._holders[page] = 1
        return page

    def share(self, prefix: bytes) -> int:
        page = self._page_of[prefix]
        self._free.pop(page, None)
        self._holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._add_free(page)

    def has(self, prefix: bytes) -> bool:
        return prefix in self._page_of

    def publish(self, page: int, prefix: bytes) -> None:
        if prefix not in self._page_of:
            self._page_of[prefix], self._prefix_of[page] = page, prefix

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._prefix_of.clear()

    def _add_free(self, page: int) -> None:
        self._free[page] = None
        self._free.move_to_end(page, last=page in self._prefix_of)
