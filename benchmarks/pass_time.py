"""The time of our passes against the model's depth, and against Inductor's own compile time."""

from __future__ import annotations

import os
import statistics
import time
from typing import Any
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

from shapes import MEDIUM, config_of  # noqa: E402
from torch._inductor.utils import fresh_cache  # noqa: E402

from ntcompile.backend import compile_graph  # noqa: E402
from ntcompile.passes.manager import Passes  # noqa: E402
from ntcompile.tables import format_table  # noqa: E402
from ntcompile.tools.bench.workloads import Decode, Prefill, Workload  # noqa: E402
from ntcompile.tools.models import random_model  # noqa: E402

# The graph does not depend on the widths, so they are small.
_NARROW = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 512}
_DEPTHS = (4, 40, 32)
_TURNS = 5


class _Measured(BaseException):
    """Stops a compile, or the run after it, once its time is known."""


def _compile_until_measured(workload: Workload, layers: int, backend: Any) -> None:
    config = config_of(MEDIUM, num_hidden_layers=layers, **_NARROW)
    torch._dynamo.reset()
    workload.setup(random_model(config, DEVICE, torch.bfloat16), {"backend": backend})
    workload.rewind()
    with fresh_cache():
        try:
            workload.step()
        except _Measured:
            return


def pass_seconds(workload: Workload, layers: int) -> float:
    spent = []

    def timed(method: Any, last: bool) -> Any:
        def call(*arguments: Any) -> None:
            start = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - start)
            if last:
                raise _Measured

        return call

    methods = {"preserve": timed(Passes.preserve, False), "__call__": timed(Passes.__call__, True)}
    with mock.patch.multiple(Passes, **methods):
        _compile_until_measured(workload, layers, lambda *graph: compile_graph(*graph, None, None))
    return sum(spent)


def inductor_seconds(workload: Workload, layers: int) -> float:
    """The backend's time with cold caches, without Dynamo's."""
    spent = []

    def backend(*graph: Any) -> None:
        start = time.perf_counter()
        torch._dynamo.lookup_backend("inductor")(*graph)
        spent.append(time.perf_counter() - start)
        raise _Measured

    _compile_until_measured(workload, layers, backend)
    return sum(spent)


@torch.no_grad()
def main() -> None:
    rows = []
    for name, workload in (
        ("decode", Decode(filled=8, slots=256)),
        ("prefill", Prefill(length=256)),
    ):
        # In turns, so that a slow spell of the machine falls on every depth.
        turns = [[pass_seconds(workload, layers) for layers in _DEPTHS] for _ in range(_TURNS)]
        few, many, ours = map(statistics.median, zip(*turns, strict=True))
        theirs = inductor_seconds(workload, 32)
        times = (f"{seconds:.2f}" for seconds in (few, many, ours, theirs))
        rows.append((name, *times, f"{many / few:.1f}x", f"{ours / theirs:.1%}"))
    header = ("step", "4 layers, s", "40 layers, s", "32 layers, s", "Inductor, 32 layers, s")
    print(format_table((*header, "40 against 4", "share of Inductor's"), rows))


if __name__ == "__main__":
    main()
