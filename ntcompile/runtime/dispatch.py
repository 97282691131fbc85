"""Register lowerings as the ops' implementations, and find the plan for each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops import Op
from ntcompile.ops.base import LIBRARY
from ntcompile.runtime.arguments import ALIGNMENT
from ntcompile.runtime.autotune import tuned_device
from ntcompile.runtime.device import device_info, tf32_allowed
from ntcompile.runtime.plan import Lowering, Plan
from ntcompile.runtime.trace import log_artifact
from ntcompile.runtime.verify import run_verified

LOWERINGS: dict[type[Op[Any]], Lowering] = {}
IMPLEMENTATIONS: dict[type[Op[Any]], Implementation] = {}

# A growing KV cache has a new shape at every step. Plans are cheap; their kernels are kept apart.
_MAX_PLANS = 4096


def lowers(op: type[Op[Any]]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS[op] = lowering
        IMPLEMENTATIONS[op] = Implementation(op)
        for key in ("CUDA", "CPU"):
            LIBRARY.impl(op.name, IMPLEMENTATIONS[op].dispatched, key)
        return lowering

    return register


def _describe(arguments: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """The arguments, with each tensor as its layout. The tensors are collected on the way."""
    key = []
    for value in arguments:
        if isinstance(value, Tensor):
            tensors.append(value)
            # The dispatcher resolves a lazy negation, so such a tensor never matches a plan.
            alignment = None if value.is_neg() else value.data_ptr() % ALIGNMENT
            value = (value.shape, value.stride(), value.dtype, value.get_device(), alignment)
        elif type(value) is list:
            value = _describe(value, tensors)
        key.append(value)
    return tuple(key)


def _plan_key(arguments: Any, tune: int, dump: str | None) -> tuple[Any, list[Tensor]]:
    """All that a plan depends on, and the tensors to run it on."""
    tensors: list[Tensor] = []
    return (_describe(arguments, tensors), tune, dump, tf32_allowed()), tensors


def _is_current(device: int) -> bool:
    return device < 0 or device == torch._C._cuda_getDevice()


class Implementation:
    """One op's plans, by all that they depend on."""

    def __init__(self, op: type[Op[Any]]) -> None:
        self.op = op
        self.plans: dict[Any, Callable[[list[Tensor]], list[Tensor]]] = {}

    def dispatched(
        self, *arguments: Any, tune: int = 0, verify: str | None = None, dump: str | None = None
    ) -> Any:
        if verify is None:
            return self.op.pack(self._run(arguments, tune, dump))
        call = self.op.from_arguments(arguments)
        outputs = run_verified(call, lambda: self._run(arguments, tune, dump), source=verify)
        return self.op.pack(outputs)

    def direct(
        self, *arguments: Any, tune: int = 0, verify: str | None = None, dump: str | None = None
    ) -> Any:
        """For Inductor's code. A planned call skips the dispatcher, which costs half its time."""
        key, tensors = _plan_key(arguments, tune, dump)
        plan = self.plans.get(key)
        watched = verify is not None or torch.autograd.profiler._is_profiler_enabled
        if plan is None or watched or not _is_current(tensors[0].get_device()):
            return self.op.overload(*arguments, tune=tune, verify=verify, dump=dump)
        return self.op.pack(plan(tensors))

    def _run(self, arguments: tuple[Any, ...], tune: int, dump: str | None) -> list[Tensor]:
        key, tensors = _plan_key(arguments, tune, dump)
        if not _is_current(device := tensors[0].get_device()):
            with torch.cuda.device(device):
                return self._run(arguments, tune, dump)
        plan = self.plans.get(key)
        if plan is None:
            if len(self.plans) >= _MAX_PLANS:
                self.plans.clear()
            plan = self.plans[key] = _load(self.op.from_arguments(arguments), tensors, tune, dump)
        return plan(tensors)


def _load(
    call: Op[Tensor], tensors: list[Tensor], tune: int, dump: str | None
) -> Callable[[list[Tensor]], list[Tensor]]:
    device = tensors[0].device
    if stray := next((tensor.device for tensor in tensors if tensor.device != device), None):
        raise ValueError(f"ntcompile::{call.name} got tensors on both {device} and {stray}")
    lowering, gpu = LOWERINGS[type(call)], device_info(device)
    if tune and not gpu.interpreted:
        gpu = tuned_device(lowering, gpu, call, max_configs=tune)
    plan = Plan(lowering, gpu, call)
    for launch in plan.launches:
        log_artifact(launch.kernel.name, launch.variant().source.__str__, dump)
    return plan.load(device)
