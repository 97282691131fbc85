"""One contender on one workload, in a process of its own: its own caches, memory and settings."""

from __future__ import annotations

import copy
import dataclasses
import os
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntcompile.tools.bench.routing import expert_layers, fixed_routing
from ntcompile.tools.bench.widening import widened
from ntcompile.tools.bench.workloads import Compile, Workload

_TURN_SECONDS = 0.05
_WARM_UP_STEPS = 3
_LISTED_KERNELS = 12


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    compile: Compile = None
    # Changes the process's own copy of the model first.
    patch: Callable[[Any], Any] | None = None
    ours: bool = False


EAGER = Contender("eager")


def inductor(name: str = "inductor", **compile: Any) -> Contender:
    return Contender(name, {"backend": "inductor", **compile})


def ntops(name: str = "ntops", **compile: Any) -> Contender:
    return Contender(name, {"backend": "ntops", **compile}, ours=True)


def _synchronised_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _busy_ns(events: list[Any]) -> int:
    """How long some kernel runs. Under PDL their times overlap, so a sum would be too long."""
    busy = reached = 0
    for start, end in sorted((event.start_ns(), event.end_ns()) for event in events):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy


class Runner:
    """The commands that a contender's process answers."""

    def __init__(self, contender: Contender, workload: Workload, model: Any) -> None:
        self.contender, self.workload, self.model = contender, workload, model
        self.steps = 1

    def _with_fixed_routing(self, model: Any, compile: Compile, method: str) -> list[Tensor]:
        """On a copy of the workload, so that the timed one has the model's routers."""
        workload = copy.copy(self.workload)
        with fixed_routing(model, workload.has_fixed_calls()):
            workload.setup(model, compile)
            workload.rewind()
            return [output.cpu() for output in getattr(workload, method)()]

    def reference(self) -> list[Tensor]:
        return self._with_fixed_routing(widened(self.model), None, "reference")

    def prepare(self) -> dict[str, Any]:
        workload = self.workload
        if self.contender.patch is not None:
            self.contender.patch(self.model)
        rerouted = None
        if expert_layers(self.model):
            rerouted = self._with_fixed_routing(self.model, self.contender.compile, "outputs")
            torch.compiler.reset()
        workload.setup(self.model, self.contender.compile)
        workload.rewind()
        start = _synchronised_time()
        workload.step()
        facts: dict[str, Any] = {} if rerouted else {"first_call_s": _synchronised_time() - start}

        # The next calls record any CUDA graph, which counts. The first one's tuning does not.
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        for _ in range(min(_WARM_UP_STEPS, workload.max_steps)):
            workload.step()
        if torch.cuda.is_available():
            facts["peak_mib"] = torch.cuda.max_memory_allocated() / 2**20
        outputs = self._outputs()
        if self.contender.compile is not None:
            facts["repeatable"] = all(map(torch.equal, outputs, self._outputs()))
        amounts = {"bytes_moved": workload.bytes_moved(), "tokens": workload.tokens_made()}
        return facts | amounts | {"outputs": rerouted or outputs}

    def _outputs(self) -> list[Tensor]:
        self.workload.rewind()
        return [output.cpu() for output in self.workload.outputs()]

    def profile(self) -> dict[str, Any]:
        if not torch.cuda.is_available():
            return {}
        self.workload.rewind()
        _synchronised_time()
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # There is only one cycle.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.workload.step()
            _synchronised_time()
        recorded = profile.profiler.kineto_results.events()
        events = [event for event in recorded if event.device_type().name == "CUDA"]
        launches = Counter(event.name()[:80] for event in events)
        if not launches:  # On a crowded GPU the profiler may see nothing, which is not a count.
            return {}
        return {
            "launches": round(launches.total() / self.workload.repeats),
            "kernels": dict(launches.most_common(_LISTED_KERNELS)),
            "busy_ms": _busy_ns(events) / 1e6 / self.workload.repeats,
        }

    def take_turn(self) -> float:
        """The milliseconds of one run. A turn is short, because long ones throttle the GPU."""
        self.workload.begin_turn()
        if self.workload.max_steps > 1:
            self.workload.step()
        start = _synchronised_time()
        for _ in range(self.steps):
            self.workload.step()
        seconds = (_synchronised_time() - start) / self.steps
        self.steps = min(max(round(_TURN_SECONDS / seconds), 1), self.workload.max_steps)
        return 1000 * seconds / self.workload.repeats


def serve(connection: Any, contender: Contender, workload: Workload) -> None:
    """Take a model, then answer each command: a result and None, or None and a traceback."""
    if (model := connection.recv()) is None:
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cold_cache
        torch.set_grad_enabled(workload.trains)
        runner = Runner(contender, workload, model)
        while command := connection.recv():
            try:
                answer: tuple[Any, str | None] = getattr(runner, command)(), None
            except Exception:  # One contender's failure is a result, and the others go on.
                answer = None, traceback.format_exc()
            torch.cuda.empty_cache()
            connection.send(answer)
