"""A compiled graph, and the tensors that one call of it would read."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntcompile.runtime import ahead


class Size(NamedTuple):
    """A dynamic size: its place among the graph's arguments, and its usual values."""

    place: int
    usual: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    run: Callable[..., Sequence[Tensor]]
    # Why a CUDA graph cannot hold it, if so.
    obstacle: str | None
    # Its calls of our ops, and the sizes that their layouts name.
    calls: Sequence[ahead.Template] = ()
    sizes: dict[str, Size] = dataclasses.field(default_factory=dict)
    # Whether it serves only some counts of tokens, as when Dynamo has unrolled a loop over them.
    is_unrolled: bool = False

    def build_kernels_later(self) -> None:
        ahead.build_later(self.calls, {name: size.usual for name, size in self.sizes.items()})


_have_run: weakref.WeakSet[Graph] = weakref.WeakSet()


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
        if self.graph not in _have_run:  # Or it would build its kernels one after the other.
            _have_run.add(self.graph)
            sizes = {name: [self.arguments[size.place]] for name, size in self.graph.sizes.items()}
            ahead.build_now(self.graph.calls, sizes)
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
