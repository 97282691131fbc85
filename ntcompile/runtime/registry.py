"""Register a lowering as its op's implementation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ntcompile.ops import Op
from ntcompile.ops.base import LIBRARY
from ntcompile.runtime.candidates import LOWERINGS, Lowering
from ntcompile.runtime.dispatch import Implementation

IMPLEMENTATIONS: dict[type[Op[Any]], Implementation] = {}


def implement(implementation: Implementation) -> None:
    IMPLEMENTATIONS[implementation.op] = implementation
    for key in ("CUDA", "CPU"):
        LIBRARY.impl(implementation.op.name, implementation.dispatched, key)


def lowers(op: type[Op[Any]]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS[op] = lowering
        implement(Implementation(op))
        return lowering

    return register
