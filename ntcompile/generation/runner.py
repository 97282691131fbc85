"""Run the scheduler's steps on the device."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ntcompile._compat.dynamo import maybe_mark_dynamic
from ntcompile.errors import Unsupported
from ntcompile.generation.batch import Batch, Decode, Prefill, pack
from ntcompile.generation.bound import Bound, Graph
from ntcompile.generation.buckets import key_bucket, row_bucket, token_bucket
from ntcompile.generation.cache.pools import Pools
from ntcompile.generation.cache.spec import PAGE_SIZE, CacheSpec
from ntcompile.generation.compiled import Backend, CompiledStep
from ntcompile.generation.graphs import Graphs, warn_unrecorded
from ntcompile.generation.request import Request
from ntcompile.generation.scheduler import Step
from ntcompile.generation.tables import RECENT, RING, Tables, staged
from ntcompile.lowerings.arranging import power_of_two
from ntcompile.ops import Checksum

_LOG = logging.getLogger("ntcompile")
PREFILL, ONE_ROW, ROWS = "prefill", "the decode step for one row", "the decode step"
# A step with a larger mask keeps the GPU busy for long, and a CUDA graph would keep its memory.
_MAX_RECORDED_MASK = 1 << 25
# A longer chunk that cannot be padded seldom comes twice, and hides the host's time by itself.
_MAX_RECORDED_CHUNK = 256
_TYPICAL = 64


class Overlay(Protocol):
    """The modules that the engine runs in place of some of the model's own."""

    def applied_to(self, model: Any) -> Any: ...
    def stretch_to(self, model: Any, length: int) -> None:
        """Set RoPE's frequencies for the next steps."""


class Interface(Hashable, Protocol):
    """All that the engine knows of a kind of model."""

    @property
    def cache(self) -> CacheSpec: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def logits_dtype(self) -> torch.dtype: ...
    @property
    def max_length(self) -> int: ...
    @property
    def is_packed(self) -> bool:
        """Whether a step may hold texts of different lengths."""

    @property
    def pads_keys(self) -> bool:
        """If not, each length is a size of its own, and so no step is recorded."""

    @property
    def masks_sources(self) -> bool:
        """Whether it may also hold encoder's outputs of different lengths, and pad them."""

    @property
    def reads_prompts(self) -> bool:
        """Whether a step may read several tokens of a text."""

    def new_overlay(self) -> Overlay: ...
    def forward(
        self, model: Any, pools: list[list[Tensor]], states: list[Tensor], batch: Batch
    ) -> Tensor:
        """Cache the batch's tokens, and give a row of logits for each output."""


def _step(
    model: Any, interface: Interface, pools: Any, states: Any, inputs: Decode | Prefill
) -> Tensor:
    return interface.forward(model, pools, states, inputs.batch(interface.cache.windows))


@functools.lru_cache(maxsize=64)
def _compiled(
    kind: str, model_type: type, interface: Interface, backend: Backend, device: torch.device
) -> CompiledStep:
    """Models of one kind share it. Dynamo's guards tell whether they share its graphs too."""
    return CompiledStep(_step, backend, f"{kind} of {model_type.__name__}", interface, device)


def _first(buffer: Tensor, size: int) -> Tensor:
    view = buffer[:size].detach()  # Or Dynamo would guard on the buffer.
    maybe_mark_dynamic(view, 0)
    return view


class _Call(NamedTuple):
    """A step whose inputs are in the buffers."""

    kind: str
    sizes: tuple[int, ...]
    # A replay needs neither the inputs nor the rows that are sampled, so they are made on demand.
    tensors: Callable[[], tuple[Decode | Prefill, Tensor]]
    is_compiled: bool = True
    is_recorded: bool = True


class Launched(NamedTuple):
    """A step in flight: the requests that it samples, as they were, and their tokens' indices."""

    requests: list[Request]
    rows: list[Any]
    revisions: list[int]
    indices: list[int]
    state: Tensor
    logits: Tensor | None
    done: torch.cuda.Event | None


class Runner:
    """With no `backend`, it runs the model in eager. It does not keep the model alive."""

    def __init__(
        self, model: Any, interface: Interface, device: torch.device, backend: Backend | None
    ) -> None:
        self._model, self.interface = weakref.ref(model), interface
        self.device, self.backend, self.is_eager = device, backend, backend is None
        self.windows = interface.cache.windows
        self._compiles_prefill = interface.reads_prompts
        self._overlay, self._rope_length = interface.new_overlay(), -1
        self.pools = Pools(interface.cache, device)
        self.tables = Tables(interface.cache, interface.vocabulary, device)
        self.graphs = Graphs(device)
        self._buffers: dict[Hashable, Tensor] = {}
        self._decoding: list[Any] = []
        # For each kind of step, what Dynamo last found: its graph and that graph's arguments.
        self._bound: dict[str, tuple[Bound, Hashable]] = {}
        self._checked: dict[tuple[Hashable, str], Graph] = {}
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._reserve([1] * len(self.pools.capacities), rows=1, length=1)

    def forget_model(self) -> None:
        """The next step of each kind goes through Dynamo's guards, and so sees any change."""
        self._bound.clear()
        self._rope_length = -1

    def check(self, kind: str, state: Hashable) -> bool:
        """Compile now, while a request can still be handed over. Tells whether the code is new."""
        self.forget_model()
        if self.is_eager or (state, kind) in self._checked:
            return False
        self.tables.build_kernels(self.interface.logits_dtype)
        if self._compiles_prefill:
            self._check_prefill()
        if not isinstance(first := self._bind(self._padding(kind)), Bound):
            return False
        if not self.interface.pads_keys:
            _LOG.warning("ntcompile records no CUDA graph, because the model has no static cache.")
        is_new = first.graph not in self._checked.values()
        self._checked[state, kind] = first.graph
        # Loading is quick, and now it delays no request but the first.
        other = self._padding(ROWS if kind == ONE_ROW else ONE_ROW)
        if is_new and self._compiled(other).load(*self._arguments(other)):
            self._checked[state, other.kind] = first.graph
        return is_new

    def _check_prefill(self) -> None:
        bound = self._bind(self._padding(PREFILL))
        if isinstance(bound, Bound) and bound.graph.is_unrolled and self.pools.states:
            self._compiles_prefill = False
            _LOG.warning("ntcompile reads prompts in eager, because each length would be a graph.")

    def model_identity(self) -> Hashable:
        """Of the code and of every bit of the weights that prefill reads, if that is known."""
        if self.is_eager or not isinstance(bound := self._bind(self._padding(PREFILL)), Bound):
            return object()
        own = [*self._buffers.values(), *(pool for layer in self.pools.layers for pool in layer)]
        storages = {t.untyped_storage().data_ptr(): t for t in bound.tensors if t.numel()}
        for tensor in own:
            storages.pop(tensor.untyped_storage().data_ptr(), None)
        sums = []
        for tensor in storages.values():
            dtype = torch.uint8 if tensor.untyped_storage().nbytes() % 4 else torch.int32
            words = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())
            sums += Checksum(words=words.to(self.device)).run_on(self.device)
        layouts = [tensor.storage_offset() for tensor in bound.tensors]
        digest = hashlib.blake2b(torch.cat(sums).cpu().numpy().tobytes()).digest()
        return bound.graph, digest, tuple(layouts)

    def launch(self, step: Step, capacities: list[int], rows: int) -> Launched:
        unlisted = [r for r in step.sampled if r.listed_pages != len(r.pages[0])]
        pages = max((len(own) for request in unlisted for own in request.pages), default=0)
        self._reserve(capacities, rows, pages * PAGE_SIZE)
        if unlisted:
            self.tables.update(unlisted)
        for request in (*unlisted, *(chunk.request for chunk in step.chunks)):
            if not request.is_past_loaded:
                self.pools.load_past(request)
        if step.rope_length != self._rope_length:
            self._overlay.stretch_to(self._model(), step.rope_length)
            self._rope_length = step.rope_length

        count, kept = len(step.sampled), None
        if any(request.keeps_logits for request in step.sampled):
            shape = row_bucket(max(count, 2)), self.interface.vocabulary
            kept = self._buffer("logits", shape, torch.float32)
        self._run(self._prefill(step) if step.chunks else self._decode(step), kept)
        return Launched(
            step.sampled,
            [request.row for request in step.sampled],
            [request.revision for request in step.sampled],
            step.indices,
            self.tables.state,
            None if kept is None else kept[:count].clone(),
            None if self._side_stream is None else torch.cuda.current_stream().record_event(),
        )

    def tokens_of(self, launched: Launched) -> list[int]:
        """Wait for a step, but not for the one after it."""
        if launched.done is not None:
            launched.done.synchronize()
        with contextlib.nullcontext() if launched.done is None else self._side_stream:  # type: ignore[union-attr]
            recent = launched.state.cpu().numpy()[:, RECENT:]
        return recent[launched.rows, np.array(launched.indices, int) % RING].tolist()

    def _reserve(self, capacities: list[int], rows: int, length: int) -> None:
        if capacities != self.pools.capacities:
            self._forget_addresses()
            self.pools.grow(capacities)
        if self.tables.reserve(rows, length) | self.pools.reserve_states(rows):
            self._forget_addresses()

    def _forget_addresses(self) -> None:
        self._bound.clear()
        self.graphs.clear()

    def _buffer(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """One for all sizes of a step. It moves only when it must grow."""
        if name not in self._buffers or len(self._buffers[name]) < shape[0]:
            self._forget_addresses()
            rows = power_of_two(shape[0], least=1 if dtype.is_floating_point else 4096)
            self._buffers[name] = torch.zeros(rows, *shape[1:], dtype=dtype, device=self.device)
        return self._buffers[name]

    def _fill(self, name: Hashable, values: Any, size: int) -> Tensor:
        """A buffer that holds `values`, and then zeros up to `size`."""
        padded = np.zeros((size, *np.shape(values)[1:]), np.int32)
        padded[: len(values)] = values
        buffer = self._buffer(name, padded.shape, torch.int32)
        buffer[:size].copy_(staged(padded, self.device), non_blocking=True)
        return buffer

    def _padding(self, kind: str) -> _Call:
        """A step that changes nothing. The compiler takes its sizes as typical."""
        if kind == PREFILL:
            return self._prefill(Step([], [], []), least=_TYPICAL)
        return self._decode(Step([], [], []), least=1 if kind == ONE_ROW else 2)

    def _prefill(self, step: Step, least: int = 1) -> _Call:
        queries, keys = pack(step.chunks, self.windows)
        is_exact = bool(self.pools.states) or not self.interface.reads_prompts
        tokens = max(len(queries), least)
        tokens = tokens if is_exact else token_bucket(tokens)  # Padding would enter the states.
        widths = [key_bucket(len(part) + tokens - len(queries)) for part in keys]
        hides_tokens = is_exact and any(chunk.hides_tokens for chunk in step.chunks)
        if is_exact and step.chunks and (hides_tokens or not self.interface.is_packed):
            widths = list(map(len, keys))
        elif not self.interface.is_packed:  # The model takes a key's place for its position.
            tokens = min(tokens, self.interface.max_length - len(keys[0]) + len(queries))
            widths = [min(widths[0], self.interface.max_length)]
        outputs = row_bucket(max(len(step.sampled), 2))
        ends = np.cumsum([stop - start for _, start, stop in step.chunks], dtype=np.int32) - 1
        is_sampled = np.array([stop == len(r.tokens) for r, _, stop in step.chunks], bool)
        sizes = tokens, outputs, outputs, *widths
        parts = queries, ends[is_sampled], [request.row for request in step.sampled], *keys
        buffers = [self._fill((PREFILL, i), *pair) for i, pair in enumerate(zip(parts, sizes))]

        row = None
        if self.pools.states:
            row = self._fill("row", [chunk.request.row for chunk in step.chunks], 1)[:1].detach()
        hides_tokens &= self.interface.is_packed  # Any other model always gets such a mask.

        def tensors() -> tuple[Prefill, Tensor]:
            queries, ends, rows, *keys = map(_first, buffers, sizes)
            return Prefill(queries, keys, ends, row, hides_tokens), rows

        # A model takes another branch for these, and they are too rare for graphs of their own.
        is_compiled = self._compiles_prefill and not (hides_tokens or tokens == 1)
        is_short = tokens * max(widths) <= _MAX_RECORDED_MASK
        is_short &= not is_exact or tokens <= _MAX_RECORDED_CHUNK
        return _Call(PREFILL, sizes, tensors, is_compiled, is_short)

    def _decode(self, step: Step, least: int = 1) -> _Call:
        rows = [request.row for request in step.sampled]
        # A batch that dwindles to one row is not worth compiling another graph for.
        is_lone = max(len(rows), least) == 1 and not (rows and self._lacks_one_row_graph())
        size = 1 if is_lone else row_bucket(max(len(rows), 2))
        if [size, *rows] != self._decoding:
            self._fill(ROWS, rows, size)
            self._decoding = [size, *rows]
        width = key_bucket(max(step.indices, default=1))
        if not self.interface.is_packed:
            width = min(width, self.interface.max_length)
        if not self.interface.pads_keys:
            width = max(step.indices, default=_TYPICAL - 1)
        widths = [min(width, key_bucket(window or width)) for window in self.windows]
        if self.interface.cache.cross:
            source = max((request.source_length for request in step.sampled), default=_TYPICAL)
            widths.append(key_bucket(source) if self.interface.masks_sources else source)
        width = max(widths)
        if len(self._buffers.get("indices", ())) < width:
            self._fill("indices", np.arange(power_of_two(width, 4096)), power_of_two(width, 4096))

        def tensors() -> tuple[Decode, Tensor]:
            rows = _first(self._buffers[ROWS], size)
            keys = [_first(self._buffers["indices"], width) for width in widths]
            return Decode(rows, keys, self.tables.state, self.tables.slots), rows

        return _Call(
            ONE_ROW if is_lone else ROWS, (size, *widths), tensors, True, self.interface.pads_keys
        )

    def _lacks_one_row_graph(self) -> bool:
        return not any(kind == ONE_ROW for _, kind in self._checked)

    def _arguments(self, call: _Call) -> tuple[Any, ...]:
        return (
            self._overlay.applied_to(self._model()),
            self.interface,
            self.pools.layers,
            self.pools.states,
            call.tensors()[0],
        )

    def _compiled(self, call: _Call) -> CompiledStep:
        model_type: Any = self._model().__class__
        return _compiled(call.kind, model_type, self.interface, self.backend, self.device)

    def _bind(self, call: _Call) -> Bound | Tensor:
        if self.is_eager or not call.is_compiled:
            return _step(*self._arguments(call))
        bound = self._compiled(call).bind(*self._arguments(call))
        if isinstance(bound, Bound):
            self._bound[call.kind] = bound, (bound.graph, bound.addresses(self.device))
        return bound

    def run_in_eager(self, reason: str) -> None:
        """For a text that is under way, and so cannot be handed over."""
        self.is_eager = True
        self.forget_model()
        warn_unrecorded(reason)

    def _run(self, call: _Call, kept: Tensor | None) -> None:
        def key() -> Hashable:
            return self._bound[call.kind][1], call.sizes, kept is None

        if call.is_compiled and call.kind in self._bound and self.graphs.replay(key()):
            return
        try:
            bound = self._bind(call)
        except Unsupported as reason:
            self.run_in_eager(str(reason))
            bound = self._bind(call)
        _, rows = call.tensors()

        def launch() -> None:
            logits = bound() if isinstance(bound, Bound) else bound
            sampling = self.tables.sampling(logits, rows)
            if self.backend is None:  # The probe's few steps are not worth a kernel.
                sampling.reference()
            else:
                sampling.run_on(self.device)
            if kept is not None:
                kept[: len(logits)] = logits

        if not (isinstance(bound, Bound) and call.is_recorded and self.graphs.can_record):
            launch()
        elif bound.graph.obstacle is None:
            self.graphs.run(key(), launch)
        else:
            warn_unrecorded(bound.graph.obstacle)
            launch()
