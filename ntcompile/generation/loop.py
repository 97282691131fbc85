"""The host's side of the loop: it launches each step, and looks at its token one step late."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from ntcompile._compat.transformers import CACHE, decoding, pad_token
from ntcompile.generation.choice import read_settings
from ntcompile.generation.engine import engine_of
from ntcompile.generation.handover import require_servable
from ntcompile.generation.request import Request
from ntcompile.generation.sequences import Sequences


class _Watcher:
    """Streams the tokens, and decides which rows have ended."""

    def __init__(self, request: Request, streamer: Any) -> None:
        self.streamer, self.device = streamer, request.prompt.device
        plain = [c for c in request.criteria if type(c) is EosTokenCriteria]
        self.ends = {token for criterion in plain for token in criterion.eos_token_id.tolist()}
        self.criteria = StoppingCriteriaList(
            c for c in request.criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria)
        )
        self.finished = [False] * len(request.prompt)

    @property
    def is_idle(self) -> bool:
        return not (self.ends or self.criteria) and self.streamer is None

    def watch(self, tokens: Tensor, scores: tuple[Tensor, ...] | None) -> list[int]:
        """Take in the last of `tokens`. Returns the rows that only the host knows to have ended."""
        last = tokens[:, -1].to("cpu", copy=True)
        for row, token in enumerate(last.tolist()):
            self.finished[row] |= token in self.ends
        rows = []
        if self.criteria:
            stops = self.criteria(tokens.to(self.device, copy=True), scores).tolist()
            rows = [row for row, stop in enumerate(stops) if stop and not self.finished[row]]
        for row in rows:
            self.finished[row] = True
        if self.streamer is not None:
            self.streamer.put(last)
        return rows


def _run_ahead(sequences: Sequences, watcher: _Watcher) -> int:
    """The device chooses. Returns the final length, which may be one short of what was launched."""
    chooser, max_length = sequences.chooser, sequences.request.max_length
    device = sequences.engine.device
    side = torch.cuda.Stream(device) if device.type == "cuda" and not watcher.is_idle else None
    while True:
        tokens, length = sequences.buffers.tokens, sequences.length
        if side is not None:
            side.wait_stream(torch.cuda.current_stream())
        if length < max_length:
            sequences.step()
        with contextlib.nullcontext() if side is None else torch.cuda.stream(side):
            ended = [] if watcher.is_idle else watcher.watch(tokens[:, :length], None)
        if length == max_length or all(watcher.finished):
            return length
        for row in ended if chooser.pads else ():
            chooser.finished[row].fill_(True)
            sequences.buffers.tokens[row, length] = chooser.pad[0]


def _run_in_step(sequences: Sequences, watcher: _Watcher, kept: dict[str, Any]) -> int:
    """The host chooses, with the request's own processors. They see no step past the end."""
    request, chooser = sequences.request, sequences.chooser
    while True:
        length = sequences.length
        logits = chooser.logits.to(request.prompt.device, copy=True)
        scores = request.processors(sequences.tokens(length - 1), logits)
        for name, tensor in (("scores", scores), ("logits", logits)):
            if name in kept:
                kept[name] += (tensor,)
        samples = request.config.do_sample
        token = scores.softmax(-1).multinomial(1) if samples else scores.argmax(-1, keepdim=True)
        chooser.record(token.to(sequences.engine.device), sequences.buffers)
        if not watcher.is_idle:
            for row in watcher.watch(sequences.buffers.tokens[:, :length], kept.get("scores")):
                chooser.finished[row].fill_(True)
        if length == request.max_length or all(watcher.finished):
            return length
        sequences.step()


def run(model: Any, request: Request, streamer: Any, owns_cache: bool) -> Any:
    require_servable(model, request)
    config, watcher = request.config, _Watcher(request, streamer)
    settings = (
        None
        if request.keeps_scores
        else read_settings(request.processors, config.do_sample, request.prompt.shape[1])
    )
    # As in transformers, a row that has ended goes on if there is no end token.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in request.criteria)
    wanted = ("scores", "logits") if config.return_dict_in_generate else ()
    kept: dict[str, Any] = {name: () for name in wanted if getattr(config, f"output_{name}")}

    with engine_of(model, config.compile_config) as engine:
        chooser = engine.chooser(len(request.prompt))
        chooser.begin(settings, request.prompt, watcher.ends, pad_token(config) if pads else None)
        sequences = Sequences(model, engine, request, chooser)
        sequences.prefill()
        if streamer is not None:
            streamer.put(request.prompt.cpu())
        with decoding(model):
            if settings is None:
                length = _run_in_step(sequences, watcher, kept)
            else:
                length = _run_ahead(sequences, watcher)
        tokens = sequences.tokens(length)
        if owns_cache or config.return_dict_in_generate:
            sequences.fill_cache(length)

    for criterion in request.criteria:  # It warns of a text that is too long for the model.
        if type(criterion) is MaxLengthCriteria:
            criterion(tokens[:, : request.max_length - 1], None)
    if streamer is not None:
        streamer.end()
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=tokens, **kept, **{CACHE: request.cache})
    return tokens
