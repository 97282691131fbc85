from __future__ import annotations

import copy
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
from typing import Any

import torch

from ntcompile._compat.tools import has_experts
from ntcompile.dependencies import require_module
from ntcompile.errors import BugWarning, FallbackWarning, UsageError
from ntcompile.generation import generate
from ntcompile.report import Report
from ntcompile.tables import format_table
from ntcompile.tools.survey.tiny import VOCABULARY, candidates

AGREES, HANDED_OVER, DISAGREES, FAILS = "agrees", "handed over", "DISAGREES", "FAILS"
_COLUMNS = ("attention", "rms_norm", "layer_norm", "rope", "silu_mul", "gelu_mul", "experts")
# In float32, rounding is far below this share of the largest logit, and a mistake is far above.
_TOLERANCE = 1e-4


@dataclasses.dataclass
class Row:
    family: str
    verdict: str
    fused: dict[str, int] = dataclasses.field(default_factory=dict)
    declined: list[str] = dataclasses.field(default_factory=list)
    detail: str = ""
    launches: float | None = None


def _summary(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


def _compare(family: str, model: Any, inputs: dict[str, Any], expected: Any) -> Row:
    from ntcompile.backend import compile_graph
    from ntcompile.tools.survey.launches import launches_per_layer

    report = Report()

    def ntops(module: Any, example_inputs: Any) -> Any:
        found = Report()
        compiled = compile_graph(module, example_inputs, None, {"ntops.force": True}, found)
        report._add(found)
        return compiled

    def verdict(backend: Any) -> tuple[str, str]:
        torch.compiler.reset()
        try:
            logits = torch.compile(copy.deepcopy(model), backend=backend)(**inputs).logits
            error = (logits - expected).abs().max()
        except Exception as failure:  # Whatever a family raises is its result.
            return FAILS, _summary(failure)
        share = float(error / expected.abs().max())
        return AGREES if share <= _TOLERANCE else DISAGREES, f"relative error {share:.1e}"

    ours, detail = verdict(ntops)
    if ours != AGREES and verdict("inductor")[0] == ours:
        ours = f"{ours.lower()} under Inductor too"
    declined = dict.fromkeys(f"{miss.pattern}: {miss.reason}" for miss in report.declined)
    launches = launches_per_layer(model, inputs["input_ids"])
    return Row(family, ours, dict(report.fused), list(declined), detail, launches)


def _compare_texts(family: str, model: Any, inputs: dict[str, Any]) -> Row:
    """Greedy tokens, past any window, after padding on the left."""
    given = {name: inputs[name].flip(1) for name in ("input_ids", "attention_mask")}
    given |= {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    try:
        expected = copy.deepcopy(model).generate(**given)
    except Exception as failure:  # Each family fails in its own way.
        return Row(family, "does not generate in eager", detail=_summary(failure))
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            agrees = torch.equal(generate(model, **given), expected)
        except Exception as failure:
            return Row(family, FAILS, detail=_summary(failure))
    ours = [str(w.message) for w in caught if w.category in (BugWarning, FallbackWarning)]
    reasons = [message.partition("because ")[2] or message for message in ours]
    return Row(
        family, DISAGREES if not agrees else HANDED_OVER if ours else AGREES, declined=reasons
    )


@torch.no_grad()
def check_family(family: str, device: str, generates: bool = False) -> Row:
    """One forward pass or a short text in float32, on a batch whose first row is padded."""
    torch.manual_seed(0)
    tokens = torch.randint(3, VOCABULARY, (2, 16), device=device)
    mask = (torch.arange(16, device=device) < torch.tensor([[12], [16]], device=device)).long()
    inputs = {"input_ids": tokens, "attention_mask": mask, "use_cache": False}
    detail = "its logits are not finite"
    for build in candidates(family):
        try:
            model = build().to(device, torch.float32)
            if has_experts(model) and not generates:  # The default traces only in bfloat16.
                model.set_experts_implementation("batched_mm")
            expected = copy.deepcopy(model)(**inputs).logits
        except Exception as failure:  # Each family rejects sizes in its own way.
            detail = _summary(failure)
            continue
        if expected.isfinite().all() and generates:
            return _compare_texts(family, model, inputs)
        if expected.isfinite().all():
            return _compare(family, model, inputs, expected)
    return Row(family, "no tiny model runs in eager", detail=detail)


def _start_worker() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def as_table(rows: Sequence[Row]) -> str:
    cells = (
        (
            row.family,
            *(row.fused.get(n, "") for n in _COLUMNS),
            "" if row.launches is None else f"{row.launches:g}",
            row.verdict,
            "; ".join(row.declined),
        )
        for row in rows
    )
    return format_table(("family", *_COLUMNS, "launches", "result", "declined"), cells)


def survey(
    families: Sequence[str],
    device: str,
    jobs: int,
    destination: Path | None,
    generates: bool = False,
) -> int:
    """The exit code is 1 if a family fails or disagrees where Inductor does not."""
    auto = require_module("transformers", extra="models").models.auto.modeling_auto
    known = sorted(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := [family for family in families if family not in known]:
        raise UsageError(f"transformers has no causal LM family {', '.join(unknown)}")
    families, rows = families or known, []
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(jobs, len(families)), context, _start_worker) as pool:
        for row in pool.map(
            functools.partial(check_family, device=device, generates=generates), families
        ):
            rows.append(row)
            progress = f"{len(rows)} of {len(families)}: {row.family} {row.verdict} ({row.detail})"
            print(progress, file=sys.stderr, flush=True)
            if destination is not None:
                destination.write_text(json.dumps(list(map(dataclasses.asdict, rows)), indent=2))
    verdicts = Counter(row.verdict for row in rows)
    print(as_table(rows), ", ".join(f"{n} {v}" for v, n in verdicts.most_common()), sep="\n\n")
    return int(bool(verdicts[FAILS] + verdicts[DISAGREES]))
