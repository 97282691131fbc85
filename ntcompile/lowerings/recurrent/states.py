"""Where a row of the batch finds its state, and where it leaves the next one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps

_ROWS_AT_ONCE = 128
_COPIED_AT_ONCE = 2048
_COPIERS = 8


def with_pointers(tensors: Operands, arranged: Operands) -> Operands:
    """The application reaches all other tensors through their pointers."""
    return {name: as_pointer(x) for name, x in tensors.items() if name not in arranged} | arranged


def offset(tensor: Tile, second: Tile, third: Tile = None, fourth: Tile = None) -> Tile:
    """That of some elements within one row of the first dimension."""
    total = second * tensor.source.stride(1)
    if third is not None:
        total = total + third * tensor.source.stride(2)
    if fourth is not None:
        total = total + fourth * tensor.source.stride(3)
    return total


def row_of(tensor: Tile, row: Tile) -> Tile:
    return tensor.source.data_ptr() + row * tensor.source.stride(0)


def address(
    tensor: Tile, first: Tile, second: Tile, third: Tile = None, fourth: Tile = None
) -> Tile:
    return row_of(tensor, first) + offset(tensor, second, third, fourth)


@dataclass(frozen=True)
class State:
    """The operands of one state. In a pool, `old` and `new` are the same.

    A row that is read by one row of the batch and written by another has been copied to `stash`.
    """

    old: Any = None
    new: Any = None
    read: Any = None
    write: Any = None
    stash: Any = None

    def _wrapped(self, rows: Tile) -> Tile:
        return ntl.where(rows < 0, rows + self.old.source.shape[0], rows)

    def _row(self, rows: Tile, batch: Tile, is_guess: bool = False) -> Tile:
        if rows is None:
            return batch
        row = self._wrapped(ntl.load(row_of(rows, batch), volatile=is_guess))
        return ntl.where((row >= 0) & (row < self.old.source.shape[0]), row, 0)

    def check(self, batch: Tile) -> None:
        """Kernel: last of all, so that no load waits for it. Row zero has stood in meanwhile."""
        for rows in (self.read, self.write):
            if rows is not None:
                row = self._wrapped(ntl.load(row_of(rows, batch)))
                inside = (row >= 0) & (row < self.old.source.shape[0])
                ntl.device_assert(inside, "index out of bounds: the pool of states has no such row")

    def _is_displaced(self, batch: Tile) -> Tile:
        row = self._row(self.read, batch)
        is_displaced = row != self._row(self.write, batch)
        if is_displaced:  # Most rows stay where they are, and their loads wait for no search.
            writers = ntl.zeros((_ROWS_AT_ONCE,), ntl.int32)
            for first in range(0, self.write.source.shape[0], _ROWS_AT_ONCE):
                others = first + ntl.arange(0, _ROWS_AT_ONCE)
                inside = others < self.write.source.shape[0]
                written = self._wrapped(ntl.load(row_of(self.write, others), mask=inside, other=0))
                writers += ntl.cast(inside & (written == row), ntl.int32)
            is_displaced = ntl.sum(writers) > 0
        return is_displaced

    def guess(self, batch: Tile) -> Tile:
        """Kernel: where `source` will probably be, asked while the index may still change."""
        return row_of(self.old, self._row(self.read, batch, True))

    def source(self, batch: Tile) -> Tile:
        """Kernel: the address of the row's state, which has the strides of `old`."""
        if self.old is None:
            return None
        start = row_of(self.old, self._row(self.read, batch))
        if self.stash is None:
            return start
        return ntl.where(self._is_displaced(batch), row_of(self.stash, batch), start)

    def load(self, batch: Tile, head: Tile, elements: Tile, columns: Tile, inside: Tile) -> Tile:
        """Kernel: some columns of a head's matrix."""
        if self.old is None:
            return ntl.zeros(inside.shape, ntl.float32)
        places = self.source(batch) + offset(self.old, head, elements, columns)
        return f32(ntl.load(places, mask=inside, other=0))

    def target(self, batch: Tile) -> Tile:
        """Kernel: the address of its next state, which has the strides of `new`."""
        return row_of(self.new, self._row(self.read if self.write is None else self.write, batch))


def bind_state(binding: Binding, old: Tensor | None, new: Tensor | None, rows: Any) -> State:
    """`rows` is None, unless `old` is a pool."""

    def bound(tensor: Tensor | None, role: str) -> Any:
        if tensor is None:
            return None
        length = f"{role}{len(binding.tensors)}_rows"
        return binding.operand(tensor, " ".join([length, *"_" * (tensor.ndim - 1)]), role)

    state = State(bound(old, "old"))
    if rows is None:
        return replace(state, new=bound(new, "new"))
    state = replace(state, new=state.old, read=bound(rows.read, "read"))
    if old is None or rows.write is None:
        return state
    state = replace(state, write=bound(rows.write, "write"))
    if len(rows.write) == 1:
        return state
    stash = old.new_empty_strided((len(rows.write), _extent(old)), (old.stride(0), 1))
    return replace(state, stash=bound(stash, "stash"))


def bind_matrices(binding: Binding, call: Recurrence[Tensor], outputs: list[Tensor]) -> State:
    """A recurrence's state, with a row for each element of a key."""
    old, new = call.state, outputs[1] if call.state_dtype and not call.mutates else None
    old, new = (x.mT if x is not None and call.transposed else x for x in (old, new))
    return bind_state(binding, old, new, getattr(call, "rows", None))


def _extent(pool: Tensor) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(pool.shape[1:], pool.stride()[1:]))


@dataclass(frozen=True, kw_only=True)
class StashConfig(Config):
    states: tuple[State, ...]


def arrangement(config: StashConfig, tensors: Operands) -> Operands:
    return with_pointers(tensors, {"copiers": tiled(tensors["copiers"], 1)})


def application(config, copiers) -> None:
    pdl_begin(config)
    batch = copiers.offsets(0)
    share = ntl.program_id(0) % _COPIERS * _COPIED_AT_ONCE
    for state in config.states:
        if state._is_displaced(batch):
            source = row_of(state.old, state._row(state.read, batch))
            for first in range(share, state.stash.source.shape[1], _COPIERS * _COPIED_AT_ONCE):
                places = first + ntl.arange(0, _COPIED_AT_ONCE)
                inside = places < state.stash.source.shape[1]
                values = ntl.load(source + places, mask=inside)
                ntl.store(row_of(state.stash, batch) + places, values, mask=inside)


KERNEL = Kernel("stash_states", arrangement, application, copiers="batch _")


def stashing(gpu: DeviceInfo, binding: Binding, *states: State) -> Steps:
    """The launch that must come before a kernel that reads these states, if any."""
    if not (stashed := tuple(state for state in states if state.stash is not None)):
        return []
    tensors = {s: binding.tensors[s] for state in stashed for s in vars(state).values()}
    copiers = tensors[stashed[0].write][:, None].expand(-1, _COPIERS)
    return [KERNEL(StashConfig(states=stashed, pdl=gpu.has_pdl), tensors, copiers=copiers)]
