"""Pad a step to one of a few sizes, and put its inputs in buffers whose addresses are fixed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntcompile._compat.dynamo import maybe_mark_dynamic
from ntcompile.generation.batch import Decode, Prefill, Prompts, pack, pad_left, stack
from ntcompile.generation.buckets import key_bucket, row_bucket, token_bucket
from ntcompile.generation.cache.spec import Group
from ntcompile.generation.protocols import Interface
from ntcompile.generation.rounds import LAG_WINDOW
from ntcompile.generation.scheduler import Step
from ntcompile.generation.tables import Tables, staged
from ntcompile.lowerings.arranging import power_of_two

# The size at which a step is traced.
_TYPICAL = 64
# A step with a larger mask keeps the GPU busy for long, and a CUDA graph would keep its memory.
_MAX_RECORDED_MASK = 1 << 25
# A longer chunk that cannot be padded seldom comes twice, and hides the host's time by itself.
_MAX_RECORDED_CHUNK = 256


def _first(buffer: Tensor, size: int) -> Tensor:
    view = buffer[:size].detach()  # Or Dynamo would guard on the buffer.
    maybe_mark_dynamic(view, 0)
    return view


class Filled(NamedTuple):
    """A step whose inputs are in the buffers. A replay needs no tensors, so they come on demand."""

    sizes: tuple[int, ...]
    tensors: Callable[..., Any]
    # The rows of the tables that get a token.
    rows: Callable[[], Tensor]
    is_compiled: bool = True
    is_recorded: bool = True


class Inputs:
    """`on_move` is called when a buffer must grow. A step with no requests changes nothing."""

    def __init__(self, interface: Interface, tables: Tables, on_move: Callable[[], None]) -> None:
        self.interface, self.tables, self._on_move = interface, tables, on_move
        self.buffers: dict[Hashable, Tensor] = {}
        self._decoding: list[Any] = []
        self._drafts = torch.arange(LAG_WINDOW, device=tables.device)[:, None].repeat(1, 2)

    def buffer(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """One for all sizes of a step."""
        if name not in self.buffers or len(self.buffers[name]) < shape[0]:
            self._on_move()
            rows = power_of_two(shape[0], least=1 if dtype.is_floating_point else 4096)
            device = self.tables.device
            self.buffers[name] = torch.zeros(rows, *shape[1:], dtype=dtype, device=device)
        return self.buffers[name]

    def _fill(self, name: Hashable, values: Any, size: int) -> Tensor:
        """A buffer that holds `values`, and then zeros up to `size`."""
        padded = np.zeros((size, *np.shape(values)[1:]), np.int32)
        padded[: len(values)] = values
        buffer = self.buffer((name, padded.shape[1:]), padded.shape, torch.int32)
        buffer[:size].copy_(staged(padded, buffer.device), non_blocking=True)
        return buffer

    def _counting(self, size: int) -> Tensor:
        """A buffer of at least `size` whose values are their places."""
        if len(self.buffers.get(("indices", ()), ())) < size:
            self._fill("indices", np.arange(power_of_two(size, 4096)), power_of_two(size, 4096))
        return self.buffers["indices", ()]

    def prefill(self, step: Step, groups: tuple[Group, ...], has_states: bool) -> Filled:
        interface, (queries, keys) = self.interface, pack(step.chunks, groups)
        ends = np.cumsum([chunk.stop - chunk.start for chunk in step.chunks], dtype=np.int32) - 1
        is_packed = interface.is_packed or step.is_for_drafter
        pads_left = interface.pads_prompts and not step.is_for_drafter
        # Padding would enter the states, unless it comes first and they are still zero.
        is_exact = has_states or not interface.reads_prompts
        is_exact &= not (pads_left and all(chunk.may_follow_padding for chunk in step.chunks))
        tokens = len(queries) or _TYPICAL
        tokens = tokens if is_exact else token_bucket(tokens)
        widths = [key_bucket(len(part) + tokens - len(queries)) for part in keys]
        hides_tokens = pads_left or (is_exact and any(chunk.hides_tokens for chunk in step.chunks))
        if pads_left:
            ends += tokens - len(queries)
            queries, keys = pad_left(queries, keys[0], tokens, widths[0])
        elif is_exact and step.chunks and (hides_tokens or not is_packed):
            widths = list(map(len, keys))
        elif not is_packed:  # The model takes a key's place for its position.
            tokens = min(tokens, interface.max_length - len(keys[0]) + len(queries))
            widths = [min(widths[0], interface.max_length)]
        hides_tokens &= is_packed  # Any other model always gets such a mask.

        outputs = row_bucket(max(len(step.sampled), 2))
        is_sampled = np.array([c.stop == len(c.request.tokens) for c in step.chunks], bool)
        sizes = tokens, outputs, outputs, *widths
        parts = queries, ends[is_sampled], [request.row for request in step.sampled], *keys
        buffers = [self._fill(place, *pair) for place, pair in enumerate(zip(parts, sizes))]
        row = None
        if has_states:
            own = [self.tables.spec.state_row(chunk.request) for chunk in step.chunks]
            row = self._fill("state row", own, 1)[:1].detach()

        def tensors() -> Prefill:
            queries, ends, _, *keys = map(_first, buffers, sizes)
            return Prefill(groups, queries, keys, ends, row, hides_tokens)

        # A model takes another branch for these, and they are too rare for graphs of their own.
        is_compiled = tokens > 1 and hides_tokens == pads_left
        is_short = tokens * max(widths) <= _MAX_RECORDED_MASK
        is_short &= not is_exact or tokens <= _MAX_RECORDED_CHUNK
        return Filled(sizes, tensors, lambda: _first(buffers[2], outputs), is_compiled, is_short)

    def prompts(self, step: Step) -> Filled:
        rows, width = len(step.chunks), step.padded_width
        values = stack(step.chunks, self.tables.spec, width).reshape(rows * width, -1)
        prompts = self._fill("prompts", values, len(values))
        sampled = self._fill("sampled", [request.row for request in step.sampled], rows)

        def tensors() -> Prompts:
            view = prompts[: len(values)].unflatten(0, (rows, width)).detach()
            maybe_mark_dynamic(view, (0, 1))
            return Prompts(view)

        return Filled((rows, width), tensors, lambda: _first(sampled, rows))

    def _widths(self, step: Step, groups: Sequence[Group], count: int) -> list[int]:
        interface, length = self.interface, max(step.indices, default=_TYPICAL - 1)
        width = key_bucket(length) if interface.pads_keys else length
        if not interface.is_packed:
            width = min(width, interface.max_length)
        widths = [min(width, key_bucket((window or width) + count - 1)) for _, window in groups]
        if interface.cache.cross:
            source = max((request.source_length for request in step.sampled), default=_TYPICAL)
            widths.append(key_bucket(source) if interface.masks_sources else source)
        return widths

    def decode(
        self, step: Step, size: int, groups: tuple[Group, ...], count: int = 1, lags: bool = False
    ) -> Filled:
        """For a drafter, `tensors` takes the number of drafts so far."""
        if (rows := [size, *(request.row for request in step.sampled)]) != self._decoding:
            self._fill("rows", rows[1:], size)
            self._decoding = rows
        widths, tables = self._widths(step, groups, count), self.tables
        self._counting(max(widths, default=1))

        def own_rows() -> Tensor:
            return _first(self.buffers["rows", ()], size)

        def tensors(drafts: int | None = None) -> Decode:
            keys = [_first(self._counting(1), width) for width in widths]
            step = Decode(groups, own_rows(), keys, tables.state, tables.slots, tables.texts)
            # A row of the buffer each, since Inductor expects its inputs to be aligned.
            so_far = None if drafts is None else self._drafts[drafts, 0].detach()
            return step._replace(span=count, lags=lags, drafts=so_far)

        return Filled((size, *widths), tensors, own_rows, True, self.interface.pads_keys)
