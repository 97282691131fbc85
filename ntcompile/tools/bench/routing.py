"""The same experts for every contender, while its outputs are checked.

Rounding decides between experts that nearly tie. Another choice in a contender would pass for an
error, and one in eager would widen the bound enough to hide one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ntcompile._compat.overrides import patched
from ntcompile._compat.tools import experts_implementation


def expert_layers(model: Any) -> list[nn.Module]:
    return [
        module
        for name, module in model.named_modules()
        if name.endswith("experts") and hasattr(module, "num_experts")
    ]


def _rerouted(experts: Any, by_token: bool) -> Callable[..., Any]:
    forward, num_experts = experts.forward, experts.num_experts

    def rerouted(*arguments: Any, **options: Any) -> Any:
        if len(arguments) != 3 or arguments[1].is_floating_point():
            return forward(*arguments, **options)
        x, ids, topk_weights = arguments
        slots = torch.arange(ids.numel(), device=ids.device, dtype=ids.dtype).view_as(ids)
        top_k = ids.shape[-1]
        fixed_topk_weights = (slots % top_k + 1) / (top_k * (top_k + 1) / 2)
        fixed_ids = slots % (num_experts if by_token else top_k)
        return forward(x, fixed_ids, fixed_topk_weights.to(topk_weights.dtype), **options)

    return rerouted


@contextlib.contextmanager
def grouped_experts(model: Any) -> Iterator[None]:
    """For reading a prompt, for which `batched_mm` would copy the weights of every token."""
    with contextlib.ExitStack() as restore:
        if experts_implementation(model) == "batched_mm":
            restore.callback(model.set_experts_implementation, "batched_mm")
            model.set_experts_implementation("grouped_mm")
        yield


@contextlib.contextmanager
def fixed_routing(model: Any, by_token: bool) -> Iterator[None]:
    """With `by_token`, a token's place in the call decides its experts. Or all have the same."""
    with contextlib.ExitStack() as restore:
        for experts in expert_layers(model):
            # With a hook instead, `generate` would hand over, and eager would be checked.
            restore.enter_context(patched(experts, forward=_rerouted(experts, by_token)))
        yield
