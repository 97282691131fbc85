"""Facts about a whole graph, worked out once for all the rules that ask."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.fx import Graph

Fact = TypeVar("Fact")

_FACTS: dict[Graph, dict[Any, Any]] = {}


@contextlib.contextmanager
def remembering(graph: Graph) -> Iterator[None]:
    """Keep the facts about `graph` for the duration of a pass."""
    _FACTS[graph] = {}
    try:
        yield
    finally:
        del _FACTS[graph]


def per_graph(function: Callable[[Graph], Fact]) -> Callable[[Graph], Fact]:
    @functools.wraps(function)
    def remembered(graph: Graph) -> Fact:
        facts = _FACTS.get(graph, {})
        if function not in facts:
            facts[function] = function(graph)
        return facts[function]

    return remembered


def shared_by_layers(graph: Graph, kind: str) -> dict[Any, Any]:
    """Where a rule keeps what it has made for one layer, to give to the next."""
    return _FACTS.get(graph, {}).setdefault(kind, {})
