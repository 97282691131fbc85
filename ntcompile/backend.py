"""The `torch.compile` backend: mode and options in, Inductor with our passes out."""
# ruff: noqa: E402  (A missing library gets its own message first.)

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ntcompile.dependencies import require_module

require_module("triton")
require_module("ninetoothed")

from ntcompile._compat import dynamo, inductor
from ntcompile.heap import seldom_collected
from ntcompile.layers.expansion import NotExpandable
from ntcompile.layers.shortening import shorten
from ntcompile.lowerings import extern  # noqa: F401  (It registers the ops.)
from ntcompile.ops.devices import REQUIREMENT, runs_on
from ntcompile.options import parse
from ntcompile.passes.manager import Passes
from ntcompile.passes.registry import REPEATED_LAYERS
from ntcompile.patterns.recurrent.functions import calls
from ntcompile.progress import showing
from ntcompile.repairs import torch_bugs
from ntcompile.report import Report

_HOOK = "joint_custom_pre_pass"
_warned_devices: set[str] = set()


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    with showing("compiling a graph"), seldom_collected():
        return compile_graph(module, inputs, mode, options)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    report: Report | None = None,
    inner_compile: Callable[..., Any] = inductor.compile_fx_inner,
) -> Any:
    ours, patches = parse(mode, options)
    inner_compile = torch_bugs.keeping_write_order(inner_compile)
    if not _has_a_usable_device(module, inputs) and report is None:
        # Plain Inductor may have cached this graph, with a bug that we repair.
        with torch_bugs.caching_only_if_sound(module), inductor.caching_apart():
            apart = inductor.caching_apart()(inner_compile)  # A backward is compiled later.
            return inductor.compile_fx(module, inputs, apart, patches)
    declined = calls.retrace_if_unrolled(module, ours.disable)
    if report is not None:
        report.declined += declined
    theirs = patches.get(_HOOK, getattr(inductor.config, _HOOK)) or []
    theirs = list(theirs) if isinstance(theirs, (list, tuple)) else [theirs]
    # Whoever looks at the graph, or at what was done to it, gets every layer.
    is_watched = bool(report or theirs or ours.dump or ours.verify)
    if not is_watched and REPEATED_LAYERS not in ours.disable and (short := shorten(module)):
        with contextlib.suppress(NotExpandable):
            passes = Passes(short.module, ours, [], None, short.expansion)
            return _compile(short.module, inputs, passes, patches, short.checked(inner_compile))
    return _compile(module, inputs, Passes(module, ours, theirs, report), patches, inner_compile)


def tracing(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """For a caller that knows when Dynamo will trace. The backend then needs no second trace."""
    return calls.recognising(parse(None, options)[0].disable)


def _compile(
    module: GraphModule,
    inputs: Sequence[Any],
    passes: Passes,
    patches: dict[str, Any],
    inner_compile: Callable[..., Any],
) -> Any:
    patches = patches | {_HOOK: passes}
    with inductor.config.patch(patches):
        passes.preserve(module)
    if passes.options.descent:  # passes/descent.py says why.
        patches["coordinate_descent_tuning"] = False
        inner_compile = inductor.config.patch(coordinate_descent_tuning=True)(inner_compile)
    with (
        dynamo.forgetting_constants(),
        torch_bugs.caching_only_if_sound(module),
        torch_bugs.saving_no_tuples(),
    ):
        return inductor.compile_fx(module, inputs, inner_compile, patches)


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
    inductor.reset_cuda_graphs()
    _warned_devices.clear()


backend.reset = _reset  # type: ignore[attr-defined]
