"""What is kept for a model between requests: compiled functions, buffers and CUDA graphs."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ntcompile._compat import dynamo, inductor
from ntcompile.generation.buffers import Buffers
from ntcompile.generation.choice import Chooser
from ntcompile.generation.forward import Interface, forward, probe
from ntcompile.generation.handover import HandOver, require
from ntcompile.generation.replay import Graphs, addresses, can_be_recorded

_MAX_KEPT = 64
# More tokens than this keep the GPU busy for longer than the host takes to launch their kernels.
_MAX_RECORDED_TOKENS = 1024

_LOG = logging.getLogger("ntcompile")


def _kept(table: OrderedDict[Any, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    if key not in table:
        if len(table) == _MAX_KEPT:
            table.popitem(last=False)
        with torch.inference_mode(False):  # A later request may run outside that mode.
            table[key] = make()
    table.move_to_end(key)
    return table[key]


class Engine:
    """It does not refer to its model, which can therefore be freed."""

    def __init__(self, model: Any, compile_config: Any) -> None:
        self.name, self.device = type(model).__name__, model.device
        self.interface: Interface = probe(model)
        self.backend, self.options = _backend_and_options(compile_config)
        uses_graphs = self.device.type == "cuda" and not self.options.get("ntops.verify")
        self.graphs = Graphs(self.device) if uses_graphs else None
        self.functions: dict[tuple[bool, bool], Callable[..., Any]] = {}
        self.memory: list[Tensor] = []
        self._buffers: OrderedDict[tuple[int, int], Buffers] = OrderedDict()
        self._choosers: OrderedDict[int, Chooser] = OrderedDict()
        # What follows the model in the call that is under way, and the graph that holds both.
        self._call: tuple[Buffers, Chooser | None, int] | None = None
        self._replay: Callable[[], None] | None = None

    def buffers(self, batch: int, capacity: int) -> Buffers:
        """All sizes share one cache, as large as the largest so far."""
        if not self.memory or len(self.memory[0]) < batch * capacity:
            self._buffers.clear()
            self.memory = []
            if self.graphs is not None:
                self.graphs.graphs.clear()
            with torch.inference_mode(False):
                self.memory = [
                    torch.zeros(batch * capacity, heads, size, dtype=dtype, device=self.device)
                    for heads, size, dtype in self.interface.entries
                ]
        make = functools.partial(Buffers, self.memory, batch, capacity)
        return _kept(self._buffers, (batch, capacity), make)

    def chooser(self, batch: int) -> Chooser:
        make = functools.partial(Chooser, batch, self.interface.vocabulary, self.device)
        return _kept(self._choosers, batch, make)

    def has_compiled_a_step(self, batch: int) -> bool:
        return (batch > 1, False) in self.functions

    def run(
        self, model: Any, buffers: Buffers, count: int, chooser: Chooser | None
    ) -> Callable[[], None] | None:
        """Feed `count` tokens, and choose the next. Returns what does so again, if it is recorded.

        Dynamo's guards run first, so a changed model is noticed just as under `torch.compile`.
        """
        batch = len(buffers.tokens)
        if (kind := (batch > 1, count > 1)) not in self.functions:
            function = dynamo.with_its_own_cache(forward)
            backend = functools.partial(_compile, weakref.ref(self), function.__name__, count > 1)
            self.functions[kind] = torch.compile(
                function, backend=backend, fullgraph=True, dynamic=False
            )
        self._call, self._replay = (buffers, chooser, batch * count), None
        try:
            with torch.inference_mode(False), torch.no_grad():
                offsets = buffers.offsets(count)
                logits = self.functions[kind](model, self.interface, buffers, offsets)
                # Only `launch` takes the logits, and a stance may bypass the backend.
                if logits is not None and chooser is not None:
                    chooser.choose(logits, buffers)
            return self._replay
        finally:
            self._call = self._replay = None

    def launch(self, compiled: Callable[..., Any], recordable: bool, arguments: Any) -> None:
        assert self._call is not None
        buffers, chooser, tokens = self._call

        def launch() -> None:
            (logits,) = compiled(*arguments)
            if chooser is not None:
                chooser.choose(logits, buffers)

        if self.graphs is None or not recordable or tokens > _MAX_RECORDED_TOKENS:
            launch()
        else:
            key = compiled, buffers, chooser and chooser.form, addresses(arguments)
            self._replay = self.graphs.run(key, launch)


def _backend_and_options(config: Any) -> tuple[Any, dict[str, Any]]:
    """From transformers' `CompileConfig`. The CUDA graphs are the loop's own."""
    if config is None:
        return "ntops", {}
    require(config.backend in ("ntops", "inductor"), f"it asks for the backend {config.backend}")
    options = inductor.config_patches(config.mode, {}) | (config.options or {})
    return config.backend, options | {"triton.cudagraphs": False}


def _compile(
    reference: weakref.ref[Engine],
    name: str,
    is_prefill: bool,
    module: GraphModule,
    inputs: list[Any],
) -> Callable[..., Any]:
    """The backend. Dynamo keeps its result for good, so that holds the engine weakly."""
    from ntcompile.backend import backend

    # A stance may leave `forward` to eager, and offer the functions that it calls instead.
    if (code := dynamo.traced_code()) is None or code.co_name != name:
        return module.forward
    engine: Any = reference()
    if len(module.graph.output_node().all_input_nodes) != 1:
        raise RuntimeError("its forward keeps tensors for itself")
    step = "prefill" if is_prefill else "the decode step"
    _LOG.warning("ntcompile is compiling %s of %s. Later calls reuse it.", step, engine.name)
    recordable = engine.graphs is not None and can_be_recorded(module)
    compiled: Any
    if engine.backend == "ntops":
        compiled = backend(module, inputs, options=engine.options)
    else:
        compiled = inductor.compile_fx(module, inputs, config_patches=engine.options)

    def run(*arguments: Any) -> tuple[None]:
        reference().launch(compiled, recordable, arguments)  # type: ignore[union-attr]
        return (None,)

    return run


class _Slot:
    """A model's engine, which serves one request at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_busy = False
        self.made_for: Hashable = None
        # A reason in place of an engine, so that a model that cannot be served is tried once.
        self.engine: Engine | str = ""
        self.last_work: torch.cuda.Event | None = None


_SLOTS: weakref.WeakKeyDictionary[Any, _Slot] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def engine_of(model: Any, compile_config: Any) -> Iterator[Engine]:
    weights = [(weight.shape, weight.dtype, weight.device) for weight in model.parameters()]
    device = weights[0][2]
    require({device} == {place for *_, place in weights}, "the model is not all on one device")
    require(device.type in ("cuda", "cpu"), f"the model is on {device}")
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    made_for = tuple(weights), autocast, compile_config and repr(vars(compile_config))

    slot = _SLOTS.setdefault(model, _Slot())
    with slot.lock, contextlib.ExitStack() as stack:
        require(not slot.is_busy, "it comes from within another request to this model")
        stack.callback(setattr, slot, "is_busy", False)
        slot.is_busy = True
        if device.type == "cuda":  # The last request may still be running, on another stream.
            stack.enter_context(torch.cuda.device(device))
            if slot.last_work is not None:
                slot.last_work.wait()
            stack.callback(
                lambda: setattr(slot, "last_work", torch.cuda.current_stream().record_event())
            )
        try:
            if slot.made_for != made_for:
                slot.made_for, slot.engine = None, ""
                slot.engine, slot.made_for = Engine(model, compile_config), made_for
            require(isinstance(slot.engine, Engine), str(slot.engine))
            yield slot.engine  # type: ignore[misc]
        except HandOver as reason:
            slot.engine, slot.made_for = str(reason), made_for
            raise
