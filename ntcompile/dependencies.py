"""One clear error for a library that is missing or cannot start."""

from __future__ import annotations

import importlib
from types import ModuleType


def require_module(name: str, extra: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        package = f"ntcompile's `{extra}` extra" if extra else "ntcompile with its dependencies"
        raise ImportError(f"ntcompile needs {name}: install it, or install {package}") from None
    except OSError as error:  # NineToothed creates ~/.ninetoothed when it is imported.
        raise ImportError(
            f"{name} could not start ({error}): set HOME to a folder that you can write to"
        ) from None
