"""The model in a wider dtype, which the contenders' results are checked against."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from ntcompile.tools.bench.routing import expert_layers

# Beyond this, the wide weights would crowd the contenders out of the GPU.
MAX_WIDE_BYTES = 16 << 30


def _widen_during_calls(module: nn.Module, weight: nn.Parameter, dtype: torch.dtype) -> None:
    narrow = weight.data
    module.register_forward_pre_hook(lambda *_: setattr(weight, "data", narrow.to(dtype)))
    module.register_forward_hook(lambda *_: setattr(weight, "data", narrow))


def widened(model: Any) -> Any:
    """A copy in the next wider dtype, made without a narrow copy of the weights on the way."""
    dtype = torch.float64 if next(model.parameters()).itemsize == 4 else torch.float32
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    is_huge = sum(weight.numel() for weight in weights) * dtype.itemsize > MAX_WIDE_BYTES
    # The first weight gives the model its `dtype`, and a gradient needs a weight that stays wide.
    # A model may read a small weight, such as a convolution's, without calling its module.
    large = (w for w in weights[1:] if w.ndim > 1 and w.nbytes > MAX_WIDE_BYTES >> 13)
    late = list(large) if is_huge and not torch.is_grad_enabled() else []
    sources = {id(weight): weight.detach() for weight in late}
    copies: dict[int, Any] = {
        id(w): nn.Parameter(w.new_empty(0) if id(w) in sources else w.detach().to(dtype, copy=True))
        for w in weights
    }
    codes = {id(buffer): buffer for buffer in model.buffers() if not buffer.is_floating_point()}
    wide = copy.deepcopy(model, copies | codes).to(dtype)
    if dtype == torch.float64 and expert_layers(wide):  # `grouped_mm` has no float64.
        wide.set_experts_implementation("eager")
    narrow = {id(copies[key]): source for key, source in sources.items()}
    for module in wide.modules():
        for weight in module.parameters(recurse=False):
            if id(weight) in narrow:
                weight.data = narrow[id(weight)]
                _widen_during_calls(module, weight, dtype)
    return wide
