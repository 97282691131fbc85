"""The candidates for `Experts`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ntcompile.lowerings.experts import by_expert, by_token
from ntcompile.ops import Experts
from ntcompile.runtime import Candidates, DeviceInfo, lowers


@lowers(Experts)
def lower(gpu: DeviceInfo, call: Experts[Tensor], outputs: list[Tensor]) -> Candidates:
    shared: dict[str, Any] = {
        "num_experts": call.down.shape[0],
        "bounds": call.bounds,
        "dot_dtype": str(call.dot_dtype),
        "tf32": gpu.tf32 and call.dot_dtype == torch.float32,
        "has_fp8": gpu.has_fp8,
    }
    # Up to here few tokens share an expert, so grouping them would save less than it costs.
    if call.ids.numel() <= call.down.shape[0]:
        yield by_token.steps(gpu, call, outputs[0], **shared)
    for is_small in (False, True):
        yield by_expert.steps(gpu, call, outputs[0], is_small, **shared)
