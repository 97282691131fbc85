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


class _Shape(NamedTuple):
    """Of a prefill step: how many tokens it has with its padding, and how many keys a group."""

    tokens: int
    widths: list[int]
    hides_tokens: bool = False
    # Whether it has no padding, which would enter the states.
    is_exact: bool = False


def _shape_padded_on_the_left(step: Step, length: int, key_counts: list[int]) -> _Shape:
    """Padding stays out of the states only while they are zero."""
    is_exact = not all(chunk.may_follow_padding for chunk in step.chunks)
    tokens = length if is_exact else token_bucket(length or _TYPICAL)
    widths = [key_bucket(count + tokens - length) for count in key_counts]
    return _Shape(tokens, widths, hides_tokens=True, is_exact=is_exact)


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

    def _exact_shape(
        self, step: Step, length: int, key_counts: list[int], is_packed: bool
    ) -> _Shape:
        if not step.chunks:
            return self._shape_padded_on_the_right(0, key_counts, is_packed)._replace(is_exact=True)
        # A model that is not packed always gets a mask of the hidden tokens.
        hides_tokens = is_packed and any(chunk.hides_tokens for chunk in step.chunks)
        widths = list(map(key_bucket, key_counts)) if is_packed and not hides_tokens else key_counts
        return _Shape(length, widths, hides_tokens, is_exact=True)

    def _shape_padded_on_the_right(
        self, length: int, key_counts: list[int], is_packed: bool
    ) -> _Shape:
        tokens, limit = token_bucket(length or _TYPICAL), self.interface.max_length
        widths = [key_bucket(count + tokens - length) for count in key_counts]
        if is_packed:
            return _Shape(tokens, widths)
        # The model takes a key's place for its position.
        return _Shape(min(tokens, limit - key_counts[0] + length), [min(widths[0], limit)])

    def prefill(self, step: Step, groups: tuple[Group, ...], has_states: bool) -> Filled:
        interface, (queries, keys) = self.interface, pack(step.chunks, groups)
        ends = np.cumsum([chunk.stop - chunk.start for chunk in step.chunks], dtype=np.int32) - 1
        counts = len(queries), list(map(len, keys))
        is_packed = interface.is_packed or step.is_for_drafter
        if pads_left := interface.pads_prompts and not step.is_for_drafter:
            shape = _shape_padded_on_the_left(step, *counts)
            ends += shape.tokens - len(queries)
            queries, keys = pad_left(queries, keys[0], shape.tokens, shape.widths[0])
        elif has_states or not interface.reads_prompts:
            shape = self._exact_shape(step, *counts, is_packed)
        else:
            shape = self._shape_padded_on_the_right(*counts, is_packed)
        tokens, widths, hides_tokens, is_exact = shape

        outputs = row_bucket(max(len(step.sampled), 2))
        is_sampled = np.array([c.stop == len(c.request.tokens) for c in step.chunks], bool)
        sizes = tokens, outputs, outputs, *widths
        parts = queries, ends[is_sampled], [request.row for request in step.sampled], *keys
        buffers = [self._fill(place, *pair) for place, pair in enumerate(zip(parts, sizes))]
        row = None
        if has_states:
            own = [self.tables.spec.state_row(chunk.request) for chunk in step.chunks]
            row = self._fill("state row", own, 1)[:1].detach()

        is_first_token = tokens == 1 and step.chunks[0].request.is_first(step.chunks[0].start)

        def tensors() -> Prefill:
            queries, ends, _, *keys = map(_first, buffers, sizes)
            return Prefill(groups, queries, keys, ends, row, hides_tokens, is_first_token)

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
