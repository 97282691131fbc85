"""Twins: shallow copies of modules, which can be edited with no effect on the model."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ntcompile._compat.modules import children_of, shallow_copy
from ntcompile._compat.training import uncompiled

# What stands in for each object, by its id.
_Twins = dict[int, Any]


def with_twins(model: Any, chosen: Iterable[nn.Module], edit: Callable[[nn.Module], None]) -> Any:
    """Copy the `chosen` modules and those on the way to them, and `edit` each copy."""
    wanted = set(map(id, chosen))
    return _visit(model, wanted, edit, {}) if wanted else model


def _visit(module: Any, wanted: set[int], edit: Callable[[Any], None], twins: _Twins) -> Any:
    if module is not None and id(module) not in twins:
        twins[id(module)], own = module, children_of(vars(module))
        children = {name: _visit(child, wanted, edit, twins) for name, child in own.items()}
        if id(module) in wanted or not _are_same(children.values(), own.values()):
            twin = twin_of(module, twins)
            children_of(vars(twin)).update(children)
            edit(twin)
    return twins.get(id(module))


def twin_of(module: nn.Module, twins: _Twins) -> Any:
    """A `forward` that was set on the module, as by accelerate or TRL, runs the twin instead."""
    twin = twins[id(module)] = shallow_copy(module)
    if "forward" in (own := vars(twin)):
        own["forward"] = uncompiled(own["forward"])
        own.update({name: _rebound(value, twins) for name, value in own.items()})
    return twin


def _rebound(value: Any, twins: _Twins) -> Any:
    if id(value) not in twins and callable(value) and not isinstance(value, (nn.Module, type)):
        twins[id(value)] = value  # For a function that refers to itself.
        if (layout := _taken_apart(value)) is not None:
            parts, build = layout
            attributes = {} if isinstance(value, types.MethodType) else vars(value)
            before = [*parts, *attributes.values()]
            after = [_rebound(part, twins) for part in before]
            if not _are_same(before, after):
                twins[id(value)] = copy = build(*after[: len(parts)])
                for name, attribute in zip(attributes, after[len(parts) :]):
                    vars(copy)[name] = attribute
    return twins.get(id(value), value)


def _taken_apart(value: Any) -> tuple[list[Any], Callable[..., Any]] | None:
    """What a wrapper holds beside its attributes, and how to make it again from such parts."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__], types.MethodType
    if type(value) is functools.partial:
        return [value.func, *value.args], functools.partial(functools.partial, **value.keywords)
    if isinstance(value, types.FunctionType):
        return list(map(_contents, value.__closure__ or ())), functools.partial(_enclosing, value)
    is_wrapper = "__wrapped__" in getattr(value, "__dict__", ())
    if is_wrapper and type(value).__new__ is object.__new__:
        return [], functools.partial(object.__new__, type(value))
    return None


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # The variable is not bound yet.
        return cell.cell_contents


def _enclosing(function: Any, *contents: Any) -> Any:
    """The copy shares each variable that keeps its value."""
    pairs = zip(function.__closure__ or (), contents)
    cells = tuple(cell if _contents(cell) is new else types.CellType(new) for cell, new in pairs)
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function, updated=()) if vars(function) else copy


def _are_same(some: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(some, others))
