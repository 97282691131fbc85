"""The gated delta rule beside flash-linear-attention, which `pip install fla-core` provides."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from selection import run
from single_kernels import Formula, Replay, calling
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from ntcompile.tools.bench.compare import Case
from ntcompile.tools.bench.contender import inductor, ntops

HEADS, SIZE = 32, 128
# transformers binds fla's functions in the place of these.
CHUNKED = inspect.unwrap(qwen.torch_chunk_gated_delta_rule)
STEP = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)


class DeltaRule(Formula):
    """`speed` scales the decays' logarithms. A layer of Qwen3.5 has some heads of either kind."""

    def __init__(self, function: Any, batch: int, tokens: int, speed: float) -> None:
        shapes = [(batch, tokens, HEADS, SIZE)] * 3 + [(batch, tokens, HEADS)] * 2
        super().__init__(function, shapes, torch.bfloat16)
        self.inputs[3] = -speed * F.softplus(self.inputs[3].detach().float())
        self.inputs[4] = self.inputs[4].detach().sigmoid()
        self.inputs.append(torch.randn(batch, HEADS, SIZE, SIZE, device="cuda"))


def delta_rule(function: Any, keeps_state: bool, *inputs: Tensor) -> list[Tensor]:
    query, key, value, decay, rate, state = inputs
    options = {"output_final_state": keeps_state, "use_qk_l2norm_in_kernel": True}
    results = function(query, key, value, g=decay, beta=rate, initial_state=state, **options)
    return list(results[: 1 + keeps_state])


def by_fla(name: str, *arguments: Any) -> list[Tensor]:
    return delta_rule(getattr(importlib.import_module("fla.ops"), name), *arguments)


def by_transformers(is_step: bool, *arguments: Any) -> list[Tensor]:
    return delta_rule(STEP if is_step else CHUNKED, *arguments)


def cases() -> Iterator[Case]:
    def case(name: str, batch: int, tokens: int, keeps_state: bool, speed: float = 1.0) -> Case:
        is_step = tokens == 1
        theirs = "fused_recurrent_gated_delta_rule" if is_step else "chunk_gated_delta_rule"
        peers = [inductor()] * is_step
        if importlib.util.find_spec("fla"):
            peers.insert(0, calling("fla", functools.partial(by_fla, theirs, keeps_state)))
        function = functools.partial(by_transformers, is_step, keeps_state)
        build = functools.partial(DeltaRule, function, batch, tokens, speed)
        return Case(name, build, Replay(memory_bound=is_step), [*peers, ntops()])

    for tokens in (2048, 8192):
        yield case(f"prefill, {tokens}", 1, tokens, keeps_state=False)
        yield case(f"prefill, {tokens}, last state", 1, tokens, keeps_state=True)
        yield case(f"prefill, {tokens}, last state, slow decay", 1, tokens, True, speed=1e-3)
    for batch in (1, 16, 256):
        yield case(f"step, batch {batch}", batch, 1, keeps_state=True)


if __name__ == "__main__":
    sys.exit(run(__doc__, list(cases())))
