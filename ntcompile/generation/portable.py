"""A digest of Python values that is the same in every process that has the same code."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import sys
import types
from pathlib import Path
from typing import Any

import torch

from ntcompile._compat.guards import NotPortable

# Their `repr` says all.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, slice, range, type(Ellipsis)}
_PLAIN |= {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)


def digest(value: Any) -> str:
    """Or `NotPortable`, for an object that only its address would identify."""
    return _hash(_Describer().describe(value).encode())


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _module(name: str) -> str:
    """Its file, and its library's version. The key of every cache covers torch's and Python's."""
    package = name.partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names:
        return name
    file = getattr(sys.modules.get(name), "__file__", None)
    source = _hash(Path(file).read_bytes()) if file and Path(file).is_file() else None
    return f"{name} {getattr(sys.modules.get(package), '__version__', None)} {source}"


def _functions_in(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [f for f in (member.fget, member.fset) if isinstance(f, types.FunctionType)]
    function = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
    return [function] if isinstance(function, types.FunctionType) else []


class _Describer:
    def __init__(self) -> None:
        # The values are kept, so that no other takes their addresses.
        self.known: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self.known:
            self.known[id(value)] = value, "cycle"
            parts = ",".join(map(self.describe, self._parts(value)))
            self.known[id(value)] = value, _hash(f"{type(value).__name__}({parts})".encode())
        return self.known[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return value
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.describe, value))
        if isinstance(value, dict):
            return value.items()
        if isinstance(value, types.ModuleType):
            return [_module(value.__name__)]
        if isinstance(value, type):
            return self._parts_of_class(value)
        if isinstance(value, types.CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
            return value.co_code, value.co_consts, names, getattr(value, "co_exceptiontable", None)
        if isinstance(value, types.FunctionType):
            return _module(str(value.__module__)), value.__qualname__, value.__code__
        if isinstance(value, enum.Enum):
            return type(value), value.name
        if dataclasses.is_dataclass(value) or isinstance(value, torch.nn.Module):
            return type(value), vars(value)
        if type(value) is torch.autocast:  # Its other fields are what it last found on entering.
            return [item for item in vars(value).items() if not item[0].startswith("prev")]
        if isinstance(value, _NATIVE):
            if module := getattr(value, "__module__", None):
                return _module(module), value.__name__
            return value.__qualname__, getattr(value, "__self__", None)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(wrapped := getattr(value, "__wrapped__", None), types.FunctionType):
            return type(value), wrapped
        if type(value).__module__ in ("torch._ops", "typing"):
            return [str(value)]
        raise NotPortable(f"it depends on the identity of a {type(value).__name__}")

    def _parts_of_class(self, kind: type) -> list[Any]:
        """Dynamo takes a class's methods for fixed. It patches `nn.Module` itself as it starts."""
        parts: list[Any] = [_module(str(kind.__module__)), kind.__qualname__, kind.__bases__]
        if parts[0] != kind.__module__ or torch.nn.Module in kind.__mro__[1:]:
            for name, member in vars(kind).items():
                parts += [(name, function.__code__) for function in _functions_in(member)]
        return parts
