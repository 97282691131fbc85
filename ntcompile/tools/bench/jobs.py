"""Whole requests, as a user would give them to an engine, and the check of what comes back."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntcompile.tools.bench.widening import widened

_CHECKED_TEXTS = 4


@dataclasses.dataclass(frozen=True)
class Job:
    """Each request makes all of its new tokens: nothing looks for an end token."""

    name: str
    prompt_lengths: tuple[int, ...]
    new_tokens: tuple[int, ...]
    # None is greedy.
    top_p: float | None = None
    # Every request's prompt, in place of random tokens.
    prompt: tuple[int, ...] = ()

    @classmethod
    def uniform(cls, batch: int, length: int, new_tokens: int, top_p: float | None = None) -> Job:
        name = f"{batch} x {length} x {new_tokens}{f', top-p {top_p}' if top_p else ''}"
        return cls(name, (length,) * batch, (new_tokens,) * batch, top_p)

    @classmethod
    def mixed(cls, count: int = 256, length: int = 1024, new_tokens: int = 512) -> Job:
        """Both lengths are uniform, from a 32nd of the most."""
        draw = np.random.default_rng(0)
        lengths = (draw.integers(-(-most // 32), most + 1, count) for most in (length, new_tokens))
        prompts, texts = (tuple(drawn.tolist()) for drawn in lengths)
        return cls(f"mixed, {count} requests", prompts, texts)

    @property
    def is_uniform(self) -> bool:
        return len({*zip(self.prompt_lengths, self.new_tokens)}) == 1

    def first_tokens(self) -> Job:
        return dataclasses.replace(self, new_tokens=(1,) * len(self.new_tokens))

    def prompts(self, vocabulary: int, turn: int) -> list[list[int]]:
        """New ones for each turn, so that no engine has a prefix cached."""
        if self.prompt:
            return [list(self.prompt)] * len(self.prompt_lengths)
        draw = np.random.default_rng(turn)
        return [draw.integers(vocabulary, size=length).tolist() for length in self.prompt_lengths]


def _least_allowed(logits: Tensor, top_p: float | None) -> Tensor:
    if top_p is None:
        return logits.amax(-1)
    ordered = logits.sort(descending=True).values
    cut = (ordered.softmax(-1).cumsum(-1) < top_p).sum(-1, keepdim=True)
    return ordered.gather(-1, cut.clamp(max=logits.shape[-1] - 1))[:, 0]


@torch.no_grad()
def error_of(model: Any, job: Job, prompts: list[list[int]], texts: list[list[int]]) -> float:
    """How far a token falls short of one that could be chosen, as a share of what rounding allows.

    The logits are eager's in a wider dtype, along the engine's own text. The error promise bounds
    how far both the token's logit and its rival's may be off.
    """
    if list(map(len, texts)) != list(job.new_tokens):
        return float("inf")
    wide, shares = widened(model), []
    for prompt, text in list(zip(prompts, texts))[:: -(-len(texts) // _CHECKED_TEXTS)]:
        ids = torch.tensor([prompt + text], device=model.device)
        inputs = {"input_ids": ids[:, :-1], "logits_to_keep": len(text), "use_cache": False}
        plain, exact = (m(**inputs).logits[0, -len(text) :] for m in (model, wide))
        bound = 2 * (plain - exact).abs().max() + torch.finfo(plain.dtype).eps * exact.abs().max()
        chosen = exact.gather(1, ids[0, -len(text) :, None])[:, 0]
        shares.append(float((_least_allowed(exact, job.top_p) - chosen).max() / (2 * bound)))
    return max(*shares, 0.0)
