"""Register lowerings as the ops' implementations, and find the plan for each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import Op
from .._ops.base import LIBRARY
from .._trace import log_artifact
from .arguments import ALIGNMENT
from .card import card_of, tf32_allowed
from .plan import Lowering, Plan
from .tuning import tuned_card
from .verify import run_verified

LOWERINGS: dict[type[Op[Any]], Lowering] = {}

# A growing KV cache has a new shape at every step. Plans are cheap; their kernels are kept apart.
_MAX_PLANS = 4096


def lowers(op: type[Op[Any]]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS[op] = lowering
        implementation = _implementation(op)
        for key in ("CUDA", "CPU"):
            LIBRARY.impl(op.name, implementation, key)
        return lowering

    return register


def _describe(arguments: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that a plan depends on. The tensors are collected on the way."""
    key = []
    for value in arguments:
        if isinstance(value, Tensor):
            tensors.append(value)
            alignment = value.data_ptr() % ALIGNMENT
            value = (value.shape, value.stride(), value.dtype, value.get_device(), alignment)
        elif type(value) is list:
            value = _describe(value, tensors)
        key.append(value)
    return tuple(key)


def _implementation(op: type[Op[Any]]) -> Callable[..., Any]:
    plans: dict[Any, Callable[[list[Tensor]], list[Tensor]]] = {}

    def run(arguments: tuple[Any, ...], tune: int, dump: str | None) -> list[Tensor]:
        tensors: list[Tensor] = []
        key = (_describe(arguments, tensors), tune, dump, tf32_allowed())
        index = tensors[0].get_device()
        if index >= 0 and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return run(arguments, tune, dump)
        plan = plans.get(key)
        if plan is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plan = plans[key] = _load(op.from_arguments(arguments), tensors, tune, dump)
        return plan(tensors)

    def implementation(
        *arguments: Any, tune: int = 0, verify: str | None = None, dump: str | None = None
    ) -> Any:
        if verify is None:
            return op.pack(run(arguments, tune, dump))
        call = op.from_arguments(arguments)
        return op.pack(run_verified(call, lambda: run(arguments, tune, dump), source=verify))

    return implementation


def _load(
    call: Op[Tensor], tensors: list[Tensor], tune: int, dump: str | None
) -> Callable[[list[Tensor]], list[Tensor]]:
    device = tensors[0].device
    if stray := next((tensor.device for tensor in tensors if tensor.device != device), None):
        raise ValueError(f"ntcompile::{call.name} got tensors on both {device} and {stray}")
    lowering, card = LOWERINGS[type(call)], card_of(device)
    if tune and not card.interpreted:
        card = tuned_card(lowering, card, call, max_configs=tune)
    plan = Plan(lowering, card, call)
    for launch in plan.launches:
        log_artifact(launch.kernel.name, launch.variant().source.__str__, dump)
    return plan.load(device)
