"""The model's step under `torch.compile`, as a graph and the tensors that it would read.

Dynamo checks its guards and gathers the graph's arguments, but the backend's function only hands
them over. So the caller decides when the graph runs, and can record it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ntcompile._compat import artifacts, breaks, dynamo, guards, inductor, shapes
from ntcompile._compat.fx import called_namespace
from ntcompile.errors import Unsupported
from ntcompile.fx.nodes import FOREIGN_MATMULS
from ntcompile.generation.bound import Bound, Graph, Size
from ntcompile.generation.buckets import counts_tokens, usual_sizes
from ntcompile.generation.saved import SavedGraphs
from ntcompile.heap import seldom_collected
from ntcompile.progress import showing
from ntcompile.repairs import torch_bugs
from ntcompile.runtime import ahead

_LOG = logging.getLogger("ntcompile")
# PyTorch's own operators do not wait for the host, but for those that read a value back.
_PLAIN_NAMESPACES = (None, "aten", "prims", "ntcompile", "torchao")
_ODD_COUNTS = 2, 5, 63, 65, 200

_handed_over = threading.local()


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str = "ntops"
    options: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # Options may hold lists and functions, so they are compared by this.
    key: Hashable = ()

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        from ntcompile.backend import tracing

        return tracing(self.options) if self.name == "ntops" else contextlib.nullcontext()

    def compile(self, module: GraphModule, inputs: list[Any]) -> Any:
        from ntcompile.backend import backend as ntops  # Not sooner: a restart needs no rules.

        if self.name == "eager":
            return module.forward
        if self.name == "ntops":  # Texts share only full pages, to which no step writes.
            return ntops(module, inputs, options={"ntops.unshared_writes": True} | self.options)
        return inductor.compile_fx(module, inputs, config_patches=self.options)


def obstacle_in(module: GraphModule, backend: Backend) -> str | None:
    """Why a CUDA graph cannot hold it, if so."""
    if backend.options.get("ntops.verify"):
        return "`ntops.verify` reads each kernel's result back"
    for node in module.graph.nodes:
        is_plain = called_namespace(node.target) in _PLAIN_NAMESPACES
        # Our rules replace those. If one is left and waits for the host, recording says so.
        if not (is_plain or getattr(node.target, "default", node.target) in FOREIGN_MATMULS):
            return f"the model calls {node.target}, which may depend on the host"
        if node.meta.get("unbacked_bindings"):
            return f"the model reads a value back from the device, in `{node.name}`"
    return None


class CompiledStep:
    """`function`, whose graphs count towards no other's recompile limit.

    Processes that give the same `key` find each other's graphs.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        backend: Backend,
        description: str,
        key: Hashable,
        device: torch.device,
    ) -> None:
        self.function, self.backend, self.description = function, backend, description
        self._parameters = list(inspect.signature(function).parameters)
        # A graph serves one device, so each GPU of a sharded model has a folder.
        folder = description, key, backend.name, device.index
        self._saved = SavedGraphs(folder, backend.options, device, function.__globals__)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._copy = dynamo.with_its_own_cache(self.function)
        self._traced: Callable[..., Any] | None = None

    def load(self, *arguments: Any) -> Bound | None:
        """The graph that an earlier process saved for these arguments, if there is one."""
        return self._saved.bind(dict(zip(self._parameters, arguments)))

    def bind(self, *arguments: Any) -> Bound | Tensor:
        """Under a stance that bypasses the backend, the step runs, and this is its result."""
        torch_bugs.allow_compiling_in_any_thread()
        if (bound := self.load(*arguments)) is not None:
            return bound
        with showing(f"tracing {self.description}"), seldom_collected():
            if (result := self._trace(arguments)) is not None:
                return result
        bound = vars(_handed_over).pop("bound")
        if (reader := vars(_handed_over).pop("reader", None)) is not None:
            with self._saving():
                self._saved.save(bound, reader, dict(zip(self._parameters, arguments)))
        return bound

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """The request needs none of this, so nothing here may fail it."""
        try:
            yield
        except Exception as error:
            # As text, since a kept log record would keep the model alive through the traceback.
            reason = (str if isinstance(error, guards.NotPortable) else repr)(error)
            _LOG.warning("A restart will trace %s again, because %s.", self.description, reason)

    def _trace(self, arguments: Sequence[Any]) -> Tensor | None:
        vars(_handed_over).clear()
        if self._traced is None:
            backend = functools.partial(self._compile, self._copy.__name__)
            self._traced = torch.compile(self._copy, backend=backend, fullgraph=True, dynamic=False)
        try:
            with self.backend.tracing(), torch_bugs.restoring_dynamos_settings():
                return self._traced(*arguments)
        except dynamo.RecompileLimitHit:  # Those were for models that may be long gone.
            self._start_afresh()
            return self._trace(arguments)
        except dynamo.CompileError as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            first_line = str(cause).strip().partition("\n")[0]
            place = f", at {line}" if (line := breaks.line_of(cause)) else ""
            reason = f"the model does not compile as one graph: {first_line}{place}"
            raise Unsupported(reason) from error

    def _compile(self, name: str, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        # A stance may leave the step to eager, and offer the functions that it calls instead.
        if (code := dynamo.traced_code()) is None or code.co_name != name:
            return module.forward
        if len(module.graph.output_node().all_input_nodes) != 1:
            raise RuntimeError("its forward keeps tensors for itself")
        _LOG.warning("ntcompile is compiling %s. Later calls reuse it.", self.description)
        obstacle, sources = obstacle_in(module, self.backend), guards.argument_sources(module)
        is_padded = not any(source.name.endswith(".state_row") for source in sources)
        sizes = {
            symbol: Size(place, usual_sizes(sources[place].name, is_padded) or [hint])
            for symbol, place, hint in guards.dynamic_sizes(module)
        }
        with ahead.collecting() as calls, artifacts.bundling():
            compiled = self.backend.compile(module, inputs)
        tokens = (
            x
            for x, s in zip(inputs, sources)
            if isinstance(x, torch.SymInt) and counts_tokens(s.name)
        )
        is_unrolled = not all(shapes.allows(count, _ODD_COUNTS) for count in tokens)
        graph = Graph(compiled, obstacle, list(calls.values()), sizes, is_unrolled)
        graph.build_kernels_later()
        with self._saving():
            if not artifacts.can_serialise(compiled):
                raise guards.NotPortable("PyTorch does not cache it, as under a custom pass")
            _handed_over.reader = guards.write_reader(sources, self.function.__globals__)

        def hand_over(*arguments: Any) -> tuple[None]:
            _handed_over.bound = Bound(graph, arguments)
            return (None,)

        return hand_over
