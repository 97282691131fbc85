"""CUDA graphs that are recorded at their second use, and share one pool of memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ntcompile._compat.fx import called_namespace

_MAX_GRAPHS = 256
# PyTorch's own operators do not wait for the host, but for those that read a value back.
_PLAIN_NAMESPACES = (None, "aten", "prims", "ntcompile", "torchao")


def can_be_recorded(module: GraphModule) -> bool:
    """Whether one of Dynamo's graphs runs without waiting for the host."""
    for node in module.graph.nodes:
        is_plain = called_namespace(node.target) in _PLAIN_NAMESPACES
        if not is_plain or node.meta.get("unbacked_bindings"):
            return False
        # Elsewhere it loops over the groups on the host.
        if "grouped_mm" in str(node.target) and torch.cuda.get_device_capability()[0] not in (
            9,
            10,
        ):
            return False
    return True


def addresses(arguments: Sequence[Any]) -> tuple[Hashable, ...]:
    """What a CUDA graph holds of a compiled graph's arguments: addresses, and the host's values."""

    def address(value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return value
        if hasattr(value, "__tensor_flatten__"):
            return addresses([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        return value.data_ptr() if value.is_cuda else tuple(value.flatten().tolist())

    return tuple(map(address, arguments))


class Graphs:
    """What is recorded returns nothing, so the graphs can replay in any order."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graphs: OrderedDict[Hashable, torch.cuda.CUDAGraph | None] = OrderedDict()

    def run(self, key: Hashable, launch: Callable[[], None]) -> Callable[[], None] | None:
        """Run `launch`. If there is a graph for it by now, return what replays that."""
        if key not in self.graphs:  # The first run builds and tunes kernels, which no graph may.
            launch()
            self.graphs[key] = None
            if len(self.graphs) > _MAX_GRAPHS:
                self.graphs.popitem(last=False)
            return None
        self.graphs.move_to_end(key)
        graph = self.graphs[key] = self.graphs[key] or self._record(launch)
        graph.replay()
        return graph.replay

    def _record(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Not by `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache."""
        pool = next((other.pool() for other in self.graphs.values() if other), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            # A new thread cannot make one while it records. The stream gets its workspace too.
            torch.cuda.current_blas_handle()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph
