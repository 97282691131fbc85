"""All that a function reads beside its tensors, found in its bytecode without running it."""

from __future__ import annotations

import builtins
import dis
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ntcompile.fx.rule import require

# How a value is reached: steps of a kind and a name.
Path = tuple[tuple[str, Any], ...]

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
_BUILTINS = "abs bool float int isinstance len list map max min range slice sum tuple zip"
# PyTorch's functions of tensors can be overridden. These others have no effect either.
_FACTORIES = "arange empty eye full ones promote_types zeros"
_EFFECTS = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_LAYOUTS = {"stride", "is_contiguous", "storage_offset", "data_ptr", "requires_grad"}
_MAX_READS = 256


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _is_trusted(value: Any) -> bool:
    library, name = (
        str(getattr(value, "__module__", "")).partition(".")[0],
        getattr(value, "__name__", ""),
    )
    if library == "builtins":
        return name in _BUILTINS.split() or name.endswith(("Error", "Exception"))
    if library == "torch" and callable(value):
        is_known = name.startswith("is_") or name in _FACTORIES.split()
        return is_known or value in torch.overrides.get_testing_overrides()
    return library in ("math", "einops") and callable(value)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _loads(code: types.CodeType) -> Iterator[tuple[bool, str, list[str]]]:
    """Each name that is read, whether it is a global, and the attributes that are read from it."""
    attributes: list[str] = []
    for instruction in reversed(list(_instructions(code))):
        kind, name = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.insert(0, name)
            continue
        if kind in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in kind:
            *others, last = name if type(name) is tuple else [name]
            yield from ((False, other, []) for other in others)
            yield kind == "LOAD_GLOBAL", last, attributes
        attributes = []


def used_names(code: types.CodeType) -> list[str]:
    """The parameters and the free variables that it reads."""
    starred = sum(bool(code.co_flags & flag) for flag in (0x04, 0x08))
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    loaded = {name for is_global, name, _ in _loads(code) if not is_global}
    return [name for name in (*names, *code.co_freevars) if name in loaded]


def reads_of(
    code: types.CodeType, scope: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[Path, Any]:
    """The constants and functions that a call reaches from its globals and `given` objects."""
    reads: dict[Path, Any] = {}
    roots = {name: ((("local", name),), value) for name, value in given.items()}
    _collect(code, scope, roots, (), reads)
    return reads


def _collect(
    code: types.CodeType,
    scope: Mapping[str, Any],
    roots: Mapping[str, tuple[Path, Any]],
    prefix: Path,
    reads: dict[Path, Any],
) -> None:
    for step in _instructions(code):
        is_effect = step.opname in _EFFECTS or (
            step.opname == "IMPORT_NAME" and step.argval != "torch"
        )
        is_effect |= step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        require(not is_effect, f"its function changes or imports `{step.argval}`")
        is_layout = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _LAYOUTS
        require(not is_layout, f"its function reads `{step.argval}`")
    for is_global, name, attributes in _loads(code):
        if is_global and name not in scope:
            require(_is_trusted(getattr(builtins, name, None)), f"its function uses `{name}`")
        elif is_global or name in roots:
            path, value = ((*prefix, ("global", name)), scope[name]) if is_global else roots[name]
            for attribute in attributes:
                if is_constant(value) or not hasattr(value, attribute):
                    break
                path, value = (*path, ("attribute", attribute)), getattr(value, attribute)
            _note(path, value, reads)


def _note(path: Path, value: Any, reads: dict[Path, Any]) -> None:
    if path in reads:
        return
    reads[path] = value
    if is_constant(value) or _is_trusted(value):
        return
    name = next(name for kind, name in reversed(path) if kind in ("global", "local"))
    is_helper = type(value) is types.FunctionType and not value.__module__.startswith("torch")
    is_helper = is_helper and not value.__kwdefaults__ and len(reads) < _MAX_READS
    require(is_helper, f"its function uses `{name}`, which is no constant or plain function")
    _note((*path, ("attribute", "__defaults__")), value.__defaults__, reads)
    cells = enumerate(zip(value.__code__.co_freevars, value.__closure__ or ()))
    roots = {name: ((*path, ("cell", place)), cell.cell_contents) for place, (name, cell) in cells}
    _collect(value.__code__, value.__globals__, roots, path, reads)
