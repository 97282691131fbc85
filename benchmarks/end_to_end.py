"""Decode, generate, prefill and training of whole models: eager, Inductor and ntops."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from dropout import TrainWithDropout, bert_base, gpt2
from odd_shapes import odd_steps
from replayed import Replayed
from selection import run
from shapes import A3B, GPT2, GPT_OSS, LARGE, MEDIUM, MIXTRAL, SMALL, WINDOWED, Model

from ntcompile.tools.bench.compare import Case
from ntcompile.tools.bench.contender import Contender, inductor, ntops
from ntcompile.tools.bench.workloads import Decode, Generate, Prefill, Train
from ntcompile.tools.quantize import FORMATS

GRAPHS = [inductor(mode="reduce-overhead"), ntops(mode="reduce-overhead")]
DEFAULT_MODE = [inductor(), ntops()]

_DESCENT = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
TUNED = [
    inductor("inductor, descent", options=_DESCENT),
    inductor("inductor, descent + PDL", options=_DESCENT | {"triton.enable_pdl": True}),
    inductor("inductor, descent + autotune", options=_DESCENT | {"max_autotune": True}),
]
REPLAYED = [
    inductor("inductor, descent", options={"coordinate_descent_tuning": True}),
    *DEFAULT_MODE,
]

IN_THEIR_LOOP = [*TUNED[:2], GRAPHS[0]]
IN_OUR_LOOP = [ntops(loop={})]
VARIANTS = [
    ntops("ntops, sampled", loop={"do_sample": True, "top_k": 50, "top_p": 0.9}),
    ntops("ntops, streamed", loop={"streamer": True}),
]


def _turn_cudnn_off(_: Any) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)


# cuDNN builds a plan for each new length, which takes longer than a step.
NO_CUDNN = Contender("inductor, no cuDNN", {}, _turn_cudnn_off)


def _apply_liger(model: Any, fused_loss: bool) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2
    from liger_kernel.transformers.model import qwen2

    # The fused loss loops over chunks in Python, which torch.compile takes minutes to unroll.
    qwen2.LigerForCausalLMLoss = torch.compiler.disable(qwen2.LigerForCausalLMLoss)
    apply_liger_kernel_to_qwen2(model=model, fused_linear_cross_entropy=fused_loss)


def _liger() -> Iterator[Contender]:
    if importlib.util.find_spec("liger_kernel"):
        for name, fused_loss in (("liger", False), ("liger, fused loss", True)):
            yield Contender(name, {}, functools.partial(_apply_liger, fused_loss=fused_loss))


class TrainFlattened(Train):
    """Inductor's `auto_chunker` gives up at the view of the logits in transformers' own loss."""

    @staticmethod
    def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        hidden = model.model(tokens, use_cache=False).last_hidden_state.flatten(0, 1)
        labels = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
        return F.cross_entropy(model.lm_head(hidden).float(), labels)


def _other_decode_steps() -> Iterator[Case]:
    for name, batch in ((SMALL, 1), *((MEDIUM, batch) for batch in (1, 4, 8, 16, 64))):
        yield Case(f"step, batch {batch}, {name}", Model(name), Replayed(batch), REPLAYED)
    for name, model, step in odd_steps():
        yield Case(f"odd, {name}", model, step, DEFAULT_MODE)
    shallow = Model(MEDIUM, layers=8)
    yield Case("step, batch 2, 1B/8", shallow, Replayed(2), REPLAYED[-1:])
    yield Case("step, batch 2 after 4, 1B/8", shallow, Replayed(2, earlier_batch=4), REPLAYED[-1:])
    yield Case("step, five tokens, 1B/8", shallow, Replayed(new_tokens=5), REPLAYED)
    yield Case("step, LoRA, 1B/8", Model(MEDIUM, layers=8, lora=16), Replayed(), REPLAYED)
    yield Case("step, GPT-2/12", Model(GPT2, layers=12), Replayed(), REPLAYED)


def _quantized() -> Iterator[Case]:
    for name in FORMATS:
        model = Model(LARGE, layers=8, quantized=name)
        yield Case(f"quantized, batch 1, {name}, 8B/8", model, Replayed(), REPLAYED)
        yield Case(f"quantized, prefill, {name}, 8B/8", model, Prefill(), GRAPHS)
    for name in (None, "fp8", "int4", "int4-tiled"):
        model, case = Model(LARGE, layers=8, quantized=name), f"batch 16, {name or 'bf16'}"
        yield Case(f"quantized, {case}, 8B/8", model, Replayed(16), REPLAYED[-1:])


def _experts() -> Iterator[Case]:
    """Each in the spelling that suits Inductor: the gather, until it copies too many weights."""
    for batch in (1, 8, 32, 128):
        for spelling in ("batched_mm", "grouped_mm") if batch <= 8 else ("grouped_mm",):
            model, step = Model(A3B, layers=8, experts=spelling), Replayed(batch, checked_steps=20)
            yield Case(f"experts, batch {batch}, {spelling}, A3B/8", model, step, REPLAYED)
    yield Case("experts, prefill, A3B/8", Model(A3B, layers=8), Prefill(), GRAPHS)
    model = Model(MIXTRAL, layers=4, experts="batched_mm")
    yield Case(f"experts, batch 1, {MIXTRAL}/4", model, Replayed(checked_steps=20), REPLAYED)
    for model in (Model(MIXTRAL, layers=4), Model(GPT_OSS, "eager", layers=4)):
        yield Case(f"experts, prefill, {model.name}/4", model, Prefill(), GRAPHS)


def cases() -> Iterator[Case]:
    for name in (SMALL, MEDIUM, LARGE):
        yield Case(f"decode, batch 1, {name}", Model(name), Decode(), [*TUNED, *GRAPHS])
    for name in (SMALL, MEDIUM):
        yield Case(f"decode, batch 16, {name}", Model(name), Decode(16), [*TUNED, *GRAPHS])
    tuned = [*TUNED[:2], *GRAPHS]
    for batch in (2, 4, 8, 32):
        yield Case(f"decode, batch {batch}, {MEDIUM}", Model(MEDIUM), Decode(batch), tuned)
    yield from _other_decode_steps()
    yield from _quantized()
    yield from _experts()
    long = Decode(filled=16384 - 256, slots=16384)
    yield Case(f"decode, long context, {MEDIUM}", Model(MEDIUM), long, tuned)
    yield Case(f"decode, default mode, {MEDIUM}", Model(MEDIUM), Decode(), DEFAULT_MODE)
    growing = [NO_CUDNN, *DEFAULT_MODE]
    yield Case(f"decode, dynamic cache, {MEDIUM}", Model(MEDIUM), Decode(slots=None), growing)
    yield Case(f"generate, {SMALL}", Model(SMALL), Generate(), [*IN_THEIR_LOOP, *IN_OUR_LOOP])
    everyone = [*IN_THEIR_LOOP, *IN_OUR_LOOP, *VARIANTS]
    yield Case(f"generate, {MEDIUM}", Model(MEDIUM), Generate(), everyone)

    for name in (SMALL, MEDIUM, LARGE):
        yield Case(f"prefill, 2048, {name}", Model(name), Prefill(), GRAPHS)
    yield Case(f"prefill, padded, {MEDIUM}", Model(MEDIUM), Prefill(4, padding=256), GRAPHS)
    for attention in ("eager", "is_causal"):
        model = Model(MEDIUM, attention)
        yield Case(f"prefill, {attention} attention, {MEDIUM}", model, Prefill(), GRAPHS)
    for length in (3277, 32768):
        plain = Prefill(length=length, use_cache=True)
        yield Case(f"prefill, {length}, {MEDIUM}", Model(MEDIUM), plain, DEFAULT_MODE)
    fewer = ntops(
        "ntops, attention only", options={"ntops.disable": ["rms_norm", "rope", "silu_mul"]}
    )
    yield Case(f"train, {SMALL}", Model(SMALL), Train(), [*_liger(), *DEFAULT_MODE, fewer])
    chunker = inductor("inductor, auto_chunker", options={"auto_chunker.enable": True})
    peers = [*_liger(), *DEFAULT_MODE]
    yield Case(f"train, loss alone, {SMALL}", Model(SMALL), Train(loss_alone=True), peers)
    flattened = TrainFlattened(loss_alone=True)
    yield Case(f"train, loss flattened, {SMALL}", Model(SMALL), flattened, [chunker, *DEFAULT_MODE])
    halved, step = Model(SMALL, layers=4, dtype=torch.float16), Train(loss_alone=True)
    yield Case(f"train, float16, {SMALL}/4", halved, step, DEFAULT_MODE)
    grown, step = Model(WINDOWED, layers=6, added_tokens=3), Train(2, loss_alone=True)
    yield Case(f"train, added tokens, {WINDOWED}/6", grown, step, DEFAULT_MODE)
    yield Case("train, dropout, BERT-base", bert_base, TrainWithDropout(16, 512), DEFAULT_MODE)
    yield Case("train, dropout, GPT-2", gpt2, TrainWithDropout(8, 1024), DEFAULT_MODE)


if __name__ == "__main__":
    sys.exit(run(__doc__, list(cases())))
