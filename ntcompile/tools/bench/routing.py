"""The same experts for every contender, while its outputs are checked.

Rounding decides between experts that nearly tie. Another choice in a contender would pass for an
error, and one in eager would widen the bound enough to hide one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ntcompile._compat.tools import experts_implementation


def expert_layers(model: Any) -> list[nn.Module]:
    return [
        module
        for name, module in model.named_modules()
        if name.endswith("experts") and hasattr(module, "num_experts")
    ]


def _reroute(by_token: bool, experts: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if len(arguments) != 3 or arguments[1].is_floating_point():
        return None
    x, ids, shares = arguments
    slots = torch.arange(ids.numel(), device=ids.device, dtype=ids.dtype).view_as(ids)
    top_k = ids.shape[-1]
    fixed_shares = (slots % top_k + 1) / (top_k * (top_k + 1) / 2)
    return x, slots % (experts.num_experts if by_token else top_k), fixed_shares.to(shares.dtype)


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
    hook = functools.partial(_reroute, by_token)
    with contextlib.ExitStack() as hooks:
        for experts in expert_layers(model):
            hooks.enter_context(experts.register_forward_pre_hook(hook))
        yield
