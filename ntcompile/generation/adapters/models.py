"""Which models the engine understands, and the engine of each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ntcompile._compat import dynamo, inductor
from ntcompile._compat import transformers as compat
from ntcompile._compat.artifacts import hardware
from ntcompile._compat.guards import NotPortable
from ntcompile.errors import Unsupported, require_support
from ntcompile.generation import ranks
from ntcompile.generation.adapters import shards
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.adapters.probe import holds, ignores_training, probe, runs_on_local_shards
from ntcompile.generation.adapters.state import ModelState, PortableState, Watch
from ntcompile.generation.adapters.training import hidden_from_steps
from ntcompile.generation.compiled import Backend
from ntcompile.generation.engine import Engine
from ntcompile.generation.lora import Adapter
from ntcompile.generation.portable import digest
from ntcompile.progress import showing
from ntcompile.runtime import cache

if TYPE_CHECKING:
    from ntcompile.generation.adapters.peft_lora import Adapters

_MAX_STATES = 32


def _require_plain_model(model: Any) -> None:
    require_support(
        not dynamo.skips_every_frame(), "Dynamo is disabled, or a dispatch mode is active"
    )
    require_support(
        not compat.has_its_own_steps(model), "the model prepares each step in its own way"
    )
    attention = compat.attention_of(model)
    require_support(attention in ("sdpa", "eager"), f"the model's attention is {attention}")


def _backend(config: Any) -> Backend:
    """From transformers' `CompileConfig`. The CUDA graphs are the engine's own."""
    if config is None:
        return Backend()
    from ntcompile.options import parse  # Not sooner: a restart needs no rules.

    is_known = config.backend in ("ntops", "inductor", "eager")
    require_support(is_known, f"it asks for the backend {config.backend}")
    options = inductor.config_patches(config.mode, {}) | (config.options or {})
    options["triton.cudagraphs"] = False
    (parse if config.backend == "ntops" else inductor.config_patches)(None, options)
    return Backend(config.backend, options, key=repr(sorted(options.items())))


@dataclasses.dataclass(eq=False)
class _Finding:
    """How a model is served in one state, or why it is not."""

    result: CausalLM | str
    was_compiled: bool = False
    # The answers of `Served.remembered`.
    facts: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class _Memory:
    """What is kept for a model between calls. None of it refers to the model."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.findings: OrderedDict[Hashable, _Finding] = OrderedDict()
        self.engines: dict[Hashable, Engine] = {}
        self.compiles_in_a_row = 0


_MEMORIES: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()


def release_cache(model: Any) -> None:
    """An engine that is in use lives on in its callers, until they end."""
    if (memory := _MEMORIES.get(model)) is not None:
        with memory.lock:
            memory.engines = {}


def release_large_cache(model: Any, share: float) -> None:
    """If it is idle, and holds more than this share of what it could."""

    def is_large(engine: Engine) -> bool:
        pools = engine.runner.pools
        return not engine.requests and pools.nbytes > share * pools.affordable_bytes()

    engines = list(_MEMORIES[model].engines.values()) if model in _MEMORIES else []
    if any(engine.call(functools.partial(is_large, engine)) for engine in engines):
        release_cache(model)


def adapters_of(model: Any, wrapper: Any, names: Sequence[str] | None) -> Adapters | None:
    """None if it has none, or if its own layers must run them."""
    if "peft_config" not in vars(model):
        require_support(names is None, "it passes the model adapter_names")
        return None
    from ntcompile.generation.adapters.peft_lora import Adapters  # It imports PEFT.

    try:
        require_support(not shards.is_sharded(model), "the model is sharded")
        return Adapters(model, wrapper, names)
    except Unsupported as reason:
        require_support(names is None, f"it passes adapter_names, and {reason}")
    return None


class Served:
    """A model in its present state, which the engine is known to understand.

    The state leaves out any `adapters`, but for their shapes.
    """

    def __init__(self, model: Any, adapters: Adapters | None = None) -> None:
        _require_plain_model(model)
        self.model, self.adapters = model, adapters
        self.state = self.state_now()
        require_support(not self.state.has_hooks, "a CUDA graph would skip the model's hooks")
        weights = *self.state.parameters, *(adapters.tensors if adapters else ())
        devices = {weight.device for weight in weights}
        require_support(len(devices) == 1, "the model is not all on one device")
        self.device = device = devices.pop()
        require_support(device.type in ("cuda", "cpu"), f"the model is on {device}")
        self._autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(
            device.type
        )
        self._memory = _MEMORIES.setdefault(model, _Memory())
        self._is_sharded = shards.require_known_shards(model)
        self.num_embeddings = compat.num_embeddings(model)

    def state_now(self) -> ModelState:
        return ModelState(self.model, self.adapters.modules if self.adapters else None)

    def watch(self) -> Watch:
        return Watch(self.model, self.adapters.watched if self.adapters else None)

    def _unadapted(self) -> Any:
        """What is probed, so that the finding holds for every adapter."""
        return self.model if self.adapters is None else self.adapters.stripped()

    def look_up(self) -> CausalLM:
        with self._memory.lock:
            self.interface = self._look_up()
        self._heads = None
        if (adapters := self.adapters) is not None and adapters.are_named:
            find = functools.partial(adapters.heads, self.interface, self.device)
            if isinstance(heads := self.remembered("heads", find), str):
                raise Unsupported(f"it passes adapter_names, and {heads}")
            self._heads = heads
        self._take(adapters)
        return self.interface

    def _take(self, adapters: Adapters | None) -> None:
        self.adapters = adapters
        self.layout = adapters.layout(self._heads) if adapters else None
        self._by_name = adapters.by_name(self.layout) if adapters and self.layout else {}

    def read_adapters_again(self) -> None:
        """In the middle of a text, which cannot be handed over."""
        if (before := self.adapters) is not None:
            try:
                self._take(before.read_again())
            except Unsupported:
                self._take(before if before.are_named else None)

    def adapters_for(self, names: Sequence[str] | None, rows: int) -> list[Adapter | None]:
        if names is None or self.adapters is None or None in self._by_name:
            return [self._by_name.get(None)] * rows
        self.adapters.require_a_name_for_each(rows, names)
        return [self._by_name[name] for name in names]

    def _look_up(self) -> CausalLM:
        sites = self.adapters and (self.adapters.sites, self.adapters.are_named)
        findings, key = self._memory.findings, (self.state.key, self._autocast, sites)
        if (known := ranks.if_shared(findings.get(key))) is None:
            try:
                findings[key] = _Finding(self._probed())
            except Unsupported as reason:
                findings[key] = _Finding(str(reason))
            ranks.made_together(findings[key])
            if len(findings) > _MAX_STATES:
                findings.popitem(last=False)
        self._finding = known or findings[key]
        if isinstance(result := self._finding.result, str):
            raise Unsupported(result)
        is_restless = not known and self._memory.compiles_in_a_row >= dynamo.recompile_limit()
        require_support(
            not is_restless, "the model keeps changing, and each change costs a compile"
        )
        if (hidden := hidden_from_steps(self.model, self.state.modules)) is not None:

            def test() -> bool:
                return ignores_training(self._unadapted(), result, self.device)

            why = "the model's results depend on its being trained; try `model.eval()`"
            require_support(self.holds(("ignores training", hidden), test), why)
        if self._is_sharded:
            test = functools.partial(runs_on_local_shards, self.model, result, self.device)
            why = "the model gives other logits on its local shards"
            require_support(self.holds("runs on local shards", test), why)
        return result

    def _probed(self) -> CausalLM:
        """A model that was served is not tried again after a restart."""
        path: Any = None
        model = self._unadapted()
        with contextlib.suppress(NotPortable):
            state = digest(PortableState(shards.localised(model)).key)
            path = cache.cache_path("probes", (state, self._autocast, hardware(self.device)))
        if not ranks.everywhere(interface := path and cache.load(path)):
            with showing(f"trying a few tokens on {type(self.model).__name__}"):
                interface = probe(model, self.device)
            if path is not None:
                cache.store(path, interface)
        return interface

    def engine(
        self, compile_config: Any, max_cached_tokens: int | None = None, drafting: Any = None
    ) -> Engine:
        """Calls with the same settings share one. Any other that is idle gives its memory back."""
        settings = self.look_up(), self.device, _backend(compile_config), max_cached_tokens
        speculation, module = (
            (drafting.speculation(self), drafting.module) if drafting else (None, None)
        )
        key = *settings, self._autocast, speculation, module is not None and weakref.ref(module)
        with (memory := self._memory).lock:
            memory.engines = {k: e for k, e in memory.engines.items() if k == key or e.requests}
            if ranks.if_shared(memory.engines.get(key)) is None:
                memory.engines[key] = Engine(self.model, *settings, speculation, module)
                ranks.made_together(memory.engines[key])
            return memory.engines[key]

    def compile(self, engine: Engine, rows: int) -> None:
        try:
            is_new = engine.call(lambda: engine.prepare(rows, self._finding, self.layout))
        except Unsupported as reason:
            if engine.backend == Backend() and not engine.speculation:  # Or those may be to blame.
                self._finding.result = str(reason)
            raise
        # To an engine that follows a released one, every graph is new.
        is_new, self._finding.was_compiled = is_new and not self._finding.was_compiled, True
        self._memory.compiles_in_a_row = self._memory.compiles_in_a_row + 1 if is_new else 0

    def remembered(self, key: Hashable, find: Callable[[], Any]) -> Any:
        """It is found once for the model's present state."""
        if key not in self._finding.facts:
            self._finding.facts[key] = find()
        return self._finding.facts[key]

    def holds(self, key: Hashable, test: Callable[[], bool]) -> bool:
        return self.remembered(key, lambda: holds(test))


def count_rounds(model: Any) -> tuple[int, int]:
    """How many rounds of drafts its present engines have run for a text, and their tokens."""
    paces = [engine.pace for engine in _MEMORIES[model].engines.values() if engine.pace]
    return sum(pace.rounds for pace in paces), sum(pace.tokens for pace in paces)
