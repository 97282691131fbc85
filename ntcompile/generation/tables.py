"""What the device knows of each text, so that a decode step needs nothing from the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntcompile._compat.dynamo import maybe_mark_dynamic
from ntcompile.generation.cache.pages import source_slots
from ntcompile.generation.cache.spec import EMPTY_SLOT, PAGE_SIZE, SPARE_SLOT, CacheSpec
from ntcompile.generation.request import Request
from ntcompile.generation.rounds import Speculation
from ntcompile.lowerings.arranging import power_of_two
from ntcompile.ops import Sample
from ntcompile.ops.devices import runs_on
from ntcompile.ops.sampling import BANNED, BANNED_EARLY, ENDS, NO_ROW, SEEN
from ntcompile.runtime import ahead
from ntcompile.runtime.device import device_info


class Column:
    """The columns of `Tables.state`."""

    LAST, STOP, BASE, SOURCE_LAST, FIRST_DRAFTED, STATE_ROW, POSITION_SHIFT = range(7)
    IS_MARKED, MIN_LENGTH, TOP_K, SEED, COUNT = range(7, 12)


_LEAST_ROWS, _LEAST_LENGTH = 16, 4096
# The CUDA driver buffers a copy of up to this size, even from memory that is not pinned.
_BUFFERED_BYTES = 1 << 16


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A tensor whose copy to `device` does not wait for the steps that are in flight."""
    is_large = device.type == "cuda" and array.nbytes > _BUFFERED_BYTES
    return torch.from_numpy(array).pin_memory() if is_large else torch.from_numpy(array)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def _grown(table: Tensor, *sizes: int) -> Tensor:
    grown = table.new_zeros(sizes)
    grown[tuple(map(slice, table.shape))] = table
    return grown


class Tables:
    """Each has a row for each resident request.

    `slots[group, row, i]` is where token `i` is cached, and `texts[row, i]` is that token, or a
    draft of it. The others are for `ntcompile::sample`.
    """

    def __init__(
        self,
        spec: CacheSpec,
        vocabulary: int,
        device: torch.device,
        speculation: Speculation | None = None,
    ) -> None:
        self.spec, self.device, self._speculation = spec, device, speculation
        self._text_groups, groups = len(spec.windows), len(spec.page_bytes)
        self.state = torch.zeros(0, Column.COUNT, dtype=torch.int64, device=device)
        # A ring with the tokens of the step that the host reads, and of the one that is in flight.
        ring = 2 if speculation is None else 2 * speculation.count
        self.recent = torch.zeros(0, ring, dtype=torch.int64, device=device)
        self.numbers = torch.zeros(0, 4, dtype=torch.float32, device=device)
        self.marks = torch.zeros(0, vocabulary, dtype=torch.uint8, device=device)
        self.texts = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self.slots = torch.zeros(groups, 0, 0, dtype=torch.int32, device=device)

    def reserve(self, rows: int, length: int) -> bool:
        """Whether the tables had to move."""
        groups, old_rows, old_length = self.slots.shape
        if rows <= old_rows and length <= old_length:
            return False
        rows = power_of_two(rows, least=max(old_rows, _LEAST_ROWS))
        tables = self.state, self.recent, self.numbers, self.marks
        grown = (_grown(table, rows, table.shape[1]) for table in tables)
        self.state, self.recent, self.numbers, self.marks = grown
        length = power_of_two(length, least=max(old_length, _LEAST_LENGTH))
        self.slots = _grown(self.slots, groups, rows, length)
        self.texts = _grown(self.texts, rows, length)
        self.slots[:, NO_ROW, 0].fill_(SPARE_SLOT)
        self.numbers[NO_ROW, 0].fill_(1)
        for table, dims in ((self.state, [0]), (self.slots, [1, 2]), (self.texts, [0, 1])):
            for dim in dims:
                maybe_mark_dynamic(table, dim)
        return True

    def update(self, requests: Sequence[Request]) -> None:
        """List their new pages, and the settings and the last token of those that have none."""
        if fresh := [request for request in requests if not request.listed_pages]:
            self._write_settings(fresh)
            self._write_marks(list(filter(self._is_marked, fresh)))
        for request in (request for request in fresh if request.source_length):
            slots = upload(source_slots(request), self.device)
            self.slots[-1, request.row, : len(slots)] = slots
        width, hidden = self.slots.shape[2], []
        pages: list[tuple[int, ...]] = []
        for request in requests:
            start, first = request.row * width, request.listed_pages  # type: ignore[operator]
            if not first and request.hidden is not None:
                hidden.append(start + request.hidden)
            request.listed_pages = count = len(request.pages[0])
            places = range(start + first * PAGE_SIZE, start + count * PAGE_SIZE, PAGE_SIZE)
            pages += zip(places, *(own[first:] for own in request.pages[: self._text_groups]))
        firsts = np.array(pages, np.int32).T
        firsts[1:] *= PAGE_SIZE
        entries = (firsts[:, :, None] + np.arange(PAGE_SIZE, dtype=np.int32)).reshape(
            len(firsts), -1
        )
        if hidden:
            entries[1:, np.isin(entries[0], np.concatenate(hidden))] = EMPTY_SLOT
        listed = upload(entries, self.device)
        self.slots.flatten(1)[: self._text_groups, listed[0]] = listed[1:]

    def _is_marked(self, request: Request) -> bool:
        s = request.sampling
        has_bans = bool(s.suppressed) or s.min_length > len(request.tokens)
        # Only states need the device to find an end: a step past it harms no keys.
        return has_bans or s.penalty != 1 or bool(self.spec.states and request.ends)

    def _write_settings(self, requests: Sequence[Request]) -> None:
        integers, numbers = [], []
        for request in requests:
            s, last = request.sampling, min(request.cached, len(request.tokens)) - 1
            row = [last, request.max_length - 1, request.base or 0, request.source_length - 1]
            row += [self._speculation.first_token(request) if self._speculation else 0]
            row += [self.spec.state_row(request), request.position_shift]
            row += [self._is_marked(request), s.min_length, s.top_k, s.seed]
            integers.append([request.row, *row, request.tokens[last]])
            numbers.append([s.penalty, s.temperature, s.top_p, s.min_p])
        state = upload(np.array(integers, np.int64), self.device)
        self.state[state[:, 0]] = state[:, 1:-1]
        self.numbers[state[:, 0]] = upload(np.array(numbers, np.float32), self.device)
        self.texts[state[:, 0], state[:, 1 + Column.LAST]] = state[:, -1].int()
        for request in requests if self._speculation else ():  # Only drafters read earlier tokens.
            text = upload(np.array(request.tokens, np.int32), self.device)
            self.texts[request.row, : len(text)] = text

    def _write_marks(self, requests: Sequence[Request]) -> None:
        vocabulary = self.marks.shape[1]
        entries: list[Any] = []
        for request in requests:
            s = request.sampling
            seen = (*s.penalised, *request.tokens[request.prompt_length :])
            marks = dict.fromkeys(seen, SEEN)
            for bit, tokens in (
                (BANNED_EARLY, s.banned),
                (BANNED, s.suppressed),
                (ENDS, request.ends),
            ):
                marks |= {token: marks.get(token, 0) | bit for token in tokens}
            entries += ((request.row, *m) for m in marks.items() if 0 <= m[0] < vocabulary)
        if rows := [request.row for request in requests]:
            self.marks.index_fill_(0, upload(np.array(rows), self.device), 0)
            listed = upload(np.array(entries, np.int64).reshape(-1, 3), self.device)
            self.marks[listed[:, 0], listed[:, 1]] = listed[:, 2].to(torch.uint8)

    def snapshot(self) -> Tensor:
        """`recent`, with the index of each text's last token after it."""
        return torch.cat([self.recent, self.state[:, Column.LAST, None]], 1)

    def build_kernels(self, dtype: torch.dtype) -> None:
        """The sampler's, in other processes. They tell one row from a few and from many."""
        for count in (1, 2, 16) if self.device.type == "cuda" and runs_on(self.device) else ():
            logits = torch.empty(count, self.marks.shape[1], dtype=dtype, device="meta")
            call = self.sampling(logits, logits.new_empty(count, dtype=torch.int32))
            template = ahead.Template(call.map(ahead.Layout.of), device_info(self.device))
            ahead.build_later([template], {})

    def sampling(self, logits: Tensor, rows: Tensor) -> Sample[Tensor]:
        penalties, temperatures, top_ps, min_ps = self.numbers.T
        return Sample(
            logits=logits.float() if logits.dtype == torch.float64 else logits,
            rows=rows,
            bases=self.state[:, Column.BASE]
            if self.spec.states and len(logits) > len(rows)
            else None,
            last=self.state[:, Column.LAST],
            stops=self.state[:, Column.STOP],
            recent=self.recent,
            texts=self.texts,
            marks=self.marks,
            is_marked=self.state[:, Column.IS_MARKED],
            min_lengths=self.state[:, Column.MIN_LENGTH],
            top_ks=self.state[:, Column.TOP_K],
            seeds=self.state[:, Column.SEED],
            penalties=penalties,
            temperatures=temperatures,
            top_ps=top_ps,
            min_ps=min_ps,
        )
