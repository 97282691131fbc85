"""Two ways to change what a library does."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any


def copied(function: Any, namespace: dict[str, Any]) -> Any:
    """The same function, with its own code object and with `namespace` as its globals."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def rebound(function: Any, **replacements: Any) -> Any:
    """A copy of `function` that sees other globals, as do its neighbours. Nobody else does."""
    if unknown := replacements.keys() - function.__globals__.keys():
        raise ImportError(f"{function.__module__} no longer has {', '.join(sorted(unknown))}")
    namespace = dict(function.__globals__)
    for name, value in function.__globals__.items():
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            namespace[name] = copied(value, namespace)
    namespace.update(replacements)
    return copied(function, namespace)


@contextlib.contextmanager
def patched(target: Any, **replacements: Any) -> Iterator[None]:
    """Set attributes for a while. Every thread sees them, so this is the last resort."""
    own = {name: vars(target)[name] for name in replacements if name in vars(target)}
    try:
        for name, value in replacements.items():
            setattr(target, name, value)
        yield
    finally:
        for name in replacements:
            if name in own:
                setattr(target, name, own[name])
            else:
                delattr(target, name)
