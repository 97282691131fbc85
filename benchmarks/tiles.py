"""Measure the tables of tiles on this GPU, and write them as a module for its architecture.

Each row is timed on the layers of well-known models that it serves, and moves to a neighbour while
that is faster. The conditions and the comments stay. So do `pdl` and `late`, which only a whole
step shows.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from shapes import A3B, GPT2, GPT_OSS, LARGE, MEDIUM, MIXTRAL, SMALL, WINDOWED, config_of

from ntcompile.lowerings.tiles import Row, rows_of, tables_of
from ntcompile.ops import Experts, Gemm, Norm
from ntcompile.ops.gemm.epilogues import Activate, Multiply
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.integers import Integers
from ntcompile.ops.gemm.prologues import Prologue
from ntcompile.ops.gemm.scales import Rescaled
from ntcompile.ops.gemm.weights import Dense
from ntcompile.runtime import DeviceInfo, Plan, plans
from ntcompile.runtime.autotune import gpu_timer
from ntcompile.runtime.device import device_info

MODELS = (SMALL, MEDIUM, LARGE, WINDOWED, GPT2, A3B, MIXTRAL, GPT_OSS)
FORMATS = ("dense", "transposed", "int8", "int4")
# A neighbour must win by more than the noise of the measurement.
MARGIN = 0.97

Build = Callable[[str], Any]


def weight(device: str, kind: str, *shape: int) -> Any:
    *rows, width = shape
    if kind == "dense":
        return Dense(activations(device, *shape))
    if kind == "transposed":
        return Dense(activations(device, *rows[:-1], width, rows[-1]).mT)
    count, group = (1, 0) if kind == "int8" else (2, math.gcd(width, 128))
    words = torch.randint(256, (*rows, width // count), dtype=torch.uint8, device=device)
    codes = Integers(words, 8 // count, True, (0, 4)[:count])
    return Rescaled(codes, "mul", activations(device, *rows, width // (group or width)), 1, group)


def activations(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def projection(device: str, kind: str, gated: bool, *shape: int) -> Projection[Any]:
    up = Projection(weight(device, kind, *shape))
    gate = Projection(weight(device, kind, *shape), (Activate("silu"),)) if gated else None
    return up.then(Multiply(gate)) if gated else up


def linear(kind: str, rows: int, n: int, k: int, normed: bool, gated: bool, device: str) -> Any:
    norm = Norm(eps=1e-6, weight=activations(device, k), dtype=torch.bfloat16)
    return Gemm(
        x=activations(device, rows, k),
        prologue=Prologue(norm=norm) if normed and rows <= 2 else None,
        projections=(projection(device, kind, gated, n, k),),
        dtype=torch.bfloat16,
    )


def experts(kind: str, rows: int, count: int, top_k: int, n: int, k: int, device: str) -> Any:
    return Experts(
        x=activations(device, rows, k),
        ids=torch.randint(count, (rows, top_k), device=device),
        topk_weights=activations(device, rows, top_k),
        up=projection(device, kind, True, count, n, k),
        down=weight(device, kind, count, k, n),
        bounds="skip",
        dtype=torch.bfloat16,
        dot_dtype=torch.bfloat16,
    )


def layers(arguments: argparse.Namespace) -> Iterator[Build]:
    for name, kind, rows in itertools.product(arguments.models, arguments.formats, arguments.rows):
        config = config_of(name)
        inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
        qkv = config.hidden_size * (1 + 2 * config.num_key_value_heads / config.num_attention_heads)
        sizes = (config.hidden_size, inner, int(qkv))
        hidden, inner, qkv = (max(size // arguments.shrink // 32, 1) * 32 for size in sizes)
        yield functools.partial(linear, kind, rows, qkv, hidden, True, False)
        yield functools.partial(linear, kind, rows, hidden, hidden, False, False)
        if top_k := getattr(config, "num_experts_per_tok", None):
            yield functools.partial(experts, kind, rows, 4 * top_k, top_k, inner, hidden)
        else:
            yield functools.partial(linear, kind, rows, inner, hidden, True, True)
            yield functools.partial(linear, kind, rows, hidden, inner, False, False)


def rows_serving(gpu: DeviceInfo, call: Any) -> list[Row]:
    """Those that the call's first plan reads."""
    found, serves = [], Row.serves

    def recording(row: Row, facts: Any) -> bool:
        found.extend([row] * serves(row, facts))
        return serves(row, facts)

    with mock.patch.object(Row, "serves", recording):
        next(plans(gpu, call))
    return found


def neighbours(tiles: dict[str, int]) -> Iterator[dict[str, int]]:
    for name, value in tiles.items():
        if name in ("num_stages", "unroll"):
            yield from (tiles | {name: other} for other in (value - 1, value + 1) if other)
        elif name not in ("pdl", "late", "registers"):
            yield from (tiles | {name: other} for other in (value // 2, value * 2) if other)


def times_of(gpu: DeviceInfo, row: Row, rivals: list[dict[str, int]], call: Any) -> list[float]:
    """Tiles that do not compile or fit take forever."""
    runs = {}
    for index, tiles in enumerate(rivals):
        with mock.patch.dict(row.tiles, tiles):
            try:
                runs[index] = Plan.load(next(plans(gpu, call)), call.x.device)
            except Exception as error:
                print(f"  {tiles} is left out: {type(error).__name__}")
    timer = functools.partial(host_times, call) if gpu.interpreted else gpu_timer(call)
    times = dict(zip(runs, timer(list(runs.values()))))
    return [times.get(index, math.inf) for index in range(len(rivals))]


def host_times(call: Any, runs: list[Any]) -> list[float]:
    marks = [time.perf_counter()]
    for run in runs:
        run(call.operands)
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def improve(gpu: DeviceInfo, row: Row, calls: list[Any], most_moves: int) -> None:
    for _ in range(most_moves):
        rivals = [dict(row.tiles), *neighbours(row.tiles)]
        by_call = [times_of(gpu, row, rivals, call) for call in calls]
        means = [statistics.geometric_mean(times) for times in zip(*by_call)]
        if not min(means) < MARGIN * means[0]:
            return
        row.tiles.update(rivals[means.index(min(means))])
        print(f"  {row.tiles}: {min(means) / means[0]:.2f} of the time")


def rewritten(table: str, rows: list[Row]) -> str:
    lines = table.split("\n")
    header, *places = (i for i, line in enumerate(lines) if line and line[0] != "#")
    names = lines[header].split("|")[1].split()
    for place, row in zip(places, rows, strict=True):
        cells = " ".join(str(row.tiles.get(name, ".")).ljust(len(name)) for name in names)
        lines[place] = f"{lines[place].split('|')[0]}| {cells}".rstrip()
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="as in ntcompile/lowerings/tiles/sm_80.py")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 8, 32, 64, 128])
    parser.add_argument("--layers", type=int, default=3, help="how many to time for each row")
    parser.add_argument("--moves", type=int, default=4, help="how far a row may move")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gpu = device_info(torch.device(device))

    served: dict[int, list[Build]] = defaultdict(list)
    for build in layers(arguments):
        for row in rows_serving(gpu, build("meta")):
            served[id(row)].append(build)
    module = tables_of(gpu.arch)
    source = inspect.getsource(module)
    for name in filter(str.isupper, vars(module)):
        for row in rows_of(gpu.arch, name):
            builds = served[id(row)]
            sample = builds[:: math.ceil(len(builds) / arguments.layers) or 1]
            print(f"{name}, {row.conditions or 'otherwise'}: timing {len(sample)} layers")
            if sample:
                improve(gpu, row, [build(device) for build in sample], arguments.moves)
        table = getattr(module, name)
        source = source.replace(table, rewritten(table, rows_of(gpu.arch, name)))
    title = f"The tiles for the {gpu.name}."
    arguments.output.write_text(source.replace(module.__doc__.splitlines()[0], title, 1))


if __name__ == "__main__":
    main()
