"""Check that `ntcompile.generate` gives a family's own tokens and logits."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ntcompile.dependencies import require_module
from ntcompile.errors import BugWarning, FallbackWarning
from ntcompile.generation import generate
from ntcompile.tools.survey import prompts
from ntcompile.tools.survey.tiny import CAUSAL, VISION, candidates
from ntcompile.tools.survey.verdicts import (
    AGREES,
    DISAGREES,
    FAILS,
    HANDED_OVER,
    NOT_CHECKED,
    TOLERANCE,
    Row,
    summary,
)

_GREEDY = {"do_sample": False, "num_beams": 1, "eos_token_id": None}
_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def _prompts(model: Any, task: str) -> dict[str, Iterator[prompts.Inputs]]:
    if task != CAUSAL and model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        return {"image" if task == VISION else "audio": prompts.sources(model)}
    if task == VISION:
        return {"text": prompts.text_alone(model), "image": prompts.with_images(model)}
    return {"text": iter([prompts.text(is_left=not model.config.is_encoder_decoder)])}


def _results(run: Callable[..., Any], given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The tokens have a call of their own, since only then does the device choose them.

    The logits are also taken with no padding, for which transformers skips its masks.
    """
    unpadded = given | {
        name: torch.ones_like(given[name]) for name in {"attention_mask"} & {*given}
    }
    tokens = run(**copy.deepcopy(given))
    outputs = (run(**copy.deepcopy(inputs), **_LOGITS) for inputs in (given, unpadded))
    logits = torch.stack([step for output in outputs for step in output.logits])
    return getattr(tokens, "sequences", tokens), logits


def _their_generate(model: Any, **given: Any) -> Any:
    """On a copy, since some models remember a call."""
    return copy.deepcopy(model).generate(**given)


def _compare(family: str, model: Any, given: dict[str, Any], expected: tuple[Any, Any]) -> Row:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            tokens, logits = _results(functools.partial(generate, model), given)
        except Exception as failure:  # Whatever a family raises is its result.
            return Row(family, FAILS, detail=summary(failure))
    ours = [str(w.message) for w in caught if w.category in (BugWarning, FallbackWarning)]
    reasons = list(dict.fromkeys(message.partition("because ")[2] or message for message in ours))
    if not torch.equal(tokens, expected[0]) or logits.shape != expected[1].shape:
        return Row(family, DISAGREES, declined=reasons, detail="other tokens")
    # Some models ban a token by the least logit that there is.
    share = float((logits - expected[1]).abs().max() / expected[1].max())
    verdict = DISAGREES if not share <= TOLERANCE else HANDED_OVER if ours else AGREES
    return Row(family, verdict, declined=reasons, detail=f"relative error {share:.1e}")


def _first_that_runs(family: str, model: Any, layouts: Iterator[Any], options: Any) -> Row:
    # A decoder starts from one token, and so needs more steps to pass a window.
    settings = _GREEDY | {"max_new_tokens": 10 if model.config.is_encoder_decoder else 4}
    row = Row(family, NOT_CHECKED, detail="it takes none of the usual layouts")
    for inputs in layouts:
        given = {name: x.to(model.device) for name, x in inputs.items()} | settings
        try:
            expected = _results(functools.partial(_their_generate, model), given)
        except Exception as failure:  # Each family rejects sizes in its own way.
            row.detail = summary(failure)
            continue
        if expected[1].isfinite().all():
            return _compare(family, model, given | options, expected)
        row.detail = "its logits are not finite"
    return row


@torch.no_grad()
def check_generation(family: str, task: str, device: str, traces_only: bool = False) -> list[Row]:
    """Greedily and in float32. A row for each kind of input that the task has."""
    transformers = require_module("transformers", extra="models")
    options = {"compile_config": transformers.CompileConfig(backend="eager")} if traces_only else {}
    unchecked = Row(family, NOT_CHECKED, task=task)
    torch.compiler.reset()
    for build in candidates(family, task):
        try:
            model = build().to(device, torch.float32)
            model.generation_config.update(pad_token_id=0, decoder_start_token_id=1)
        except Exception as failure:  # Each family rejects sizes in its own way.
            unchecked.detail = summary(failure)
            continue
        rows = []
        for inputs, layouts in _prompts(model, task).items():
            rows.append(row := _first_that_runs(family, model, layouts, options))
            row.task, row.inputs, unchecked.detail = task, inputs, row.detail
        if any(row.verdict != NOT_CHECKED for row in rows):
            return rows
    return [unchecked]
