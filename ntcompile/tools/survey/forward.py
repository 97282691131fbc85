"""Check one forward pass of a causal family under the backend."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ntcompile._compat.tools import has_experts
from ntcompile.report import Report
from ntcompile.tools.survey.prompts import text
from ntcompile.tools.survey.tiny import candidates
from ntcompile.tools.survey.verdicts import (
    AGREES,
    DISAGREES,
    FAILS,
    NOT_CHECKED,
    TOLERANCE,
    Row,
    summary,
)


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
            return FAILS, summary(failure)
        share = float(error / expected.abs().max())
        return AGREES if share <= TOLERANCE else DISAGREES, f"relative error {share:.1e}"

    ours, detail = verdict(ntops)
    if ours != AGREES and verdict("inductor")[0] == ours:
        ours = f"{ours.lower()} under Inductor too"
    declined = dict.fromkeys(f"{miss.pattern}: {miss.reason}" for miss in report.declined)
    launches = launches_per_layer(model, inputs["input_ids"])
    return Row(family, ours, dict(report.fused), list(declined), detail, launches)


@torch.no_grad()
def check_forward(family: str, device: str) -> Row:
    """In float32, on a batch whose first row is padded."""
    inputs: dict[str, Any] = {name: x.to(device) for name, x in text(is_left=False).items()}
    inputs["use_cache"], detail = False, "its logits are not finite"
    for build in candidates(family):
        try:
            model = build().to(device, torch.float32)
            if has_experts(model):  # The default traces only in bfloat16.
                model.set_experts_implementation("batched_mm")
            expected = copy.deepcopy(model)(**inputs).logits
        except Exception as failure:  # Each family rejects sizes in its own way.
            detail = summary(failure)
            continue
        if expected.isfinite().all():
            return _compare(family, model, inputs, expected)
    return Row(family, NOT_CHECKED, detail=detail)
