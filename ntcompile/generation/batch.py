"""The inputs of a step: what the host prepares, and what the compiled function makes of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntcompile._compat.dynamo import check
from ntcompile.generation.cache.pages import slots_of, source_slots
from ntcompile.generation.cache.pools import writable
from ntcompile.generation.cache.spec import EMPTY_SLOT, CacheSpec, Group
from ntcompile.generation.scheduler import Chunk
from ntcompile.generation.tables import Column
from ntcompile.ops.sampling import NO_ROW

# The columns of `Prefill.queries`. After them come, for each group of layers, the token's slot and
# the first and the last of the step's keys that it sees.
_TOKEN, _POSITION, _INDEX, _GROUPS = range(4)


class Access(NamedTuple):
    """How a group of layers uses its pool: it writes [rows, tokens], then reads [rows, keys]."""

    writes: Tensor
    reads: Tensor
    # [rows, tokens, keys]
    mask: Tensor


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    groups: list[Access]
    # How many tokens precede the first one, in the first row's text.
    length: Tensor
    # The rows of the pools that each text's states are read from, and written to.
    read_rows: Any
    written_rows: Any
    # The slots of the encoder's output, as [rows, keys].
    source: Any
    # The tokens of each row whose logits are wanted, if not all are.
    outputs: Tensor | None = None
    # Whether the states must skip some of its tokens. Its keys then end with its last token.
    hides_tokens: bool = False
    # Whether it is a text's first token, and nothing else.
    is_first_token: bool = False


class Decode(NamedTuple):
    """The last tokens of `rows` of the tables. `keys` counts each group's keys from zero."""

    groups: tuple[Group, ...]
    rows: Tensor
    keys: list[Tensor]
    state: Tensor
    slots: Tensor
    texts: Tensor
    # How many tokens of each text it reads. See `rounds.py` for a step that `lags`.
    span: int = 1
    lags: bool = False
    # For a drafter: how many drafts follow the text's last token so far.
    drafts: Tensor | None = None

    def column(self, column: int) -> Tensor:
        return self.state[self.rows[:, None], column]

    @property
    def newest(self) -> Tensor:
        """The index of each text's last token, or of its last draft."""
        last = self.column(Column.LAST)
        return last if self.drafts is None else last + self.drafts

    @property
    def indices(self) -> Tensor:
        """Of the tokens that it reads, as [rows, span]."""
        start = self.column(Column.LAST)
        if self.lags:
            start = start - (start - self.column(Column.BASE)) % self.span
        elif self.drafts is not None:
            start = self.newest + 1 - self.span
        return start + torch.arange(self.span, device=start.device) if self.span > 1 else start

    def slots_at(self, table: int, indices: Tensor, first: Any, last: Tensor) -> Tensor:
        """Only the tokens from `first` to `last` exist."""
        slots = self.slots[table][self.rows[:, None], indices.minimum(last).clamp(min=0)]
        exists = indices <= last if first is None else (indices <= last) & (indices >= first)
        return slots.where(exists, EMPTY_SLOT)

    def append_draft(self, tokens: Tensor, offsets: Any = 0) -> None:
        indices = (self.newest + 1 + offsets).clamp(max=self.texts.shape[1] - 1)
        self.texts[self.rows[:, None], indices] = tokens.to(self.texts.dtype)

    def _access(self, group: Group, keys: Tensor, indices: Tensor, first: Any, last: Any) -> Access:
        table, window = group
        seen = keys + (0 if window is None else (indices[:, :1] + 1 - window).clamp(min=0))
        writes, reads = (self.slots_at(table, own, first, last) for own in (indices, seen))
        mask = reads[:, None] != EMPTY_SLOT
        if self.span > 1:
            distances = indices[:, :, None] - seen[..., None, :]
            mask = mask & (distances >= 0) & (distances < window if window else True)
        return Access(writable(writes), reads, mask)

    def _state_rows(self) -> tuple[Tensor, Tensor]:
        rows, last = self.column(Column.STATE_ROW), self.column(Column.LAST)
        if self.lags:
            rows = rows ^ (last - self.column(Column.BASE)) // self.span % 2
            return rows[:, 0], rows[:, 0] ^ 1
        # The host launches a step before it knows that the text has ended.
        return rows[:, 0], rows.where(last < self.column(Column.STOP), NO_ROW)[:, 0]

    def batch(self, first: Any = None) -> Batch:
        """The tokens before `first` are hidden."""
        for size in (self.slots.shape[1], self.texts.shape[0]):
            check(self.state.shape[0] == size)
        indices = within = self.indices
        last = indices[:, -1:]
        if self.span > 1:  # A text has no pages past its end, and the model may have no positions.
            last = last.minimum(self.column(Column.STOP) - 1).clamp(min=0)
            within = indices.minimum(last).clamp(min=0)
            first = 0 if first is None else first
        groups = [self._access(*pair, indices, first, last) for pair in zip(self.groups, self.keys)]
        source = None
        if len(self.keys) > len(self.groups):
            source = self.slots_at(-1, self.keys[-1], None, self.column(Column.SOURCE_LAST))
        tokens = self.texts[self.rows[:, None], within].long()
        positions = within + self.column(Column.POSITION_SHIFT)
        if self.span > 1:
            positions = positions.clamp(min=0)
        return Batch(tokens, positions, groups, indices[0, 0], *self._state_rows(), source)


class Prefill(NamedTuple):
    """Chunks of prompts, end to end in one row. `keys` has each group's slots, text after text."""

    groups: tuple[Group, ...]
    queries: Tensor
    keys: list[Tensor]
    outputs: Tensor
    # With states, the chunk is one text's, and no padding follows it. This is their row.
    state_row: Tensor | None
    hides_tokens: bool
    is_first_token: bool

    @property
    def previous_slots(self) -> Tensor:
        """In the first group, the slot of the token before each one, in a chunk of one text."""
        return self.keys[0][(self.queries[None, :, _GROUPS + 2] - 1).clamp(min=0)]

    def batch(self) -> Batch:
        columns, groups = self.queries.T[:, None], []
        for group, keys in enumerate(self.keys[: len(self.groups)]):
            slots, first, last = columns[_GROUPS + 3 * group :][:3]
            places = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
            is_own = (places >= first[..., None]) & (places <= last[..., None])
            groups.append(Access(writable(slots), keys[None], is_own & (keys != EMPTY_SLOT)))
        tokens, positions = columns[_TOKEN].long(), columns[_POSITION].long()
        length, row = columns[_INDEX, 0, 0].long(), self.state_row
        source = self.keys[-1][None] if len(self.keys) > len(self.groups) else None
        batch = Batch(tokens, positions, groups, length, row, row, source, self.outputs)
        return batch._replace(hides_tokens=self.hides_tokens, is_first_token=self.is_first_token)


class Prompts(NamedTuple):
    """Whole prompts of a model with states, a row each, padded on the left."""

    # [rows, tokens, 4]: the token, its position, its slot, and the row of its text's states.
    prompts: Tensor

    def batch(self) -> Batch:
        tokens, positions, slots, rows = self.prompts.long().unbind(2)
        groups = [Access(writable(slots), slots, (slots != EMPTY_SLOT)[:, None])]
        batch = Batch(tokens, positions, groups, rows.new_zeros(()), rows[:, -1], rows[:, -1], None)
        return batch._replace(outputs=rows.new_full((1,), rows.shape[1] - 1), hides_tokens=True)


def stack(chunks: Sequence[Chunk], spec: CacheSpec, width: int) -> np.ndarray:
    """The tensor of `Prompts`."""
    prompts = np.zeros((len(chunks), width, 4), np.int32)
    for row, (request, _, stop, _) in zip(prompts, chunks):
        slots, states = slots_of(request, 0, 0, stop), np.full(stop, spec.state_row(request))
        row[-stop:] = np.c_[request.tokens[:stop], request.positions_of(0, stop), slots, states]
    return prompts


def pack(chunks: Sequence[Chunk], groups: Sequence[Group]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The `queries` and the `keys` of a `Prefill`."""
    queries = [np.zeros((0, _GROUPS + 3 * len(groups)), np.int32)]
    keys = [[np.zeros(0, np.int32)] for _ in groups]
    counts = [0] * len(groups)
    for request, start, stop, first in chunks:
        indices = np.arange(start, stop)
        columns: list[Any] = [
            request.tokens[start:stop],
            request.positions_of(start, stop),
            indices,
        ]
        for place, (table, window) in enumerate(groups):
            firsts = np.maximum(indices + 1 - (window or stop), first)
            # One key more than a drafting head sees, for the token before its first.
            earliest = max(firsts[0] - bool(first), 0)
            slots = slots_of(request, table, earliest, stop)
            shift = counts[place] - earliest
            columns += slots[start - stop :], firsts + shift, indices + shift
            keys[place].append(slots)
            counts[place] += len(slots)
        queries.append(np.stack(columns, 1).astype(np.int32))
    keys += [[source_slots(chunk.request)] for chunk in chunks if chunk.request.source_length]
    return np.concatenate(queries), [np.concatenate(parts) for parts in keys]


def pad_left(
    queries: np.ndarray, keys: np.ndarray, tokens: int, width: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Those of one chunk and one group, after hidden tokens. The keys end with the last token."""
    queries = np.pad(queries, ((tokens - len(queries), 0), (0, 0)))
    queries[:, _INDEX] = np.arange(width - tokens, width)
    return queries, [np.pad(keys, (width - len(keys), 0), constant_values=EMPTY_SLOT)]
