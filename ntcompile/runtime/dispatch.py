"""Find the loaded plan for each call of an op, with little host work."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.torch import current_device, is_profiling
from ntcompile.ops import Op
from ntcompile.runtime import ahead
from ntcompile.runtime.arguments import ALIGNMENT
from ntcompile.runtime.autotune import tuned
from ntcompile.runtime.candidates import choose
from ntcompile.runtime.device import device_info, tf32_allowed
from ntcompile.runtime.library import Library
from ntcompile.runtime.plan import Plan, Run, placeholder
from ntcompile.runtime.trace import log_artifact
from ntcompile.runtime.verify import run_verified

# A growing KV cache has a new shape at every step. Plans are cheap; their kernels are kept apart.
_MAX_PLANS = 4096

# The run options that a plan depends on: `tune`, `dump` and `force`.
_Options = tuple[int, str | None, bool]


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


def _plan_key(arguments: Any, options: _Options) -> tuple[Any, list[Tensor]]:
    """All that a plan depends on, and the tensors to run it on."""
    tensors: list[Tensor] = []
    return (_describe(arguments, tensors), options, tf32_allowed()), tensors


def _is_current(device: int) -> bool:
    return device < 0 or device == current_device()


class Implementation:
    """One op's plans, by all that they depend on."""

    def __init__(self, op: type[Op[Any]]) -> None:
        self.op = op
        self.plans: dict[Any, Run] = {}

    def dispatched(
        self,
        *arguments: Any,
        tune: int = 0,
        verify: str | None = None,
        dump: str | None = None,
        force: bool = False,
    ) -> Any:
        options = (tune, dump, force)
        if verify is None:
            return self.op.pack(self._run(arguments, options))
        call = self.op.from_arguments(arguments)
        outputs = run_verified(call, lambda: self._run(arguments, options), source=verify)
        return self.op.pack(outputs)

    def direct(
        self,
        *arguments: Any,
        tune: int = 0,
        verify: str | None = None,
        dump: str | None = None,
        force: bool = False,
    ) -> Any:
        """For Inductor's code. A planned call skips the dispatcher, which costs half its time."""
        key, tensors = _plan_key(arguments, (tune, dump, force))
        plan = self.plans.get(key)
        watched = verify is not None or is_profiling()
        if plan is None or watched or not _is_current(tensors[0].get_device()):
            return self.op.overload(*arguments, tune=tune, verify=verify, dump=dump, force=force)
        return self.op.pack(plan(tensors))

    def _run(self, arguments: tuple[Any, ...], options: _Options) -> list[Tensor]:
        key, tensors = _plan_key(arguments, options)
        if not _is_current(device := tensors[0].get_device()):
            with torch.cuda.device(device):
                return self._run(arguments, options)
        plan = self.plans.get(key)
        if plan is None:
            if len(self.plans) >= _MAX_PLANS:
                self.plans.clear()
            plan = self.plans[key] = _load(self.op.from_arguments(arguments), tensors, *options)
        return plan(tensors)


def _load(call: Op[Tensor], tensors: list[Tensor], tune: int, dump: str | None, force: bool) -> Run:
    device = tensors[0].device
    if stray := next((tensor.device for tensor in tensors if tensor.device != device), None):
        raise ValueError(f"ntcompile::{call.name} got tensors on both {device} and {stray}")
    ahead.wait()
    gpu, load = device_info(device), functools.partial(Plan.load, device=device)
    chosen = choose(gpu, call, load, force)
    if isinstance(chosen, Library):
        return chosen.load(call.map(placeholder))
    plan, run = chosen
    if tune and not gpu.interpreted:
        plan = tuned(plan, call, tune, load)
        run = load(plan)
    for launch in plan.launches:
        log_artifact(launch.kernel.name, launch.variant().source.__str__, dump)
    return run
