"""Record CUDA graphs through the CUDA runtime.

While `torch.cuda.CUDAGraph` records, it takes over the device's random generator, so that a draw
in any other thread raises. Our steps draw nothing from that generator.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import runtime

from ntcompile._compat.torch import current_stream

# `torch.cuda.MemPool` is public, but aborts if it is freed while another pool is in use.
_ALLOCATOR: Any = torch._C
_LOCK = threading.Lock()


def _checked(status: Any, result: Any = None) -> Any:
    if status != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA error: {status.name}")
    return result


@functools.cache
def _recording_stream(index: int) -> torch.cuda.Stream:
    """Not one of PyTorch's, which it also hands to other threads."""
    stream = _checked(*runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
    return torch.cuda.ExternalStream(int(stream), index)


class Recorder:
    """Its graphs allocate from one private pool. The device must be current."""

    def __init__(self, device: torch.device) -> None:
        self.index, self.pool = device.index, torch.cuda.graph_pool_handle()

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        with _LOCK, torch.cuda.stream(stream := _recording_stream(self.index)):
            # A new thread cannot make one while it records. The stream gets its workspace too.
            torch.cuda.current_blas_handle()
            _ALLOCATOR._cuda_beginAllocateCurrentThreadToPool(self.index, self.pool)
            weakref.finalize(
                self, _ALLOCATOR._cuda_releasePool, self.index, self.pool
            ).atexit = False
            mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
            try:
                _checked(*runtime.cudaStreamBeginCapture(stream.cuda_stream, mode))
                launch()
            finally:
                status, graph = runtime.cudaStreamEndCapture(stream.cuda_stream)
                _ALLOCATOR._cuda_endAllocateToPool(self.index, self.pool)
        executable = _checked(*runtime.cudaGraphInstantiate(_checked(status, graph), 0))
        runtime.cudaGraphDestroy(graph)

        def replay() -> None:  # It refers to `self`, which keeps the pool.
            _checked(*runtime.cudaGraphLaunch(executable, current_stream(self.index)))

        weakref.finalize(replay, runtime.cudaGraphExecDestroy, executable).atexit = False
        return replay
