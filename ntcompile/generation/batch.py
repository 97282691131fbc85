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
from ntcompile.generation.cache.spec import EMPTY_SLOT
from ntcompile.generation.scheduler import Chunk
from ntcompile.generation.tables import LAST, POSITION_SHIFT, RECENT, RING, SOURCE_LAST, STOP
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
    # The tokens whose logits are wanted, in a step of one row.
    outputs: Tensor | None = None
    # The rows of the pools that each text's states are read from, and written to.
    read_rows: Any = None
    written_rows: Any = None
    # The slots of the encoder's output, as [rows, keys].
    source: Any = None
    # Whether the states must skip some of its tokens. Its keys then end with its last token.
    hides_tokens: bool = False


class Decode(NamedTuple):
    """One token for each of `rows` of the tables. `keys` counts each group's keys from zero."""

    rows: Tensor
    keys: list[Tensor]
    state: Tensor
    slots: Tensor

    def _reads(self, group: int, indices: Tensor, last: Tensor) -> Tensor:
        slots = self.slots[group][self.rows[:, None], indices.minimum(last)]
        return slots.where(indices <= last, EMPTY_SLOT)

    def batch(self, windows: Sequence[int | None]) -> Batch:
        check(self.state.shape[0] == self.slots.shape[1])
        rows = self.rows[:, None]
        last = self.state[rows, LAST]
        token = self.state[rows, RECENT + last % RING]
        groups = []
        for group, (keys, window) in enumerate(zip(self.keys, windows)):
            indices = keys + (0 if window is None else (last + 1 - window).clamp(min=0))
            writes, reads = self.slots[group][rows, last], self._reads(group, indices, last)
            groups.append(Access(writable(writes), reads, reads[:, None] != EMPTY_SLOT))
        source = None
        if len(self.keys) > len(windows):
            source = self._reads(-1, self.keys[-1], self.state[rows, SOURCE_LAST])
        positions = last + self.state[rows, POSITION_SHIFT]
        # The host launches a step before it knows that the text has ended.
        written = self.rows.where((last < self.state[rows, STOP])[:, 0], NO_ROW)
        return Batch(
            token.maximum(~token), positions, groups, last[0, 0], None, self.rows, written, source
        )


class Prefill(NamedTuple):
    """Chunks of prompts, end to end in one row. `keys` has each group's slots, text after text."""

    queries: Tensor
    keys: list[Tensor]
    outputs: Tensor
    # With states, the chunk is one text's, and has no padding. This is its row.
    row: Tensor | None
    hides_tokens: bool

    def batch(self, windows: Sequence[int | None]) -> Batch:
        columns, groups = self.queries.T[:, None], []
        for group, keys in enumerate(self.keys[: len(windows)]):
            slots, first, last = columns[_GROUPS + 3 * group :][:3]
            places = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
            is_own = (places >= first[..., None]) & (places <= last[..., None])
            groups.append(Access(writable(slots), keys[None], is_own & (keys != EMPTY_SLOT)))
        tokens, positions = columns[_TOKEN].long(), columns[_POSITION].long()
        length = columns[_INDEX, 0, 0].long()
        source = self.keys[-1][None] if len(self.keys) > len(windows) else None
        return Batch(
            tokens,
            positions,
            groups,
            length,
            self.outputs,
            self.row,
            self.row,
            source,
            self.hides_tokens,
        )


def pack(
    chunks: Sequence[Chunk], windows: Sequence[int | None]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The `queries` and the `keys` of a `Prefill`."""
    queries = [np.zeros((0, _GROUPS + 3 * len(windows)), np.int32)]
    keys = [[np.zeros(0, np.int32)] for _ in windows]
    counts = [0] * len(windows)
    for request, start, stop in chunks:
        indices = np.arange(start, stop)
        columns: list[Any] = [
            request.tokens[start:stop],
            request.positions_of(start, stop),
            indices,
        ]
        for group, window in enumerate(windows):
            firsts = np.maximum(indices + 1 - (window or stop), 0)
            slots = slots_of(request, group, firsts[0], stop)
            shift = counts[group] - firsts[0]
            columns += slots[start - stop :], firsts + shift, indices + shift
            keys[group].append(slots)
            counts[group] += len(slots)
        queries.append(np.stack(columns, 1).astype(np.int32))
    keys += [[source_slots(request)] for request, _, _ in chunks if request.source_length]
    return np.concatenate(queries), [np.concatenate(parts) for parts in keys]
