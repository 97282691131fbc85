"""What the runtime needs of torch's internals."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

# The folder of Inductor's caches, with its default, has no public name.
from torch._inductor.runtime.cache_dir_utils import cache_dir, triton_cache_dir

# The only way to write to TORCH_TRACE.
from torch._logging import trace_structured
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

# The public forms of these two cost more than a launch. A build without CUDA has neither.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def settle_triton_cache() -> None:
    """Inductor moves Triton's cache like this, but only once it has a kernel of its own."""
    device = current_device() if torch.cuda.is_initialized() else 0
    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device))


def is_profiling() -> bool:
    """The profiler has no public flag."""
    return torch.autograd.profiler._is_profiler_enabled


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], Any], torch.Tensor]:
    """`empty_strided`. On a GPU it is Inductor's own call, which skips the dispatcher."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, stride, dtype: torch.empty_strided(
        shape, stride, dtype=dtype, device=device
    )


def outside_tracing() -> AbstractContextManager[Any]:
    """Make plain tensors in this thread, while a pass runs under a fake mode."""
    return _disable_current_modes()


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the example inputs, unless it depends on their data. `int` would add a guard."""
    return size if isinstance(size, int) else size.node.hint
