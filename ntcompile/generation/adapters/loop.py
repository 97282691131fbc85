"""The host's side of one call of `generate`: what transformers' loop does around the model."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MaxLengthCriteria, PrefixConstrainedLogitsProcessor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ntcompile._compat import transformers as compat
from ntcompile._compat.torch import tree_map
from ntcompile.generation import ranks
from ntcompile.generation.adapters import caches, media, reading
from ntcompile.generation.adapters.calls import Call
from ntcompile.generation.adapters.models import Served
from ntcompile.generation.adapters.prompts import require_known_tokens
from ntcompile.generation.adapters.rows import requests_of
from ntcompile.generation.adapters.state import Watch
from ntcompile.generation.engine import Engine
from ntcompile.generation.request import Request


def _is_users(callback: Any) -> bool:
    is_stock = type(callback).__module__.startswith("transformers.")
    return callback is not None and (
        not is_stock or type(callback) is PrefixConstrainedLogitsProcessor
    )


@functools.cache
def _criteria_stream(device: torch.device) -> Any:
    """Criteria read their result back, which must not wait for the step that is in flight."""
    return torch.cuda.Stream(device)


class Loop:
    """`advance` takes in a column of tokens whenever `is_ready`, until `is_done`.

    The device chooses the tokens and runs ahead of the streamer and the criteria, unless the
    processors need the host. Either way the result is as if every step had waited for them.
    """

    def __init__(self, served: Served, engine: Engine, call: Call) -> None:
        self.served, self.engine, self.call, config = served, engine, call, call.config
        self.criteria, self.ends = call.other_criteria, call.ends
        # As in transformers, a row that has ended goes on if there is no end token.
        pads = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
        self.pad = int(compat.pad_token(config)) if pads else None
        wanted = ("scores", "logits") if config.return_dict_in_generate else ()
        self.kept: dict[str, Any] = {n: () for n in wanted if getattr(config, f"output_{n}")}
        self.prompt = call.prompt.cpu().numpy()
        self._may_change_model = ranks.anywhere(
            any(map(_is_users, (*call.processors, *self.criteria, call.streamer)))
        )
        # Steps that ran ahead of a change could not be taken out of a state.
        needs_logits = bool(self.kept) or (self._may_change_model and engine.has_states)
        self.media = media.inputs_of(served, call)
        # Whether transformers reads the prompt, and the cache that it then fills.
        self.is_read = bool(self.media) or not served.interface.reads_prompts
        self._read: Any = None
        self.requests = requests_of(served, call, self.prompt, needs_logits, self.is_read)
        self.host_chooses = self.requests[0].keeps_logits
        has_callbacks = ranks.anywhere(self.criteria or call.streamer is not None)
        self.is_watched = self.host_chooses or has_callbacks
        self.limit = call.max_length - self.prompt.shape[1]
        # The new tokens so far, and which rows have ended.
        self.columns: list[Sequence[Any]] = []
        self.ended = [False] * len(self.requests)
        self._active = frozenset(self.requests)
        self._text = call.prompt
        self._watch: Watch | None = None
        self._last_command: Any = None
        for request in self.requests:
            if self.is_watched or call.wants_cache:
                request.revisable_from = 0 if call.wants_cache else request.prompt_length

    @property
    def longest(self) -> tuple[Request, int]:
        """The request with the longest prompt, and how many tokens it will surely cache."""
        request = max(self.requests, key=lambda request: request.prompt_length)
        least = request.sampling.min_length if self.ends else request.prompt_length + self.limit
        return request, max(request.prompt_length, 0 if self.is_watched else least - 1)

    def read_prompt(self) -> None:
        """Nothing is drawn or shown yet, so the call can still be handed over."""
        if self.is_read:
            self._read = reading.read_prompt(self.served, self.call, self.requests, self.media)

    @torch.no_grad()
    def start(self) -> None:
        """The caller then adds `requests` to the engine."""
        if self._may_change_model:
            self._watch = self.served.watch()
        if self.call.streamer is not None:
            self.call.streamer.put(self.call.prompt.cpu())
        if self._notice_change() and self.is_read:
            self.served.state = self.served.state_now()
            self.read_prompt()
        if self.is_read:  # If the host chooses, it does so later, as it does after every step.
            first = [0] * len(self.requests) if self.host_chooses else self._choose()
            for request, token in zip(self.requests, first):
                request.append(token)

    @property
    def is_done(self) -> bool:
        return len(self.columns) == self.limit or all(self.ended)

    def is_ready(self) -> bool:
        if self._last_command is not None and not self._last_command.done():
            return False
        seen = len(self.columns) if self.is_watched else self.limit
        return all(len(r.tokens) - r.prompt_length > seen or r.is_finished for r in self._active)

    def advance(self) -> None:
        for request in self._active:
            if request.error is not None:
                raise request.error
        if not self.is_watched:
            texts = [request.tokens[request.prompt_length :] for request in self.requests]
            self.columns = list(itertools.zip_longest(*texts, fillvalue=self.pad))
            self.ended = [True] * len(texts)
            return
        index = len(self.columns)
        chosen = self._choose() if self.host_chooses else None
        column = [
            self.pad if has_ended and self.pad is not None
            else chosen[row] if chosen else request.tokens[request.prompt_length + index]
            for row, (request, has_ended) in enumerate(zip(self.requests, self.ended))
        ]  # fmt: skip
        self.columns.append(column)
        self._look_at(column)
        if not self.is_done:
            self._go_on(column)

    def _choose(self) -> list[int]:
        logits = torch.stack([self._own(request.logits) for request in self.requests])
        logits = logits.to(self._text.device)
        scores = self.call.processors(self._text, logits)
        for name, tensor in (("scores", scores), ("logits", logits)):
            if name in self.kept:
                self.kept[name] += (tensor,)
        samples = self.call.config.do_sample
        chosen = scores.softmax(-1).multinomial(1)[:, 0] if samples else scores.argmax(-1)
        return ranks.first(chosen.tolist())

    def _look_at(self, column: list[int]) -> None:
        stops, device = [False] * len(column), self._text.device
        if self.host_chooses or self.criteria:
            is_aside = device.type == "cuda" and not self.host_chooses
            with (
                torch.cuda.stream(_criteria_stream(device))
                if is_aside
                else contextlib.nullcontext()
            ):
                self._text = torch.cat(
                    [self._text, torch.tensor(column, device=device)[:, None]], 1
                )
                if self.criteria:
                    stops = self.criteria(self._text, self.kept.get("scores")).tolist()
        stops = list(map(any, zip(*ranks.gather("the stopping criteria", stops))))
        self.ended = [a or b or t in self.ends for a, b, t in zip(self.ended, stops, column)]
        if self.call.streamer is not None:
            self.call.streamer.put(torch.tensor(column, device="cpu"))

    def _go_on(self, column: list[int]) -> None:
        has_changed, revise = self._notice_change(), self.engine.revise
        # Otherwise an ended row's padding is read at the end, when the model may be another.
        reads_padding_now = self.call.wants_cache and self._watch is not None
        for request, token, has_ended in zip(self.requests, column, self.ended):
            length = request.prompt_length + len(self.columns)
            is_padded = has_ended and self.pad is not None
            if self.host_chooses or (is_padded and reads_padding_now):
                require_known_tokens(np.array([token]), self.served.num_embeddings, "the text")
                self._post(revise, request, length - 1, [token], length + 1)
            elif is_padded:
                self._stop(request, length)
            elif has_changed:  # The steps that ran ahead saw the model as it was.
                self._post(revise, request, length, (), request.max_length)
            if request.revisable_from:
                request.revisable_from = length - 1

    def _stop(self, request: Any, length: int) -> None:
        if request not in self._active:
            return
        self._active = self._active - {request}  # A driver may be reading the old set.
        if self.call.wants_cache:
            self._post(self.engine.revise, request, length, (), length)
        else:
            self._post(self.engine.release, [request])

    def _notice_change(self) -> bool:
        """Whether the user's code has just changed the model."""
        if (before := self._watch) is None:
            return False
        reason, has_changed = None, ranks.anywhere(before.has_changed())
        if has_changed:
            self.served.read_adapters_again()
            self._watch = self.served.watch()
            now = self._watch.key, self._watch.has_hooks
            if ranks.anywhere(now != (before.key, before.has_hooks)):
                reason = "more than the model's tensors changed in the middle of a text"
        if has_changed or self.host_chooses:  # Dynamo's guards see what the state does not.
            adapters = self.served.adapters_for(self.call.adapter_names, len(self.requests))
            self._post(self.engine.notice_change, reason, dict(zip(self.requests, adapters)))
        return has_changed

    def _post(self, command: Callable[..., None], *arguments: Any) -> None:
        self._last_command = self.engine.post(functools.partial(command, *arguments))

    def _own(self, tensor: Any) -> Tensor:
        """For a tensor that the engine made on its stream, and that the caller's will read."""
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    def _extend_cache(self) -> None:
        """Leave it as transformers would: with all but the last token, the rows' padding too."""
        engine, known = self.engine, caches.length_of(self.call.cache)
        spans = []
        for request, new in zip(self.requests, zip(*self.columns)):
            require_known_tokens(np.array(new[:-1]), self.served.num_embeddings, "the padding")
            own = request.tokens[request.prompt_length :]
            alike = next(
                (i for i, (a, b) in enumerate(zip(own, new)) if a != b), min(len(own), len(new))
            )
            length = request.prompt_length + len(new)
            self._post(engine.revise, request, request.prompt_length + alike, new[alike:], length)
            padding = self.prompt.shape[1] - request.prompt_length
            spans.append((request, max(known - padding, 0), length - 1))
        rows: dict[Any, Any] = {}
        while spans:
            found = engine.call(lambda spans=spans: [engine.read_cache(*span) for span in spans])  # type: ignore[misc]
            rows |= {span[0]: row for span, row in zip(spans, found) if row is not None}
            self._post(engine.release, list(rows))
            if spans := [span for span in spans if span[0] not in rows]:
                engine.run_until(lambda first=spans[0][0]: first.is_finished)  # type: ignore[misc]
                if spans[0][0].error is not None:
                    raise spans[0][0].error
        engine.join_streams()
        cached = [tree_map(self._own, rows.pop(request)) for request in self.requests]
        count = self.prompt.shape[1] + len(self.columns) - 1 - known
        caches.extend(self.call.cache, self.served.interface, cached, count)
        caches.copy_source(self.call.cache, self._read)

    def result(self) -> Any:
        call = self.call
        if call.wants_cache:
            self._extend_cache()
        new = torch.tensor(self.columns, device=call.prompt.device).T
        tokens = torch.cat([call.prompt, new], 1)
        for criterion in call.criteria:  # It warns of a text that is too long for the model.
            if type(criterion) is MaxLengthCriteria:
                criterion(tokens[:, : call.max_length - 1], None)
        if call.streamer is not None:
            call.streamer.end()
        if call.config.return_dict_in_generate:
            has_encoder = self.served.interface.cache.cross
            output = GenerateEncoderDecoderOutput if has_encoder else GenerateDecoderOnlyOutput
            cache = call.cache if call.wants_cache else None
            return output(sequences=tokens, **self.kept, **{compat.CACHE: cache})
        return tokens
