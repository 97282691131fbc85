"""The model's step under `torch.compile`, as a graph and the tensors that it would read.

Dynamo checks its guards and gathers the graph's arguments, but the backend's function only hands
them over. So the caller decides when the graph runs, and can record it.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ntcompile._compat import dynamo, inductor
from ntcompile._compat.fx import called_namespace
from ntcompile.errors import Unsupported
from ntcompile.repairs import torch_bugs

_LOG = logging.getLogger("ntcompile")
# PyTorch's own operators do not wait for the host, but for those that read a value back.
_PLAIN_NAMESPACES = (None, "aten", "prims", "ntcompile", "torchao")

_handed_over = threading.local()


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str = "ntops"
    options: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # Options may hold lists and functions, so they are compared by this.
    key: Hashable = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    run: Callable[..., Sequence[Tensor]]
    # Why a CUDA graph cannot hold it, if so.
    obstacle: str | None


def _plain_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (Tensor, torch.nn.Parameter):
            yield value
        elif hasattr(value, "__tensor_flatten__"):
            yield from _plain_tensors(
                [getattr(value, name) for name in value.__tensor_flatten__()[0]]
            )
        elif isinstance(value, Tensor):
            yield value


@dataclasses.dataclass(frozen=True)
class Bound:
    graph: Graph
    arguments: Sequence[Any]

    def __call__(self) -> Tensor:
        return self.graph.run(*self.arguments)[0]

    @property
    def tensors(self) -> Iterator[Tensor]:
        return _plain_tensors(self.arguments)

    def addresses(self, device: torch.device) -> Hashable:
        """What a CUDA graph holds of the arguments: addresses, and the values of the host's."""
        on_host = device.type != "cpu"
        return tuple(
            tuple(tensor.flatten().tolist()) if on_host and tensor.is_cpu else tensor.data_ptr()
            for tensor in self.tensors
        )


def _obstacle(module: GraphModule, backend: Backend) -> str | None:
    if backend.options.get("ntops.verify"):
        return "`ntops.verify` reads each kernel's result back"
    for node in module.graph.nodes:
        if called_namespace(node.target) not in _PLAIN_NAMESPACES:
            return f"the model calls {node.target}, which may depend on the host"
        if node.meta.get("unbacked_bindings"):
            return f"the model reads a value back from the device, in `{node.name}`"
    return None


class CompiledStep:
    """`function`, whose graphs count towards no other's recompile limit."""

    def __init__(self, function: Callable[..., Tensor], backend: Backend, description: str) -> None:
        self.function, self.backend, self.description = function, backend, description
        self._start_afresh()

    def _start_afresh(self) -> None:
        function = dynamo.with_its_own_cache(self.function)
        backend = functools.partial(_compile, function.__name__, self.backend, self.description)
        self._traced = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def bind(self, *arguments: Any) -> Bound | Tensor:
        """Under a stance that bypasses the backend, the step runs, and this is its result."""
        torch_bugs.allow_compiling_in_any_thread()
        try:
            result = self._traced(*arguments)
        except dynamo.RecompileLimitHit:  # Those were for models that may be long gone.
            self._start_afresh()
            return self.bind(*arguments)
        except dynamo.CompileError as error:
            if isinstance(
                cause := getattr(error, "inner_exception", error), torch.OutOfMemoryError
            ):
                raise cause from None
            first_line = str(cause).strip().partition("\n")[0]
            raise Unsupported(f"the model does not compile as one graph: {first_line}") from error
        return vars(_handed_over).pop("bound") if result is None else result


def _compile(
    name: str, backend: Backend, description: str, module: GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    from ntcompile.backend import backend as ntops

    # A stance may leave the step to eager, and offer the functions that it calls instead.
    if (code := dynamo.traced_code()) is None or code.co_name != name:
        return module.forward
    if len(module.graph.output_node().all_input_nodes) != 1:
        raise RuntimeError("its forward keeps tensors for itself")
    _LOG.warning("ntcompile is compiling %s. Later calls reuse it.", description)
    obstacle = _obstacle(module, backend)
    compiled: Any
    if backend.name == "ntops":
        compiled = ntops(module, inputs, options=backend.options)
    else:
        compiled = inductor.compile_fx(module, inputs, config_patches=backend.options)
    graph = Graph(compiled, obstacle)

    def hand_over(*arguments: Any) -> tuple[None]:
        _handed_over.bound = Bound(graph, arguments)
        return (None,)

    return hand_over
