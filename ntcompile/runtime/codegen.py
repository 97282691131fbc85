"""Have NineToothed write a Triton function, and load it."""

from __future__ import annotations

import contextlib
import linecache
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ntcompile._compat.ninetoothed import make_source
from ntcompile.runtime.cache import cache_path, write_atomically

# Before 3.12, CPython's parser keeps its depth in state that threads share.
_LOCK = threading.Lock()


def define(name: str, source: str, filename: str, namespace: dict[str, Any]) -> Any:
    """The function `name` of `source`. Whoever inspects it reads memory, and never a file."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name]


def generate(name: str, application: Callable[..., None], arranged: Sequence[Any]) -> str:
    """The source of a module that defines the Triton function `name`."""
    with _LOCK:
        return make_source(lambda: tuple(arranged), application, (), kernel_name=name)


def load_function(name: str, source: str) -> Any:
    """The Python function that Triton compiles or interprets."""
    path = cache_path("kernels", source, ".py")
    # The file is for profilers and debuggers, which follow a binary's line numbers.
    with contextlib.suppress(OSError):
        if not path.is_file() or path.read_bytes() != source.encode():
            write_atomically(path, source.encode())
    with _LOCK:
        return define(name, source, str(path), {"__name__": __name__}).fn
