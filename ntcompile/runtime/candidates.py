"""The ways to run a call, the best first, and the choice of the first that works."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor
from triton import OutOfResources

from ntcompile.errors import FallbackWarning
from ntcompile.ops import Op
from ntcompile.runtime.device import DeviceInfo
from ntcompile.runtime.kernel import Steps
from ntcompile.runtime.library import Library
from ntcompile.runtime.plan import Plan, placeholder

Candidates = Iterator[Steps | Library]
# Given the GPU, a call and its outputs, all as meta tensors, the ways to fill the outputs.
Lowering = Callable[[DeviceInfo, Any, list[Tensor]], Iterable[Steps | Library]]
Loaded = TypeVar("Loaded")

LOWERINGS: dict[type[Op[Any]], Lowering] = {}

LAST_RESORT = "no kernel can run it on this GPU"


def candidates(gpu: DeviceInfo, call: Op[Tensor]) -> Iterator[Plan | Library]:
    """What the op's lowering yields, and then its reference. Nothing is compiled."""
    layout = call.map(placeholder)
    inputs, outputs = layout.operands, layout.allocate()
    if not any(map(Tensor.numel, outputs)):
        yield Plan(gpu, inputs, outputs, [])
        return
    ranks = itertools.count()
    for way in LOWERINGS[type(call)](gpu, layout, outputs):
        yield way if isinstance(way, Library) else Plan(gpu, inputs, outputs, way, next(ranks))
    yield Library(LAST_RESORT)


def plans(gpu: DeviceInfo, call: Op[Tensor]) -> Iterator[Plan]:
    """The candidates that have launches to tune."""
    return (way for way in candidates(gpu, call) if isinstance(way, Plan))


def ranked(gpu: DeviceInfo, call: Op[Tensor], force: bool) -> Iterator[Plan | Library]:
    """The candidates in the order in which they are tried."""
    postponed = []
    for way in candidates(gpu, call):
        if way.reason is None or not (force or gpu.interpreted):
            yield way
        elif not (force and isinstance(way, Library)):
            postponed.append(way)
    yield from postponed


def choose(
    gpu: DeviceInfo, call: Op[Tensor], load: Callable[[Plan], Loaded], force: bool = False
) -> tuple[Plan, Loaded] | Library:
    """The first plan that `load` accepts, with its result, unless a library comes before it."""
    failure: Exception | None = None
    for way in ranked(gpu, call, force):
        if isinstance(way, Library):
            if way.function is None:
                continue
            if isinstance(failure, OutOfResources):
                _warn(f"no kernel of ntcompile::{call.name} fits the {gpu.name}; PyTorch runs it")
            return way
        try:
            return way, load(way)
        except Exception as error:
            failure = error
        if not isinstance(failure, OutOfResources):
            cause = str(failure).strip().rpartition("\n")[2]
            _warn(
                f"a kernel of ntcompile::{call.name} could not be built for the {gpu.name}, so a "
                f"slower way is taken ({type(failure).__name__}: {cause})"
            )
    raise RuntimeError(
        f"no kernel of ntcompile::{call.name} can run this call on the {gpu.name}, "
        "and `ntops.force` rules out PyTorch"
    ) from failure


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)  # From one place, so it is shown once.
