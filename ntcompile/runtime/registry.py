"""Register a lowering as its op's implementation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ntcompile.ops import Op
from ntcompile.ops.base import LIBRARY
from ntcompile.runtime.candidates import LOWERINGS, Lowering
from ntcompile.runtime.dispatch import Implementation

IMPLEMENTATIONS: dict[type[Op[Any]], Implementation] = {}


def lowers(op: type[Op[Any]]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS[op] = lowering
        IMPLEMENTATIONS[op] = Implementation(op)
        for key in ("CUDA", "CPU"):
            LIBRARY.impl(op.name, IMPLEMENTATIONS[op].dispatched, key)
        return lowering

    return register
