"""Run the checks in worker processes, and print their results."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ntcompile.errors import UsageError
from ntcompile.tables import format_table
from ntcompile.tools.survey.forward import check_forward
from ntcompile.tools.survey.generating import check_generation
from ntcompile.tools.survey.tiny import CAUSAL, TASKS, families_of
from ntcompile.tools.survey.verdicts import DISAGREES, FAILS, Row

_PATTERNS = (
    *("attention", "latent_attention", "rms_norm", "layer_norm", "rope", "silu_mul", "gelu_mul"),
    *("experts", "gated_delta_rule", "selective_scan", "causal_conv"),
)


def _start_worker() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def _check(case: tuple[str, str], device: str, generates: bool, traces_only: bool) -> list[Row]:
    if generates:
        return check_generation(*case, device, traces_only)
    return [check_forward(case[0], device)]


def _table(rows: Sequence[Row], generates: bool) -> str:
    def about(row: Row) -> tuple[str, str]:
        if generates:
            return row.task, row.inputs
        fused = (f"{row.fused[name]} {name}" for name in _PATTERNS if row.fused.get(name))
        return ", ".join(fused), "" if row.launches is None else f"{row.launches:g}"

    headings = ("task", "inputs") if generates else ("fused", "launches")
    cells = ((row.family, *about(row), row.verdict, "; ".join(row.declined)) for row in rows)
    return format_table(("family", *headings, "result", "declined"), cells)


def survey(
    families: Sequence[str],
    device: str,
    jobs: int,
    destination: Path | None,
    generates: bool = False,
    traces_only: bool = False,
) -> int:
    """The exit code is 1 if a family fails or disagrees where Inductor does not."""
    if traces_only and not generates:
        raise UsageError("--trace-only needs --generate")
    known = [(f, task) for task in (TASKS if generates else [CAUSAL]) for f in families_of(task)]
    if unknown := [family for family in families if family not in dict(known)]:
        kind = "family that generates, named" if generates else "causal LM family"
        raise UsageError(f"transformers has no {kind} {', '.join(unknown)}")
    cases = [case for case in known if case[0] in families] or known
    check = functools.partial(_check, device=device, generates=generates, traces_only=traces_only)
    rows: list[Row] = []
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(jobs, len(cases)), context, _start_worker) as pool:
        for count, found in enumerate(pool.map(check, cases), 1):
            rows += found
            for row in found:
                progress = f"{count} of {len(cases)}: {row.family} {row.verdict} ({row.detail})"
                print(progress, file=sys.stderr, flush=True)
            if destination is not None:
                destination.write_text(json.dumps(list(map(dataclasses.asdict, rows)), indent=2))
    verdicts = Counter(row.verdict for row in rows)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(_table(rows, generates), totals, sep="\n\n")
    return int(bool(verdicts[FAILS] + verdicts[DISAGREES]))
