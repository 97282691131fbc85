"""Where the kernels run."""

from __future__ import annotations

import torch

from ntcompile._compat.triton import INTERPRETED

REQUIREMENT = (
    "they need an NVIDIA GPU of compute capability 8.0 or later, "
    "or CPU tensors and TRITON_INTERPRET=1 set before Triton is imported"
)


def runs_on(device: torch.device) -> bool:
    if INTERPRETED:
        return device.type in ("cpu", "cuda")
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)
