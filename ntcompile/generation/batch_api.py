"""`generate_batch`: many prompts of any lengths, each with its own settings."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ntcompile._compat import transformers as compat
from ntcompile.errors import Unsupported, require_support
from ntcompile.generation import ranks
from ntcompile.generation.adapters import calls, media
from ntcompile.generation.adapters.drafting import take_drafting
from ntcompile.generation.adapters.loop import Loop
from ntcompile.generation.adapters.models import Served, adapters_of
from ntcompile.generation.adapters.processors import read_sampling
from ntcompile.generation.adapters.prompts import require_known_tokens, stretch_for
from ntcompile.generation.adapters.shards import on_every_rank
from ntcompile.generation.adapters.steps import require_usual_steps
from ntcompile.generation.adapters.wrappers import beneath_ours, has_its_own_generate, unwrapped
from ntcompile.generation.api import hand_over, running, their_generate, warn_of_hand_over
from ntcompile.generation.engine import Engine
from ntcompile.generation.request import Request, Sampling

_LENGTHS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
_FOR_ONE_PROMPT = (
    "inputs",
    "input_ids",
    "attention_mask",
    "position_ids",
    "streamer",
    "past_key_values",
    "cache",
)
_DEFAULT_NEW_TOKENS = 20
# Prompts that transformers reads are served this many at a time, since each then holds a cache.
_WAVE = 64
_QUIET_SECONDS, _REFRESH_SECONDS = 2, 0.25


@dataclasses.dataclass
class _Job:
    """One prompt. It has a loop if it needs the host."""

    name: str
    prompt: np.ndarray
    settings: dict[str, Any]
    request: Request | None = None
    loop: Loop | None = None

    def arguments(self, device: torch.device) -> dict[str, Any]:
        ids = torch.tensor(self.prompt, device=device)[None]
        return self.settings | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    @property
    def is_done(self) -> bool:
        return self.loop.is_done if self.loop else self.request.is_finished  # type: ignore[union-attr]

    def result(self) -> list[int]:
        if self.loop is not None:
            return [token for (token,) in self.loop.columns]
        assert self.request is not None
        if self.request.error is not None:
            raise self.request.error
        return self.request.tokens[len(self.prompt) :]


def _tokens(prompt: Any, name: str, model: Any) -> np.ndarray:
    tokens = np.asarray(prompt.cpu() if isinstance(prompt, torch.Tensor) else prompt)
    if tokens.ndim == 1 and not tokens.size:
        raise ValueError(f"{name} is empty")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(f"{name} is no list of token ids")
    require_known_tokens(tokens, compat.num_embeddings(model), name)
    return tokens.astype(np.int64)


def _jobs(model: Any, prompts: Any, configs: Any, settings: dict[str, Any]) -> list[_Job]:
    prompts = list(prompts)
    configs = configs if isinstance(configs, (list, tuple)) else [configs] * len(prompts)
    if len(configs) != len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts, but {len(configs)} generation configs")
    if given := [name for name in _FOR_ONE_PROMPT if settings.get(name) is not None]:
        raise ValueError(f"generate_batch takes no `{given[0]}`; ntcompile.generate does")
    if (names := settings.get("adapter_names")) is not None and (
        isinstance(names, str) or len(names) != len(prompts)
    ):
        raise ValueError(f"adapter_names needs a name for each of the {len(prompts)} prompts")
    fields, jobs = compat.generation_fields(), []
    for index, (prompt, config) in enumerate(zip(prompts, configs)):
        if not isinstance(config, (GenerationConfig, type(None))):
            raise TypeError(
                f"a generation config is a GenerationConfig, not a {type(config).__name__}"
            )
        own = (
            {k: v for k, v in vars(config).items() if v is not None and k in fields}
            if config
            else {}
        )
        job = _Job(f"prompt {index}", _tokens(prompt, f"prompt {index}", model), own | settings)
        if (calls.setting(model, job.settings, "num_return_sequences") or 1) != 1:
            raise ValueError(
                "generate_batch gives one text for each prompt: repeat a prompt for more"
            )
        job.settings["return_dict_in_generate"] = False
        if names is not None:
            job.settings["adapter_names"] = [names[index]]
        jobs.append(job)
    return jobs


def _lengths(model: Any, job: _Job) -> tuple[int, int]:
    """The least and the greatest length of its text, by transformers' rules."""
    most_new, most, least_new, least = (calls.setting(model, job.settings, n) for n in _LENGTHS)
    length = len(job.prompt)
    if most_new is not None:
        most = length + most_new
    elif most is None:
        positions = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
        most = min(length + _DEFAULT_NEW_TOKENS, positions)
    if most <= length:
        raise ValueError(f"{job.name} has {length} tokens, and its settings leave no room for more")
    return int(min((least or 0) if least_new is None else length + least_new, most)), int(most)


class _Planner:
    """Prompts whose settings differ only in their lengths are prepared by transformers once."""

    def __init__(self, served: Served, engine: Engine) -> None:
        self.served, self.engine = served, engine
        self._templates: list[tuple[dict[str, Any], Any]] = []

    def _prepare(self, job: _Job) -> calls.Call:
        """The first prompt's drafter serves all."""
        _, arguments = take_drafting(self.served.model, job.arguments(self.served.device))
        return calls.prepare(self.served.model, arguments)

    def _template(self, job: _Job) -> tuple[Sampling, frozenset[int]] | None:
        """None if the host must run its processors or its criteria."""
        if any(job.settings.get(name) for name in ("logits_processor", "stopping_criteria")):
            return None
        rest = {
            k: v.tolist() if isinstance(v, torch.Tensor) else v
            for k, v in job.settings.items()
            if k not in (*_LENGTHS, "adapter_names")
        }
        for settings, template in self._templates[-8:]:
            if settings == rest:
                return template
        trial = _Job(
            job.name, job.prompt[:1], rest | dict.fromkeys(_LENGTHS) | {"max_new_tokens": 1}
        )
        call = self._prepare(trial)
        require_support(not media.inputs_of(self.served, call), "it has inputs other than tokens")
        sampling = read_sampling(call.processors, call.config.do_sample)
        template = None if sampling is None or call.other_criteria else (sampling, call.ends)
        self._templates.append((rest, template))
        return template

    def plan_all(self, jobs: list[_Job], reasons: dict[str, None]) -> list[_Job]:
        """Those that the engine serves. For the others, it adds to `reasons`."""
        ours = []
        for job in jobs:
            try:
                with ranks.deciding():
                    self._plan(job)
                ours.append(job)
            except Unsupported as reason:
                reasons[str(reason)] = None
        return ours

    def _plan(self, job: _Job) -> None:
        served = self.served
        if not served.interface.reads_prompts:
            return self._plan_a_loop(job)
        least, most = _lengths(served.model, job)
        if most > served.interface.max_length and most > compat.position_limit(served.model):
            limit = compat.position_limit(served.model)
            raise ValueError(
                f"{job.name} may reach {most:,} tokens, but the model has {limit:,} positions"
            )
        template = self._template(job)
        if not ranks.everywhere(template) or template is None:
            return self._plan_a_loop(job)
        require_support(most <= served.interface.max_length, "it may outgrow the model's positions")
        require_usual_steps(served.model, served.interface.position_offset, len(job.prompt), most)
        (sampling, ends), tokens = template, job.prompt.tolist()
        penalised = tuple(tokens) if sampling.penalty != 1 else ()
        sampling = dataclasses.replace(
            sampling, penalised=penalised, min_length=least, banned=tuple(ends)
        )
        stretch = stretch_for(served.interface, len(tokens), most - len(tokens))
        is_uncached = calls.setting(served.model, job.settings, "use_cache") is False
        require_support(not (stretch and is_uncached), "it turns the cache off")
        (adapter,) = served.adapters_for(job.settings.get("adapter_names"), 1)
        job.request = Request(tokens, most, ends, sampling, stretch=stretch, adapter=adapter)
        self._require_room(job, most)

    def _plan_a_loop(self, job: _Job) -> None:
        call = self._prepare(job)
        job.loop = Loop(self.served, self.engine, call)
        require_support(not job.loop.media, "it has inputs other than tokens")
        (job.request,) = job.loop.requests
        job.loop.read_prompt()
        self._require_room(job, call.max_length)

    def _require_room(self, job: _Job, most: int) -> None:
        if not self.engine.call(lambda: self.engine.fits(job.request, most - 1)):  # type: ignore[arg-type]
            raise ValueError(
                f"{job.name} may reach {most:,} tokens, which the cache can never hold"
            )


def _planner_for(method: Any, jobs: list[_Job], max_cached_tokens: int | None) -> _Planner:
    model = unwrapped(method)
    require_support(not has_its_own_generate(model), "the model has a `generate` of its own")
    job, names = jobs[0], [name for job in jobs for name in job.settings.get("adapter_names") or ()]
    served = Served(model, adapters_of(model, beneath_ours(method).__self__, names or None))
    config = calls.setting(model, job.settings, "compile_config")
    drafting, _ = take_drafting(model, job.settings)
    return _Planner(served, served.engine(config, max_cached_tokens, drafting))


def _needs_attention(jobs: list[_Job], loops: list[Loop], deadline: float) -> bool:
    if time.monotonic() > deadline or all(job.is_done for job in reversed(jobs)):
        return True
    return any(loop.is_ready() for loop in loops)


def _serve(engine: Engine, jobs: list[_Job], bar: Any) -> None:
    loops = [job.loop for job in jobs if job.loop is not None]
    for loop in loops:
        loop.start()
    with running(engine, [job.request for job in jobs if job.request is not None]):
        while jobs:
            deadline = time.monotonic() + _REFRESH_SECONDS
            engine.run_until(functools.partial(_needs_attention, jobs, loops, deadline))
            for loop in loops:
                if loop.is_ready():
                    loop.advance()
                    if loop.is_done:
                        engine.post(functools.partial(engine.release, loop.requests))
            left = [job for job in jobs if not job.is_done]
            bar.update(len(jobs) - len(left))
            jobs, loops = left, [loop for loop in loops if not loop.is_done]


def _texts(
    model: Any,
    prompts: Sequence[Any],
    configs: Any,
    max_cached_tokens: int | None,
    settings: dict[str, Any],
) -> list[list[int]]:
    method = their_generate(model)
    if max_cached_tokens is not None and not (
        isinstance(max_cached_tokens, int) and max_cached_tokens > 0
    ):
        raise ValueError(f"max_cached_tokens is a positive integer, not {max_cached_tokens!r}")
    if not (jobs := _jobs(model, prompts, configs, settings)):
        return []
    texts: dict[str, list[int]] = {}
    reasons: dict[str, None] = {}
    with tqdm(
        total=len(jobs), unit="prompt", delay=_QUIET_SECONDS, disable=None, leave=False
    ) as bar:
        try:
            with ranks.deciding():
                planner = _planner_for(method, jobs, max_cached_tokens)
            size = len(jobs) if planner.served.interface.reads_prompts else _WAVE
            for start in range(0, len(jobs), size):
                if ours := planner.plan_all(jobs[start : start + size], reasons):
                    with ranks.deciding():
                        planner.served.compile(planner.engine, len(ours))
                    _serve(planner.engine, ours, bar)
                for job in ours:
                    texts[job.name], job.loop, job.request = job.result(), None, None
        except Unsupported as reason:
            reasons[str(reason)] = None
        for message in reasons:
            warn_of_hand_over(message, stacklevel=5)
        for job in (job for job in jobs if job.name not in texts):
            text = hand_over(model, method, **job.arguments(model.device))
            start = 1 if model.config.is_encoder_decoder else len(job.prompt)
            texts[job.name] = text[0, start:].tolist()
            bar.update()
    return [texts[job.name] for job in jobs]


@torch.compiler.disable
def generate_batch(
    model: Any,
    prompts: Sequence[Any],
    configs: Any,
    max_cached_tokens: int | None,
    settings: dict[str, Any],
) -> list[list[int]]:
    arguments = {"prompts": list(prompts), "generation_config": configs}
    with on_every_rank(model, (), arguments | settings | {"max_cached_tokens": max_cached_tokens}):
        return _texts(model, arguments["prompts"], configs, max_cached_tokens, settings)
