"""Who would run a call, asked while its graph is compiled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.torch import outside_tracing, size_hint
from ntcompile.ops import Op
from ntcompile.ops.devices import runs_on
from ntcompile.runtime.candidates import LOWERINGS, ranked
from ntcompile.runtime.device import DeviceInfo, device_info
from ntcompile.runtime.library import Library
from ntcompile.runtime.plan import meta_tensor


def library_reason(
    call: Op[Tensor], *, inside_op: bool = False, force: bool = False, gpu: DeviceInfo | None = None
) -> str | None:
    """Why PyTorch ranks first at the example sizes of a call on fake tensors. It adds no guard.

    With `inside_op`, only what the op itself can call counts, and not the graph that it replaces.
    """
    tensors = call.operands
    if type(call) not in LOWERINGS or any(None in _hints(*t.shape, *t.stride()) for t in tensors):
        return None
    if gpu is None and not runs_on(tensors[0].device):
        return None
    with outside_tracing():
        for way in ranked(gpu or device_info(tensors[0].device), call.map(_example), force):
            if not (inside_op and isinstance(way, Library) and way.function is None):
                return way.reason
    return None


def _hints(*sizes: int | torch.SymInt) -> list[Any]:
    return [size_hint(size) for size in sizes]


def _example(tensor: Tensor) -> Tensor:
    offset = size_hint(tensor.storage_offset()) or 0
    return meta_tensor(_hints(*tensor.shape), _hints(*tensor.stride()), tensor.dtype, offset)
