"""Trace a module whose `forward` sets a buffer to itself, as in `self.x = self.x.to(device)`.

A step may change nothing of the model, and Dynamo counts even this as a change.
"""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

from torch import nn

from ntcompile._compat.modules import tensor_tables_of
from ntcompile.generation.adapters.state import modules_of
from ntcompile.generation.adapters.twins import with_twins


@functools.lru_cache(maxsize=1024)
def _stored_names(kind: Any) -> frozenset[str]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def _sets_a_buffer(module: Any) -> bool:
    return not _stored_names(module.__class__).isdisjoint(tensor_tables_of(vars(module))[1])


def _keep(module: nn.Module, name: str, value: Any) -> None:
    if value is not getattr(module, name):
        raise RuntimeError(f"its forward changes `{name}`")


@functools.lru_cache(maxsize=32)
def _read_only(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__setattr__": _keep})


def with_fixed_buffers(model: Any) -> Any:
    def edit(twin: Any) -> None:
        if _sets_a_buffer(twin):
            twin.__class__ = _read_only(twin.__class__)

    return with_twins(model, filter(_sets_a_buffer, modules_of(model)), edit)
