"""Measure tiles, warps and stages on the user's GPU, and keep the winners on disk."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.ops import Op
from ntcompile.runtime import cache
from ntcompile.runtime.candidates import plans
from ntcompile.runtime.plan import Plan, Run

Tuning = dict[str, dict[str, int]]
# Given loaded plans for one call, the time of each.
Timer = Callable[[list[Run]], list[float]]

# A challenger must win by more than the noise of the measurement.
_MARGIN = 0.97
_ROUNDS = 15
_FLUSH_BYTES = 128 << 20

_LOG = logging.getLogger(__name__)


def tuned(
    default: Plan,
    call: Op[Tensor],
    max_configs: int,
    load: Callable[[Plan], Run],
    timer: Timer | None = None,
) -> Plan:
    """`default`, which loads, with its best configs that do: stored ones, or else measured now."""

    def retuned(tuning: Tuning) -> Plan:
        gpu = dataclasses.replace(default.gpu, tuning=tuning)
        return next(itertools.islice(plans(gpu, call), default.rank, None), default)

    path = cache.cache_path("tuning", (default.gpu, _kind(default), max_configs))
    if (tuning := cache.load(path)) is None:
        if timer is None and torch.cuda.is_current_stream_capturing():
            return default
        measure = functools.partial(_measure, load, timer or gpu_timer(call))
        tuning = _search(default, retuned, max_configs, measure)
        cache.store(path, tuning)
    best = retuned(tuning)  # Calls of one kind differ in alignment, and so in what fits.
    return default if _try_loading(load, best) is None else best


def _try_loading(load: Callable[[Plan], Run], plan: Plan) -> Run | None:
    try:
        return load(plan)
    except Exception:
        _LOG.debug("skipped %s", [launch.config for launch in plan.launches], exc_info=True)
        return None


def _measure(load: Callable[[Plan], Run], timer: Timer, rivals: list[Plan]) -> list[float]:
    """A plan that does not compile or fit takes forever."""
    runs = [_try_loading(load, plan) for plan in rivals]
    times = iter(timer([run for run in runs if run is not None]))
    return [math.inf if run is None else next(times) for run in runs]


def _kind(plan: Plan) -> list[Any]:
    """What calls must share to share a result. Lengths count by their power of two."""
    return [(launch.kernel.name, launch.config, launch.shapes) for launch in plan.launches] + [
        (buffer.dtype, [triton.next_power_of_2(size) for size in buffer.shape])
        for buffer in plan.buffers[: plan.first_scratch]
    ]


def _alternatives(plan: Plan) -> dict[tuple[str, str], tuple[int, ...]]:
    return {
        (launch.config.launch, field): values
        for launch in plan.launches
        if launch.config.launch
        for field, values in launch.config.alternatives().items()
    }


def _neighbours(plan: Plan, choices: dict[tuple[str, str], tuple[int, ...]]) -> Iterator[Tuning]:
    """The plan's tuning with one field changed, the nearest values first."""
    configs = {launch.config.launch: launch.config for launch in plan.launches}
    changes = [
        (max(value + 1, current + 1) / min(value + 1, current + 1), config, field, value)
        for (config, field), values in choices.items()
        for value in values
        if value != (current := getattr(configs[config], field))
    ]
    for _, config, field, value in sorted(changes):
        tuning = {name: dict(fields) for name, fields in plan.gpu.tuning.items()}
        tuning.setdefault(config, {})[field] = value
        yield tuning


def _search(
    default: Plan,
    retuned: Callable[[Tuning], Plan],
    max_configs: int,
    measure: Callable[[list[Plan]], list[float]],
) -> Tuning:
    """Walk from the defaults to the fastest neighbour, until none is faster or the cap is met."""
    best, choices = default, _alternatives(default)
    seen = {tuple(launch.config for launch in best.launches)}
    while True:
        rivals = [best]
        for plan in map(retuned, _neighbours(best, choices)):
            configs = tuple(launch.config for launch in plan.launches)
            if configs not in seen and len(seen) < max_configs:
                seen.add(configs)
                rivals.append(plan)
        times = measure(rivals) if len(rivals) > 1 else [0.0]
        if min(times) >= _MARGIN * times[0]:
            break
        best = rivals[times.index(min(times))]
    if best is not default:  # The fastest of many was often just the luckiest.
        default_time, best_time = measure([default, best])
        best = best if best_time < _MARGIN * default_time else default
    return {name: dict(fields) for name, fields in best.gpu.tuning.items()}


def _scratch_copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def gpu_timer(call: Op[Tensor]) -> Timer:
    # Every run allocates its own outputs, so only what the op writes in place needs a copy.
    copies = {name: _scratch_copy(getattr(call, name)) for name in call.mutates}
    inputs = dataclasses.replace(call, **copies).operands
    device = inputs[0].device

    def timer(runs: list[Run]) -> list[float]:
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        events: list[list[Any]] = [[] for _ in runs]
        for _ in range(_ROUNDS):  # In turns, so that a GPU that slows down slows them all.
            for run, pairs in zip(runs, events):
                start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                # Reading evicts the operands from L2, and lets the host run ahead of the GPU.
                flush.sum(), flush.sum()
                start.record()
                run(inputs)
                stop.record()
                pairs.append((start, stop))
        torch.cuda.current_stream().synchronize()
        # The lower quartile, because other work on the GPU only ever adds time.
        return [
            statistics.quantiles(start.elapsed_time(stop) for start, stop in pairs)[0]
            for pairs in events
        ]

    return timer
