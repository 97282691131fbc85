"""A model's Python state: all but the values of its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from ntcompile._compat.modules import global_hooks, own_attributes, tables_of, version_of
from ntcompile._compat.transformers import is_foreign_hook

_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device}
_MAX_ITEMS, _MAX_DEPTH = 512, 4


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            yield cell.cell_contents


class ModelState:
    """What is learnt of a model holds for as long as its `key` is the same.

    The key refers to no module or tensor, so it may outlive them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.has_hooks = any(global_hooks())
        # Live views of each container that the key describes.
        self._containers: list[Iterable[Any]] = [hooks.values() for hooks in global_hooks()]
        self._described: dict[int, Hashable] = {}
        self.key = tuple(map(self._describe_module, model.modules()))

    def _describe_module(self, module: nn.Module) -> Hashable:
        parameters, buffers, children, *hooks = tables = tables_of(vars(module))
        self._containers += (table.values() for table in (vars(module), *tables))
        if any(hooks):
            self.has_hooks |= any(is_foreign_hook(h) for table in hooks for h in table.values())
        items = (*own_attributes(module), *parameters.items(), *buffers.items())
        described = [(name, self._describe(value, _MAX_DEPTH)) for name, value in items]
        forward = self._describe(type(module).forward, _MAX_DEPTH)
        return type(module), forward, len(children), *described

    def _describe(self, value: Any, depth: int) -> Hashable:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            strides = value.stride() if value.layout == torch.strided else None
            return type(value), value.shape, strides, value.dtype, value.device
        if id(value) not in self._described:
            self._described[id(value)] = id(value)  # For a cycle, and for what is left opaque.
            if depth and (parts := self._parts(value)) is not None:
                described = (self._describe(part, depth - 1) for part in parts)
                self._described[id(value)] = type(value), *described
        return self._described[id(value)]

    def _parts(self, value: Any) -> Iterable[Any] | None:
        if isinstance(value, (nn.Module, Cache, GenerationConfig)):
            return ()
        if isinstance(value, types.MethodType):
            return (value.__func__,)
        if isinstance(value, types.FunctionType):
            named = map(value.__globals__.get, value.__code__.co_names)
            return value.__code__, *named, *_enclosed(value)
        if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            value = None if isinstance(value, type) else getattr(value, "__dict__", None)
        if not isinstance(value, (dict, list, tuple, set)) or len(value) > _MAX_ITEMS:
            return None
        self._containers.append(value.values() if isinstance(value, dict) else value)
        return (*value, *value.values()) if isinstance(value, dict) else value


class Watch(ModelState):
    """It holds on to the model's parts, so that it can tell quickly whether any was touched."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        plain = (tensor for tensor in self.tensors if type(tensor) in (Tensor, nn.Parameter))
        self._versioned = [tensor for tensor in plain if not tensor.is_inference()]
        self._before = self._contents(), self._stamps()

    def has_changed(self) -> bool:
        """A tensor that was replaced, or updated in place, counts too."""
        (before, stamps), now = self._before, self._contents()
        is_same = len(now) == len(before) and all(map(operator.is_, now, before))
        return not is_same or self._stamps() != stamps

    def _contents(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._containers))

    def _stamps(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._versioned), *map(version_of, self._versioned)]
