"""The inputs of a step: what the host prepares, and what the compiled function makes of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntcompile._compat.dynamo import check
from ntcompile.generation.cache.pages import slots_of
from ntcompile.generation.cache.pools import writable
from ntcompile.generation.cache.spec import EMPTY_SLOT
from ntcompile.generation.scheduler import Chunk
from ntcompile.generation.tables import LAST, POSITION_SHIFT, RECENT, RING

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
    # Where each row's states are kept, and whether they hold any earlier tokens.
    rows: Tensor | None = None
    has_past: bool = True


class Decode(NamedTuple):
    """One token for each of `rows` of the tables. `keys` counts each group's keys from zero."""

    rows: Tensor
    keys: list[Tensor]
    state: Tensor
    slots: Tensor

    def batch(self, windows: Sequence[int | None]) -> Batch:
        check(self.state.shape[0] == self.slots.shape[1])
        rows = self.rows[:, None]
        last = self.state[rows, LAST]
        token = self.state[rows, RECENT + last % RING]
        groups = []
        for table, keys, window in zip(self.slots, self.keys, windows):
            indices = keys + (0 if window is None else (last + 1 - window).clamp(min=0))
            reads = table[rows, indices.minimum(last)].where(indices <= last, EMPTY_SLOT)
            groups.append(Access(writable(table[rows, last]), reads, reads[:, None] != EMPTY_SLOT))
        positions = last + self.state[rows, POSITION_SHIFT]
        return Batch(token.maximum(~token), positions, groups, last[0, 0], rows=self.rows)


class Prefill(NamedTuple):
    """Chunks of prompts, end to end in one row. `keys` has each group's slots, text after text."""

    queries: Tensor
    keys: list[Tensor]
    outputs: Tensor
    # As in `Batch`. With states, the chunk is one text's, and has no padding.
    rows: Tensor | None = None
    has_past: bool = True

    def batch(self, windows: Sequence[int | None]) -> Batch:
        columns, groups = self.queries.T[:, None], []
        for group, keys in enumerate(self.keys):
            slots, first, last = columns[_GROUPS + 3 * group :][:3]
            places = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
            is_own = (places >= first[..., None]) & (places <= last[..., None])
            groups.append(Access(writable(slots), keys[None], is_own & (keys != EMPTY_SLOT)))
        tokens, positions = columns[_TOKEN].long(), columns[_POSITION].long()
        length = columns[_INDEX, 0, 0].long()
        return Batch(tokens, positions, groups, length, self.outputs, self.rows, self.has_past)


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
    return np.concatenate(queries), [np.concatenate(parts) for parts in keys]
