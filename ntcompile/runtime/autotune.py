"""Measure tiles, warps and stages on the user's card, and keep the winners on disk."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.ops import Op
from ntcompile.runtime.cache import cache_path, fingerprint, write_atomically
from ntcompile.runtime.device import DeviceInfo
from ntcompile.runtime.plan import Lowering, Plan

Tuning = dict[str, dict[str, int]]
# Given plans for one call, the time of each. A plan that does not fit the card takes forever.
Timer = Callable[[list[Plan]], list[float]]

# A challenger must win by more than the noise of the measurement.
_MARGIN = 0.97
_ROUNDS = 15
_FLUSH_BYTES = 128 << 20


def tuned_device(
    lowering: Lowering,
    gpu: DeviceInfo,
    call: Op[Tensor],
    max_configs: int,
    timer: Timer | None = None,
) -> DeviceInfo:
    """`gpu` with the best configs for this call: stored ones, or else measured now."""
    default = Plan(lowering, gpu, call)
    path = cache_path("tuning", repr((fingerprint(), gpu, _kind(default), max_configs)), ".json")
    tuning = _read(path, default)
    if tuning is None:
        if timer is None and torch.cuda.is_current_stream_capturing():
            return gpu
        tuning = _search(lowering, gpu, call, max_configs, timer or _gpu_timer(call))
        write_atomically(path, json.dumps(tuning))
    return dataclasses.replace(gpu, tuning=tuning)


def _kind(plan: Plan) -> list[Any]:
    """What calls must share to share a result. Lengths count by their power of two."""
    return [
        (launch.kernel.name, launch.config, launch.kernel.shapes_of(launch.operands))
        for launch in plan.launches
    ] + [
        (buffer.dtype, [triton.next_power_of_2(size) for size in buffer.shape])
        for buffer in plan.buffers
    ]


def _alternatives(plan: Plan) -> dict[tuple[str, str], tuple[int, ...]]:
    return {
        (type(launch.config).__name__, field): values
        for launch in plan.launches
        for field, values in launch.config.alternatives().items()
    }


def _read(path: Path, default: Plan) -> Tuning | None:
    alternatives = _alternatives(default)
    try:
        tuning = json.loads(path.read_bytes())
        valid = all(
            isinstance(value, int) and value in alternatives[config, field]
            for config, fields in tuning.items()
            for field, value in fields.items()
        )
    except (OSError, ValueError, KeyError, AttributeError):
        return None
    return tuning if valid else None


def _neighbours(plan: Plan, choices: dict[tuple[str, str], tuple[int, ...]]) -> Iterator[Tuning]:
    """The plan's tuning with one field changed, the nearest values first."""
    configs = {type(launch.config).__name__: launch.config for launch in plan.launches}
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
    lowering: Lowering, gpu: DeviceInfo, call: Op[Tensor], max_configs: int, timer: Timer
) -> Tuning:
    """Walk from the defaults to the fastest neighbour, until none is faster or the cap is met."""
    best = default = Plan(lowering, gpu, call)
    choices = _alternatives(best)
    seen = {tuple(launch.config for launch in best.launches)}
    while True:
        plans = [best]
        for tuning in _neighbours(best, choices):
            plan = Plan(lowering, dataclasses.replace(gpu, tuning=tuning), call)
            configs = tuple(launch.config for launch in plan.launches)
            if configs not in seen and len(seen) < max_configs:
                seen.add(configs)
                plans.append(plan)
        times = timer(plans) if len(plans) > 1 else [0.0]
        if min(times) >= _MARGIN * times[0]:
            break
        best = plans[times.index(min(times))]
    if best is not default:  # The fastest of many was often just the luckiest.
        default_time, best_time = timer([default, best])
        best = best if best_time < _MARGIN * default_time else default
    return {name: dict(fields) for name, fields in best.gpu.tuning.items()}


def _scratch_copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _gpu_timer(call: Op[Tensor]) -> Timer:
    # Every run allocates its own outputs, so only what the op writes in place needs a copy.
    copies = {name: _scratch_copy(getattr(call, name)) for name in call.mutates}
    inputs: list[Tensor] = []
    dataclasses.replace(call, **copies).map(inputs.append)
    device = inputs[0].device

    def timer(plans: list[Plan]) -> list[float]:
        runs = {
            index: plan.load(device)
            for index, plan in enumerate(plans)
            if all(binary.metadata.shared <= plan.gpu.shared_memory for binary in plan.compile())
        }
        flush = torch.empty(_FLUSH_BYTES // 4, device=device)
        events: dict[int, list[Any]] = {index: [] for index in runs}
        for _ in range(_ROUNDS):  # In turns, so that a card that slows down slows them all.
            for index, run in runs.items():
                start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                # Reading evicts the operands from L2, and lets the host run ahead of the card.
                flush.sum(), flush.sum()
                start.record()
                run(inputs)
                stop.record()
                events[index].append((start, stop))
        torch.cuda.current_stream().synchronize()
        # The lower quartile, because other work on the card only ever adds time.
        return [
            statistics.quantiles(start.elapsed_time(stop) for start, stop in events[index])[0]
            if index in runs
            else float("inf")
            for index in range(len(plans))
        ]

    return timer
