"""The `torch.compile` backend: mode and options in, Inductor with our passes out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx import GraphModule

from ntcompile.dependencies import require_module

require_module("triton")
require_module("ninetoothed")

from ntcompile.ops.devices import (  # noqa: E402
    REQUIREMENT,
    runs_on,
)
from ntcompile.options import parse  # noqa: E402
from ntcompile.passes import dynamic_floats  # noqa: E402
from ntcompile.passes.manager import Passes  # noqa: E402
from ntcompile.report import Report  # noqa: E402
from ntcompile.runtime import extern  # noqa: E402, F401  (It registers the ops.)

_HOOK = "joint_custom_pre_pass"
_warned_devices: set[str] = set()


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_graph(module, inputs, mode, options)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    report: Report | None = None,
    inner_compile: Callable[..., Any] = compile_fx_inner,
) -> Any:
    ours, patches = parse(mode, options)
    if _has_a_usable_device(module, inputs) or report is not None:
        theirs = patches.get(_HOOK, getattr(inductor_config, _HOOK)) or []
        theirs = list(theirs) if isinstance(theirs, (list, tuple)) else [theirs]
        passes = Passes(ours, theirs, dynamic_floats.DynamicFloats(module), report)
        passes.pin(module)
        patches[_HOOK] = passes
        if ours.descent:
            # While it traces, descent turns products of one row into sums that no rule would find.
            patches["coordinate_descent_tuning"] = False
            inner_compile = inductor_config.patch(coordinate_descent_tuning=True)(inner_compile)
    return compile_fx(module, inputs, inner_compile, patches)


def _has_a_usable_device(module: GraphModule, inputs: Sequence[Any]) -> bool:
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if any(map(runs_on, devices)):
        return True
    names = " and ".join(sorted(map(str, devices)))
    if devices and names not in _warned_devices:
        _warned_devices.add(names)
        message = f"ntcompile leaves graphs on {names} to Inductor. Its kernels do not run there"
        warnings.warn(f"{message}: {REQUIREMENT}.", stacklevel=1)
    return False


def _reset() -> None:
    """`torch._dynamo.reset()` calls this."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
    _warned_devices.clear()


backend.reset = _reset  # type: ignore[attr-defined]
