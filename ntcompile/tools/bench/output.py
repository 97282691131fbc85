"""Results as a table, as JSON and as a chart."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from ntcompile.dependencies import require_module
from ntcompile.errors import UsageError
from ntcompile.tables import format_table
from ntcompile.tools.bench.compare import Case, Result, compare, progress
from ntcompile.tools.bench.serving import ServingCase, compare_engines

_COLOURS = {
    **dict.fromkeys(("eager", "transformers"), "#b8b8b8"),
    **dict.fromkeys(("fastest peer", "vLLM"), "#5b7fa6"),
    **dict.fromkeys(("ntops", "ntcompile"), "#e07b22"),
    "ntcompile, with drafts": "#a34d0a",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw them, as .svg or .png")
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="contenders to compile at once"
    )


def check_destinations(arguments: argparse.Namespace) -> None:
    """Fail now, and not after minutes of measuring."""
    for path in (arguments.json, arguments.chart):
        if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise UsageError(f"cannot write to {path}")
    if arguments.chart is not None:
        require_module("matplotlib", extra="models")
        if arguments.chart.suffix not in (".svg", ".png", ".pdf"):
            raise UsageError(f"a chart is an .svg, .png or .pdf file, not {arguments.chart}")


def run_and_report(cases: Sequence[Case | ServingCase], arguments: argparse.Namespace) -> int:
    """The exit code is 1 if any contender failed."""
    check_destinations(arguments)
    results: list[Result] = []
    steps = compare([case for case in cases if isinstance(case, Case)], arguments.jobs)
    jobs = compare_engines([case for case in cases if isinstance(case, ServingCase)])
    for batch in itertools.chain(steps, jobs):
        results += batch
        for result in batch:
            if result.milliseconds:
                progress(f"{result.case}, {result.contender}: {result.milliseconds:.4g} ms")
        if arguments.json is not None:  # After each batch, so that an interrupted run keeps those.
            arguments.json.write_text(as_json(results))
    print(as_table(results))
    if arguments.chart is not None:
        draw(results, arguments.chart)
    return int(any(result.failure for result in results))


def _fastest(results: Sequence[Result], case: str, ours: bool) -> float | None:
    times = (r.milliseconds for r in results if r.case == case and r.ours == ours)
    return min(filter(None, times), default=None)


def _cells(result: Result, peer: float | None) -> dict[str, str]:
    def cell(number: float | None, style: str) -> str:
        return "" if number is None else style.format(number)

    time, moved, tokens = result.milliseconds, result.bytes_moved, result.tokens
    return {
        "case": result.case,
        "contender": result.contender,
        "ms": cell(time, "{:.4g}") or "failed",
        "vs best peer": cell(peer / time if peer and time else None, "{:.2f}x"),
        "GB/s": cell(moved / time / 1e6 if moved and time else None, "{:.0f}"),
        "tokens/s": cell(tokens / time * 1e3 if tokens and time else None, "{:.0f}"),
        "first token ms": cell(result.first_token_ms, "{:.4g}"),
        "a token ms": cell(result.token_ms, "{:.3g}"),
        "tokens a round": cell(result.tokens_a_round, "{:.2f}"),
        "launches": cell(result.launches, "{}"),
        "peak MiB": cell(result.peak_mib, "{:.0f}"),
        "first call s": cell(result.first_call_s, "{:.1f}"),
    }


def as_table(results: Sequence[Result]) -> str:
    rows = [_cells(result, _fastest(results, result.case, ours=False)) for result in results]
    used = [column for column in next(iter(rows), ()) if any(row[column] for row in rows)]
    return format_table(used, ([row[column] for column in used] for row in rows))


def as_json(results: Sequence[Result]) -> str:
    libraries = ("torch", "triton", "ninetoothed", "transformers")
    document = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "results": [dataclasses.asdict(result) for result in results],
    }
    return json.dumps(document, indent=2)


def _speeds(results: Sequence[Result], case: str, are_jobs: bool) -> dict[str, tuple[float, str]]:
    """By contender, the length of its bar and the bar's label."""
    own = [result for result in results if result.case == case and result.milliseconds]
    if are_jobs:
        rates = {r.contender: 1e3 * (r.tokens or 0) / (r.milliseconds or 0) for r in own}
        return {name: (rate, f"{rate:,.0f}") for name, rate in rates.items()}
    peer = _fastest(results, case, ours=False)
    times = {
        "eager": next((r.milliseconds for r in own if r.contender == "eager"), None),
        "fastest peer": peer,
        "ntops": _fastest(results, case, ours=True),
    }
    return {name: (peer / ms, f"{ms:.3g} ms") for name, ms in times.items() if peer and ms}


def draw(results: Sequence[Result], path: Path) -> None:
    """A whole job's speed is its tokens a second, and a step's a multiple of the fastest peer's."""
    from matplotlib.figure import Figure

    are_jobs = any(result.first_token_ms for result in results)
    cases = {result.case: _speeds(results, result.case, are_jobs) for result in results}
    names = [name for name in _COLOURS if any(name in speeds for speeds in cases.values())]
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(names) * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.84 / max(len(names), 1)
    for place, name in enumerate(names):
        rows = {row: own[name] for row, own in enumerate(cases.values()) if name in own}
        places = [row + (place - (len(names) - 1) / 2) * height for row in rows]
        lengths, labels = zip(*rows.values())
        bars = axes.barh(places, lengths, 0.93 * height, color=_COLOURS[name], label=name)
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.invert_yaxis()
    axes.set_xlabel("tokens a second" if are_jobs else "speed, as a multiple of the fastest peer's")
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path)
