"""Compile the contenders side by side, check their outputs, then time them in turns."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.multiprocessing
from torch import Tensor

from ntcompile.tools.bench.contender import EAGER, Contender, serve
from ntcompile.tools.bench.workloads import Workload

# A slow contender stops taking turns once it has had this many seconds, and three turns.
_PATIENCE = 1.0
# As PyTorch, CUDA and cuBLAS put it.
_OUT_OF_MEMORY = re.compile("OutOfMemoryError|out of memory|ALLOC_FAILED")


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # Cases with the same builder share one model, and their processes share its memory.
    build: Callable[[], Any]
    workload: Workload
    # Eager always runs, besides these.
    contenders: Sequence[Contender]


@dataclasses.dataclass
class Result:
    case: str
    contender: str
    ours: bool
    milliseconds: float | None = None
    # The largest error against a wider dtype, as a share of what the error promise allows.
    error: float | None = None
    repeatable: bool | None = None
    bytes_moved: int | None = None
    tokens: int | None = None
    # Until every request has its first token, and for each further token of the longest.
    first_token_ms: float | None = None
    token_ms: float | None = None
    tokens_a_round: float | None = None
    launches: int | None = None
    # How long the GPU runs kernels, by the profiler.
    busy_ms: float | None = None
    kernels: dict[str, int] | None = None
    # Beyond the weights.
    peak_mib: float | None = None
    first_call_s: float | None = None
    failure: str | None = None


class _Process:
    def __init__(self, case: Case, contender: Contender) -> None:
        context = torch.multiprocessing.get_context("forkserver")
        # No more than this: importing Inductor starts CUDA, which does not survive a fork.
        context.set_forkserver_preload(["torch", "sympy"])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, contender, case.workload))
        self.process.start()
        theirs.close()
        self.result = Result(case.name, contender.name, contender.ours)
        self.times: list[float] = []
        self.seconds_spent = 0.0
        self.owes_answer = False

    def send(self, message: Any) -> None:
        self.owes_answer = isinstance(message, str)
        with contextlib.suppress(OSError):  # A process that has died is noticed by `receive`.
            self.connection.send(message)

    def wait(self) -> None:
        if self.owes_answer:
            self.connection.poll(None)

    def receive(self) -> Any:
        self.owes_answer = False
        try:
            answer, failure = self.connection.recv()
        except (EOFError, OSError):
            answer, failure = None, "its process died"
        self.result.failure = self.result.failure or failure
        return answer

    def record(self, facts: dict[str, Any]) -> None:
        self.result = dataclasses.replace(self.result, **facts)

    def close(self) -> None:
        self.send(None)
        self.process.join(timeout=5)
        self.process.kill()


def progress(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def _error(outputs: list[Tensor], eager: list[Tensor], exact: list[Tensor], eps: float) -> float:
    ratios = []
    for output, plain, right in zip(outputs, eager, exact, strict=True):
        error = (output - right).abs().max()
        allowed = 2 * (plain - right).abs().max() + eps * right.abs().max()
        ratios.append(error / allowed if error else error)  # A gradient may be all zeros.
    return float(torch.stack(ratios).max())


def _answer(process: _Process, command: str, everyone: list[_Process]) -> Any:
    """To a command that it was sent. If it ran out of memory, it tries again alone."""
    answer = process.receive()
    if _OUT_OF_MEMORY.search(process.result.failure or ""):
        for other in everyone:
            other.wait()
        process.result.failure = None
        process.send(command)
        if isinstance(answer := process.receive(), dict):
            answer.pop("first_call_s", None)  # Its caches are no longer cold.
    return answer


def _check(
    processes: list[_Process], exact: list[Tensor] | None, eps: float, everyone: list[_Process]
) -> None:
    eager = None
    for process in processes:
        facts = _answer(process, "prepare", everyone) or {}
        outputs = facts.pop("outputs", None)
        process.record(facts)
        eager = outputs if process is processes[0] else eager
        result = process.result
        if outputs and eager and exact:
            result.error = _error(outputs, eager, exact, eps)
            # A peer that rounds more than we may still sets the time to beat.
            if not result.error <= (1 if result.ours else 4):
                result.failure = f"its error is {result.error:.2f} times what is allowed"
        else:
            result.failure = result.failure or "there is no eager result to check it against"
        progress(f"{result.case}, {result.contender}: {result.failure or 'checked'}")


def _time(processes: list[_Process], turns: int) -> None:
    for turn in range(turns):
        for process in processes:
            if not process.result.failure and (turn < 3 or process.seconds_spent < _PATIENCE):
                start = time.perf_counter()
                process.send("take_turn")
                process.times.append(process.receive())
                process.seconds_spent += time.perf_counter() - start
    for process in processes:
        if not process.result.failure:  # The first turn only finds how many steps fill one.
            process.result.milliseconds = statistics.median(process.times[1:])


def _compare_together(cases: list[Case]) -> list[Result]:
    with contextlib.ExitStack() as stack:
        groups = [[_Process(case, c) for c in (EAGER, *case.contenders)] for case in cases]
        everyone = [process for group in groups for process in group]
        for process in everyone:
            stack.callback(process.close)
        for process in everyone:  # Tell them all to stop before waiting for the first.
            stack.callback(process.send, None)

        # The models follow by message: as arguments, they would start one process at a time.
        models = {build: build() for build in dict.fromkeys(case.build for case in cases)}
        torch.cuda.empty_cache()  # Quantising a model leaves most of its memory free.
        for case, group in zip(cases, groups):
            progress(f"{case.name}: compiling")
            for process in group:
                process.send(models[case.build])
            for process in group[1:]:
                process.send("prepare")

        references = []
        for eager, *_ in groups:  # One at a time: a float32 copy of a model is large.
            eager.send("reference")
            references.append(_answer(eager, "reference", everyone))
            eager.send("prepare")
        for case, group, exact in zip(cases, groups, references):
            eps = torch.finfo(next(models[case.build].parameters()).dtype).eps
            _check(group, exact, eps, everyone)
        for case, group in zip(cases, groups):
            progress(f"{case.name}: timing")
            _time(group, case.workload.turns)
        # Last, because a process that has been profiled launches kernels more slowly.
        progress("counting launches")
        timed = [process for process in everyone if not process.result.failure]
        for process in timed:
            process.send("profile")
            if process.result.tokens:  # Its kernels' time is a figure, so it has the GPU alone.
                process.wait()
        for process in timed:
            process.record(_answer(process, "profile", timed) or {})
        return [process.result for process in everyone]


def compare(cases: Sequence[Case], jobs: int) -> Iterator[list[Result]]:
    """The results of each batch of cases. A batch compiles up to `jobs` contenders at once."""
    batches: list[list[Case]] = []
    for case in cases:
        if not batches or sum(len(other.contenders) for other in (*batches[-1], case)) > jobs:
            batches.append([])
        batches[-1].append(case)
    for batch in batches:
        # Memory that a process has shared is freed only when that process ends.
        with ProcessPoolExecutor(1, torch.multiprocessing.get_context("spawn")) as owner:
            results = owner.submit(_compare_together, batch).result()
        yield results
