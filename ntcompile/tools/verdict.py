"""Whether the engine serves a model, and how. It traces the model, but compiles nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from ntcompile.errors import Unsupported
from ntcompile.generation.adapters import calls
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.adapters.loop import Loop
from ntcompile.generation.adapters.models import Served
from ntcompile.generation.adapters.wrappers import unwrapped
from ntcompile.generation.compiled import Backend, obstacle_in
from ntcompile.generation.engine import Engine

_OVERRIDE = "Override that setting of the model's generation config in your call"
_STOCK_CODE = "Use transformers' own class for the model, without the override"
# By a part of the reason.
CURES = {
    "the model's attention is": 'Load the model with attn_implementation="sdpa" or "eager"',
    "it asks for beam search": "Pass num_beams=1",
    "it asks for ": _OVERRIDE,
    "it sets `": _OVERRIDE,
    "it turns the cache off": "Pass use_cache=True",
    "would skip the model's hooks": "Remove the forward hooks",
    "not all on one device": "Load the whole model on one device, with no offloading",
    "Dynamo is disabled": "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE",
    "does not compile as one graph": "Rewrite that line so that Dynamo can trace it",
    "of its own": _STOCK_CODE,
    "PEFT adapter changes the prompt": "Use an adapter that changes only weights, such as LoRA",
    "draws random numbers": "Call model.eval(), and turn off any noise that stays on",
    "depend on the other rows": "Give each token its own scale, or its own choice of experts",
    "logits are not finite": "Check the weights, or use bfloat16 or float32",
}
_NO_CURE = "No setting changes that. ntcompile.generate still works, at transformers' speed"


@dataclasses.dataclass
class Verdict:
    is_served: bool
    # How it is served, or else why not and what would cure it.
    details: list[str]

    def __str__(self) -> str:
        title = "served" if self.is_served else "not served, but handed to transformers' loop"
        return "\n".join([f"Generation: {title}", *(f"- {line}" for line in self.details)])


@dataclasses.dataclass(frozen=True)
class _Tracer(Backend):
    """Its graphs never run."""

    obstacles: list[str | None] = dataclasses.field(default_factory=list, compare=False)

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        return Backend().tracing()

    def compile(self, module: GraphModule, inputs: list[Any]) -> Any:
        self.obstacles.append(obstacle_in(module, self))
        return module.forward


@contextlib.contextmanager
def _runners_messages() -> Iterator[list[str]]:
    """They tell which steps are slower than usual. The rest would speak of compiling."""

    def take(record: logging.LogRecord) -> bool:
        if record.module == "runner":
            messages.append(record.getMessage())
        return False

    messages: list[str] = []
    (log := logging.getLogger("ntcompile")).addFilter(take)
    try:
        yield messages
    finally:
        log.removeFilter(take)


def _ways(interface: CausalLM) -> Iterator[str]:
    if interface.is_packed:
        yield "Texts are packed: those of any lengths share a step."
    else:
        yield "The model needs one length for all rows, so only texts of equal length share a step."
    if not interface.reads_prompts:
        yield "Prompts are read by transformers, in eager."


def _details(model: Any, rows: int) -> list[str]:
    served, tracer = Served(model), _Tracer("tracer", key=object())
    ids = torch.ones(rows, 2, dtype=torch.int64, device=served.device)
    call = calls.prepare(model, {"input_ids": ids, "attention_mask": ids, "max_new_tokens": 1})
    served.engine(call.config.compile_config)  # This runs the probe.
    engine = Engine(model, served.interface, served.device, tracer)
    loop = Loop(served, engine, call)
    with _runners_messages() as messages:
        engine.call(lambda: engine.prepare(rows, None))
    loop.read_prompt()
    details = [*_ways(served.interface), *messages]
    if obstacle := next(filter(None, tracer.obstacles), None):
        details.append(f"ntcompile records no CUDA graph, because {obstacle}.")
    elif served.interface.pads_keys:
        details.append("On a GPU, each decode step is one CUDA graph.")
    return details


def verdict_on(model: Any, rows: int = 1) -> Verdict:
    """For a request with the model's own generation config."""
    try:
        return Verdict(True, _details(unwrapped(model.generate), rows))
    except Unsupported as reason:
        cure = next((cure for part, cure in CURES.items() if part in str(reason)), _NO_CURE)
        return Verdict(False, [f"Reason: {reason}", f"Cure: {cure}."])
