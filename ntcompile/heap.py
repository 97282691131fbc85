"""Keep Python's garbage collector from slowing a start down."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

_THRESHOLD = 200_000


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """Importing and tracing make millions of objects that live on, and each sweep visits all."""
    usual = (0,) if torch.compiler.is_dynamo_compiling() else gc.get_threshold()
    if is_ours := 0 < usual[0] < _THRESHOLD:
        gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*usual)
