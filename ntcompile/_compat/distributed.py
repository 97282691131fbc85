"""Backends of `torch.distributed` that belong to no process group, so it never sees them."""

from __future__ import annotations

import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_C10D: Any = getattr(torch._C, "_distributed_c10d", None)


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def gloo(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    return _C10D.ProcessGroupGloo(store, rank, size, timeout)


def nccl(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    options = _C10D.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _C10D.ProcessGroupNCCL(store, rank, size, options)


def _on_the_current_stream(options: Any) -> Any:
    options.asyncOp = False
    return options


def all_reduce(backend: Any, tensor: Tensor) -> Any:
    """Gives the work to wait for, if the host must."""
    return backend.allreduce([tensor], _on_the_current_stream(_C10D.AllreduceOptions()))


def all_gather(backend: Any, wholes: Tensor, part: Tensor) -> Any:
    gather = getattr(backend, "all_gather_single", None) or backend._allgather_base
    return gather(wholes.view(-1), part.view(-1), _on_the_current_stream(_C10D.AllgatherOptions()))
