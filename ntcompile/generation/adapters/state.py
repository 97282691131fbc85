"""A model's Python state: all but the values of its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from ntcompile._compat import training
from ntcompile._compat.modules import (
    children_of,
    global_hooks,
    hook_tables_of,
    own_attributes,
    tensor_tables_of,
    version_of,
)
from ntcompile._compat.tensor_parallel import is_dtensor
from ntcompile._compat.transformers import is_foreign_hook
from ntcompile.generation.adapters.wrappers import MARK

_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device}
_MAX_ITEMS, _MAX_DEPTH = 512, 4
# No step sees these.
_IGNORED = {*training.ATTRIBUTES, MARK, "generate", "peft_config"}

_is_present = functools.partial(operator.is_not, None)
_layout_of = operator.attrgetter("__class__", "shape", "dtype", "device")


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            yield cell.cell_contents


def _values(tables: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, filter(None, tables)))


def modules_of(model: nn.Module) -> list[nn.Module]:
    found, level = {id(model): model}, [model]
    while level:
        children = _values(map(children_of, map(vars, level)))
        level = [child for child in children if child is not None and id(child) not in found]
        found.update(zip(map(id, level), level))
    return list(found.values())


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    tables = map(operator.itemgetter(0), map(tensor_tables_of, map(vars, modules)))
    return list(filter(_is_present, _values(tables)))


@functools.lru_cache(maxsize=1024)
def _without_ignored(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in _IGNORED)


class ModelState:
    """What is learnt of a model holds for as long as its `key` is the same.

    The key refers to no module or tensor, so it may outlive them. Every call of `generate` makes
    one, so the loops over all modules are `map`s, which run in C.
    """

    def __init__(self, model: nn.Module, modules: list[nn.Module] | None = None) -> None:
        self.modules = modules = modules or modules_of(model)
        attributes = list(map(vars, modules))
        stored = list(chain.from_iterable(map(tensor_tables_of, attributes)))
        hooks = [*global_hooks(), *chain.from_iterable(map(hook_tables_of, attributes))]
        foreign = filter(is_foreign_hook, _values(hooks))
        self.has_hooks = not all(map(training.is_gradient_hook, foreign))
        self.parameters = parameters_of(modules)
        self.tensors = [*self.parameters, *filter(_is_present, _values(stored[1::2]))]
        self._attributes, self._tables = attributes, [*stored, *hooks]
        # The other containers that the key describes.
        self._containers: list[Iterable[Any]] = []
        self._described: dict[int, Hashable] = {}

        names = tuple(map(_without_ignored, map(tuple, attributes)))
        kinds = tuple(map(type, modules))
        self._getters = list(map(own_attributes, names))
        forwards = [cast(Any, kind).forward for kind in dict.fromkeys(kinds)]
        described = [
            value if type(value) in _ATOMS else self._describe(value, _MAX_DEPTH)
            for value in chain(self._own_values(), forwards)
        ]
        self.key = kinds, names, tuple(described), tuple(map(_layout_of, self.tensors))

    def _own_values(self) -> Iterator[Any]:
        return chain(*[get(attributes) for get, attributes in zip(self._getters, self._attributes)])

    def _describe(self, value: Any, depth: int) -> Hashable:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor
        if id(value) not in self._described:
            self._described[id(value)] = self._identify(value)
            if depth and (parts := self._parts(value)) is not None:
                described = (self._describe(part, depth - 1) for part in parts)
                self._described[id(value)] = type(value), *described
        return self._described[id(value)]

    def _identify(self, value: Any) -> Hashable:
        """For a cycle, and for what is left opaque."""
        return id(value)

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


class PortableState(ModelState):
    """Its key holds no address. Of an object that is left opaque, it knows only the class."""

    def _identify(self, value: Any) -> Hashable:
        named = type, enum.Enum, types.CodeType, types.FunctionType, types.ModuleType
        return value if isinstance(value, named) else type(value)


class Watch(ModelState):
    """It holds on to the model's parts, so that it can tell quickly whether any was touched."""

    def __init__(self, model: nn.Module, modules: list[nn.Module] | None = None) -> None:
        super().__init__(model, modules)
        plain = (t for t in self.tensors if type(t) in (Tensor, nn.Parameter) or is_dtensor(t))
        self._versioned = [tensor for tensor in plain if not tensor.is_inference()]
        self._tables += map(children_of, self._attributes)
        self._containers += (table.values() for table in self._tables if table)
        self._tables += self._attributes
        self._before = self._contents(), self._stamps()

    def has_changed(self) -> bool:
        """A tensor that was replaced, or updated in place, counts too."""
        before, stamps = self._before
        if self._stamps() != stamps:
            return True
        now = self._contents()
        return len(now) != len(before) or not all(map(operator.is_, now, before))

    def _contents(self) -> list[Any]:
        return [*self._own_values(), *chain.from_iterable(self._containers)]

    def _stamps(self) -> list[int]:
        tensors, entries = self._versioned, sum(map(len, self._tables))
        return [entries, *map(Tensor.data_ptr, tensors), *map(version_of, tensors)]
