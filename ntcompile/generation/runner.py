"""Run the scheduler's steps on the device."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntcompile.errors import Unsupported
from ntcompile.generation import ranks
from ntcompile.generation.batch import Decode, Prefill, Prompts
from ntcompile.generation.bound import Bound, Graph
from ntcompile.generation.buckets import row_bucket
from ntcompile.generation.cache.pools import Pools
from ntcompile.generation.cache.spec import PAGE_SIZE
from ntcompile.generation.compiled import Backend, CompiledStep
from ntcompile.generation.drafters.taps import Taps
from ntcompile.generation.graphs import Graphs, warn_unrecorded
from ntcompile.generation.identity import digest_of
from ntcompile.generation.inputs import Filled, Inputs
from ntcompile.generation.lora import Adapter, Bank, Layout
from ntcompile.generation.protocols import Drafter, Interface
from ntcompile.generation.rounds import Speculation
from ntcompile.generation.scheduler import Step
from ntcompile.generation.tables import Tables

_LOG = logging.getLogger("ntcompile")
_PREFILL, _DECODE, _CHECK = "prefill", "the decode step", "the check"
_DRAFTER_PREFILL, _DRAFTER_DECODE = "the drafter's prefill", "the drafter's step"
_MAX_BANKS = 4

_StepInputs = Decode | Prefill | Prompts


class _Tap(NamedTuple):
    """Where a step leaves the features that a drafting head reads."""

    head: Any
    states: Taps
    pool: Tensor
    group: int


def _step(
    model: Any, interface: Interface, pools: Any, states: Any, inputs: _StepInputs, tap: Any
) -> Tensor:
    batch = inputs.batch()
    logits = interface.forward(model, pools, states, batch)
    if tap is not None:
        features = tap.head.features(tap.states.take())
        tap.pool[batch.groups[tap.group].writes] = features[:, :, None].to(tap.pool.dtype)
    return logits


def _draft(
    model: Any, drafter: Drafter, pools: Any, states: Any, inputs: Decode | Prefill, module: Any
) -> Tensor:
    return drafter.forward(model, module, pools, states, inputs)


@functools.lru_cache(maxsize=64)
def _compiled(
    function: Any, description: str, key: Hashable, backend: Backend, device: torch.device
) -> CompiledStep:
    """Models of one kind share it. Dynamo's guards tell whether they share its graphs too."""
    return CompiledStep(function, backend, description, key, device)


class _Pass(NamedTuple):
    """One run of the model or of the drafter."""

    role: str
    inputs: Callable[[], _StepInputs]
    # Each variant of a role has graphs of its own.
    variant: str = ""

    @property
    def kind(self) -> str:
        return self.role + self.variant

    @property
    def function(self) -> Callable[..., Tensor]:
        return _draft if self.role in (_DRAFTER_PREFILL, _DRAFTER_DECODE) else _step


class _Call(NamedTuple):
    """What one CUDA graph holds: passes, and the sampling of the last one's logits."""

    passes: list[_Pass]
    filled: Filled
    is_sampled: bool = True

    @property
    def kind(self) -> str:
        return self.passes[-1].kind

    @property
    def role(self) -> str:
        return self.passes[-1].role


class Launched(NamedTuple):
    """A step in flight, and the requests that it samples, as they were."""

    step: Step
    rows: list[Any]
    revisions: list[int]
    recent: Tensor
    logits: Tensor | None
    done: torch.cuda.Event | None


class Runner:
    """With no `backend`, it runs in eager. It keeps neither the model nor a drafter alive."""

    def __init__(
        self,
        model: Any,
        interface: Interface,
        device: torch.device,
        backend: Backend | None,
        speculation: Speculation | None = None,
        drafter_module: Callable[[], Any] = lambda: None,
    ) -> None:
        self._model, self.interface = weakref.ref(model), interface
        self.device, self.backend, self.is_eager = device, backend, backend is None
        # The probe's few steps are not worth a kernel.
        self._has_kernels = backend is not None and backend.name != "eager"
        self._overlay, self._rope_length = interface.new_overlay(), -1
        self.speculation: Any = speculation
        if speculation is not None:
            self._module = drafter_module
            self._drafter_overlay = speculation.drafter.new_overlay()
        spec = interface.cache if speculation is None else speculation.cache
        self._groups = spec.groups_of(interface.cache)
        self.pools = Pools(spec, interface.cache, device)
        self.tables = Tables(spec, interface.vocabulary, device, speculation)
        self.graphs = graphs = Graphs(device)
        # For each kind of step, what Dynamo last found: its graphs, and their arguments' addresses.
        self._bound: dict[str, Hashable] = {}
        # Not a method, which would make a cycle that keeps the pools.
        self._forget_addresses = functools.partial(_clear, self._bound, graphs)
        self.inputs = Inputs(interface, self.tables, self._forget_addresses)
        # For each state of the model, its decode step's graph for one row, and for several.
        self._checked: dict[tuple[Hashable, Layout | None, bool], Graph] = {}
        # The adapters' slots, the least recently used first, and the layout of the next step.
        self._banks: dict[Layout, Bank] = {}
        self._layout: Layout | None = None
        # The model as the steps run it. It is kept only while a call is under way.
        self._view: Any = None
        self._in_eager = set() if interface.reads_prompts else {_PREFILL}
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._reserve([1] * len(self.pools.capacities), rows=1, length=1)

    def forget_model(self) -> None:
        """The next step of each kind goes through Dynamo's guards, and so sees any change."""
        self._bound.clear()
        self._view, self._rope_length = None, -1

    def forget_adapter(self, adapter: Adapter | None = None) -> None:
        """The next step that needs it sees any change to its weights. By default, of all."""
        for bank in self._banks.values():
            bank.forget(adapter)

    def _use(self, layout: Layout | None) -> None:
        if layout is self._layout:
            return
        self._bound.clear()
        self._view = None
        if layout is not None:
            bank, self._layout = self._banks.pop(layout, None), None
            # Those for mixed batches are large.
            kept = [pair for pair in self._banks.items() if min(pair[0].slots, layout.slots) == 1]
            self._banks = dict(kept[1 - _MAX_BANKS :])
            self._banks[layout] = bank or Bank(layout, self.device)
        self._layout = layout

    def _select_adapters(self, step: Step) -> None:
        self._use((step.chunks[0].request if step.chunks else step.sampled[0]).layout)
        if self._layout is not None:
            span = self.speculation.count if step.is_round else 1
            outputs: Any = [(request.adapter, span) for request in step.sampled]
            tokens: Any = [(c.request.adapter, c.stop - c.start) for c in step.chunks] or outputs
            if step.chunks and self.interface.pads_prompts:
                tokens = [(adapter, step.padded_width) for adapter, _ in tokens]
            self._banks[self._layout].select(tokens, outputs)

    def check(self, rows: int, state: Hashable, layout: Layout | None) -> bool:
        """Compile now, while a request can still be handed over. Tells whether the code is new."""
        self.forget_model()
        if self.is_eager or (state, layout, rows == 1) in self._checked:
            return False
        self._use(layout)
        try:
            return self._compile(rows, state, layout)
        finally:  # No request may follow, whose end would let the model go.
            self._view = None

    def _compile(self, rows: int, state: Hashable, layout: Layout | None) -> bool:
        idle = Step([], [], [])
        call, other = (self._decode(idle, size) for size in ((1, 2) if rows == 1 else (2, 1)))
        if self._has_kernels:
            self.tables.build_kernels(self.interface.logits_dtype)
        self._check_prefill(self._prefill(idle), self.interface.cache.states)
        if not isinstance(first := self._bind(call)[0], Bound):
            return False
        if not self.interface.pads_keys:
            _LOG.warning("ntcompile records no CUDA graph, because the model has no static cache.")
        if self.speculation is not None:
            self._check_rounds(rows)
        is_new = first.graph not in self._checked.values()
        self._checked[state, layout, rows == 1] = first.graph
        # Loading is quick, and now it delays no request but the first.
        (only,) = other.passes
        may_load = is_new and not self.speculation
        if ranks.everywhere(may_load and self._compiled(only).load(*self._arguments(only))):
            self._checked[state, layout, rows != 1] = first.graph
        return is_new

    def _check_prefill(self, call: _Call, has_states: Any) -> None:
        bound = None if call.role in self._in_eager else self._bind(call)[0]
        if isinstance(bound, Bound) and bound.graph.is_unrolled and has_states:
            self._in_eager.add(call.role)
            _LOG.warning("ntcompile reads prompts in eager, because each length would be a graph.")

    def _check_rounds(self, rows: int) -> None:
        """A batch that is too large for rounds compiles them only once it has dwindled."""
        own = self.speculation.drafter.cache
        if rows <= self.speculation.max_rows:
            if own.layers or own.states:
                self._check_prefill(
                    self._prefill(Step([], [], [], is_for_drafter=True)), own.states
                )
            self._bind(self._decode(Step([], [], [], is_round=True), min(rows, 2)))

    def model_identity(self, layout: Layout | None) -> Hashable:
        """Of the code and of every bit of the weights that prefill reads, if that is known.

        The adapters of `layout` are left out.
        """
        self._use(layout)
        bound = None if self.is_eager else self._bind(self._prefill(Step([], [], [])))[0]
        if not isinstance(bound, Bound):
            return object()
        pools = (pool for layer in self.pools.layers for pool in layer)
        slots = () if layout is None else self._banks[layout].tensors
        ours = *self.inputs.buffers.values(), *pools, *slots
        digest = digest_of(bound.tensors, ours, self.inputs, self.graphs)
        return bound.graph, digest, tuple(tensor.storage_offset() for tensor in bound.tensors)

    def launch(self, step: Step, capacities: list[int], rows: int) -> Launched:
        unlisted = [r for r in step.sampled if r.listed_pages != len(r.pages[0])]
        pages = max((len(own) for request in unlisted for own in request.pages), default=0)
        self._reserve(capacities, rows, pages * PAGE_SIZE + 1)  # The next token has no page yet.
        if unlisted:
            self.tables.update(unlisted)
        for request in (*unlisted, *(chunk.request for chunk in step.chunks)):
            if not request.is_past_loaded:
                self.pools.load_past(request)
        if step.rope_length != self._rope_length:
            self._overlay.stretch_to(self._model(), step.rope_length)
            self._rope_length = step.rope_length
        self._select_adapters(step)

        count, kept = len(step.sampled), None
        if any(request.keeps_logits for request in step.sampled):
            shape = row_bucket(max(count, 2)), self.interface.vocabulary
            kept = self.inputs.buffer("logits", shape, torch.float32)
        self._run(self._prefill(step) if step.chunks else self._decode(step, count), kept)
        return Launched(
            step,
            [request.row for request in step.sampled],
            [request.revision for request in step.sampled],
            # Only the device knows where a round has ended, and the next one changes that.
            self.tables.snapshot() if step.is_round else self.tables.recent,
            None if kept is None else kept[:count].clone(),
            None if self._side_stream is None else torch.cuda.current_stream().record_event(),
        )

    def tokens_of(self, launched: Launched) -> Iterator[list[int]]:
        """Each request's new ones. This waits for a step, but not for the one after it."""
        if launched.done is not None:
            launched.done.synchronize()
        with contextlib.nullcontext() if launched.done is None else self._side_stream:  # type: ignore[union-attr]
            recent = launched.recent.cpu().numpy()[np.array(launched.rows, int)].tolist()
        step, ring = launched.step, self.tables.recent.shape[1]
        for request, index, own in zip(step.sampled, step.indices, recent):
            indices = range(len(request.tokens), own[-1] + 1) if step.is_round else [index]
            yield [own[index % ring] for index in indices]

    def _reserve(self, capacities: list[int], rows: int, length: int) -> None:
        if capacities != self.pools.capacities:
            self._forget_addresses()
            self.pools.grow(capacities)
        if self.tables.reserve(rows, length) | self.pools.reserve_states(rows):
            self._forget_addresses()

    def _prefill(self, step: Step) -> _Call:
        if self.interface.pads_prompts and len(step.chunks) > 1:
            filled = self.inputs.prompts(step)
            return _Call([_Pass(_PREFILL, filled.tensors, " for several rows")], filled)
        if not step.is_for_drafter:
            filled = self.inputs.prefill(step, self._groups, bool(self.interface.cache.states))
            return _Call([_Pass(_PREFILL, filled.tensors)], filled)
        own = self.speculation.drafter.cache
        filled = self.inputs.prefill(step, self.pools.spec.groups_of(own), bool(own.states))
        return _Call([_Pass(_DRAFTER_PREFILL, filled.tensors)], filled, is_sampled=False)

    def _decode(self, step: Step, rows: int) -> _Call:
        # A batch that dwindles to one row is not worth compiling another graph for.
        checked = (key[1:] for key in self._checked)
        is_lone = rows == 1 and (not step.sampled or (self._layout, True) in checked)
        size, suffix = (1, " for one row") if is_lone else (row_bucket(max(rows, 2)), "")
        if not step.is_round:
            filled = self.inputs.decode(step, size, self._groups)
            return _Call([_Pass(_DECODE, filled.tensors, suffix)], filled)
        s = self.speculation
        groups, lags = s.cache.groups_of(s.drafter.cache), bool(s.drafter.cache.states)
        drafting = self.inputs.decode(step, size, groups, s.drafter_count, lags)
        checking = self.inputs.decode(step, size, self._groups, s.count, s.lags)
        inputs = (functools.partial(drafting.tensors, drafts) for drafts in range(s.passes))
        passes = [_Pass(_DRAFTER_DECODE, own, suffix) for own in inputs]
        passes.append(_Pass(_CHECK, checking.tensors, f" of {s.count} tokens{suffix}"))
        return _Call(passes, checking._replace(sizes=checking.sizes + drafting.sizes))

    def _viewed_model(self) -> Any:
        if self._view is None or self.is_eager:  # In eager, each step sees the model as it is.
            model: Any = self._model()
            adapted = None if self._layout is None else self._banks[self._layout].layers_for(model)
            self._view = self._overlay.applied_to(model, not self.is_eager, adapted)
        return self._view

    def _arguments(self, one: _Pass) -> tuple[Any, ...]:
        model, own, pools = self._viewed_model(), self.interface.cache, self.pools
        layers, states = len(own.layers + own.cross), len(own.states)
        if one.function is _draft:
            drafter, module = self.speculation.drafter, self._module()
            memory = pools.layers[layers:], pools.states[states:]
            return model, drafter, *memory, one.inputs(), self._drafter_overlay.applied_to(module)
        model, tap = self.interface.stepwise(model) if one.role == _CHECK else model, None
        if self.speculation is not None and self.speculation.drafter.reads_features:
            taps = Taps(model, self._module().taps)
            model = taps.model
            tap = _Tap(self._module(), taps, pools.layers[-1][0], pools.spec.groups[-1])
        return (
            model,
            self.interface,
            pools.layers[:layers],
            pools.states[:states],
            one.inputs(),
            tap,
        )

    def _compiled(self, one: _Pass) -> CompiledStep:
        key = self.speculation.drafter if one.function is _draft else self.interface
        description = f"{one.kind} of {type(self._model()).__name__}"
        return _compiled(one.function, description, key, self.backend, self.device)

    def _is_compiled(self, call: _Call) -> bool:
        return call.filled.is_compiled and not (self.is_eager or call.role in self._in_eager)

    def _bind(self, call: _Call) -> list[Bound | Tensor]:
        """Passes that are not compiled run now."""
        if not self._is_compiled(call):
            return [one.function(*self._arguments(one)) for one in call.passes]
        bounds: Any = [self._compiled(one).bind(*self._arguments(one)) for one in call.passes]
        if all(isinstance(bound, Bound) for bound in bounds):
            self._bound[call.kind] = tuple((b.graph, b.addresses(self.device)) for b in bounds)
        return bounds

    def run_in_eager(self, reason: str) -> None:
        """For a text that is under way, and so cannot be handed over."""
        self.is_eager = True
        self.forget_model()
        warn_unrecorded(reason)

    def _run(self, call: _Call, kept: Tensor | None) -> None:
        def key() -> Hashable:
            return self._bound[call.kind], call.filled.sizes, kept is None

        if self._is_compiled(call) and call.kind in self._bound and self.graphs.replay(key()):
            return
        try:
            with ranks.deciding():
                bounds = self._bind(call)
        except Unsupported as reason:
            self.run_in_eager(str(reason))
            bounds = self._bind(call)
        rows = call.filled.rows()

        def launch() -> None:
            *_, logits = (bound() if isinstance(bound, Bound) else bound for bound in bounds)
            if not call.is_sampled:
                return
            sampling = self.tables.sampling(logits, rows)
            if self._has_kernels:
                sampling.run_on(self.device)
            else:
                sampling.reference()
            if kept is not None:
                kept[: len(logits)] = logits

        graphs = [bound.graph for bound in bounds if isinstance(bound, Bound)]
        if not (len(graphs) == len(bounds) and call.filled.is_recorded and self.graphs.can_record):
            launch()
        elif obstacle := next(filter(None, (graph.obstacle for graph in graphs)), None):
            warn_unrecorded(obstacle)
            launch()
        else:
            self.graphs.run(key(), launch)


def _clear(*holders: Any) -> None:
    for holder in holders:
        holder.clear()
