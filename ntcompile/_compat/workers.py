"""Inductor's pool of compile processes. `TORCHINDUCTOR_COMPILE_THREADS` sets its size."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from unittest import mock

from torch._inductor.async_compile import AsyncCompile, get_compile_threads

from ntcompile._compat.torch import cache_dir, settle_triton_cache


def count() -> int:
    """Zero if Inductor compiles in the calling process."""
    return threads if (threads := get_compile_threads()) > 1 else 0


def have_started() -> bool:
    return bool(count() and AsyncCompile.process_pool.cache_info().currsize)


def are_ready() -> bool:
    return have_started() and AsyncCompile.use_process_pool()


def submit(job: Callable[..., Any], *arguments: Any) -> Future[Any]:
    cache_dir()  # It sets its variable too.
    settle_triton_cache()
    return AsyncCompile.process_pool().submit(_run, dict(os.environ), job, arguments)


def _run(environment: dict[str, str], job: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A worker has its own `ptxas`, and may have started before the caches were moved."""
    with mock.patch.dict(os.environ, environment, clear=True):
        return job(*arguments)
