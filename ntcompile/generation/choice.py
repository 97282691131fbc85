"""Choose the next token on the device, in steps that a CUDA graph can hold."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import torch
import transformers
from torch import Tensor

from ntcompile.generation.buffers import Buffers

# Tokens that tie with the k-th are kept, as in transformers, if they are within k plus this of it.
_TIES = 64


@dataclasses.dataclass
class Settings:
    """What transformers' own processors ask for. Each default changes nothing."""

    samples: bool
    penalty: float = 1.0
    # How many tokens at the start of the prompt, or of each of its rows, are not penalised.
    unpenalised: int | Tensor = 0
    min_length: int = 0
    banned_until_then: Tensor | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0


# In the order in which they are applied here.
_PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.LogitNormalization,
)


def read_settings(processors: list[Any], samples: bool, prompt_length: int) -> Settings | None:
    """None if the processors ask for more, or for another order."""
    remaining, settings = iter(_PROCESSORS), Settings(samples)
    for processor in processors:
        fields = vars(processor) if type(processor) in remaining else None
        if fields is None:
            return None
        if (ignored := fields.get("prompt_ignore_length")) is not None:
            if torch.as_tensor(ignored).max() > prompt_length:
                return None
            settings.unpenalised = ignored
        if (fields.get("filter_value", -math.inf), fields.get("min_tokens_to_keep", 1)) != (
            -math.inf,
            1,
        ):
            return None
        for name in fields.keys() & {"penalty", "temperature", "top_k", "top_p", "min_p"}:
            setattr(settings, name, fields[name])
        if (ends := fields.get("eos_token_id")) is not None:
            earlier = settings.banned_until_then
            if earlier is not None and earlier is not ends:
                return None
            least = fields.get("min_length", fields.get("min_new_tokens"))
            least += fields.get("prompt_length_to_skip", 0)
            settings.min_length, settings.banned_until_then = max(settings.min_length, least), ends
    return settings


class Chooser:
    """The state of the choice for one batch size. Numbers are tensors, to share graphs."""

    def __init__(self, batch: int, vocabulary: int, device: torch.device) -> None:
        def flags(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.bool, device=device)

        # One more column takes the prompt's tokens that do not count.
        self.seen, self.finished = flags(batch, vocabulary + 1), flags(batch, 1)
        self.banned, self.is_end = flags(vocabulary), flags(vocabulary)
        self.pad = torch.zeros(1, dtype=torch.int64, device=device)
        self.numbers = torch.zeros(4, dtype=torch.float32, device=device)
        self.logits = torch.zeros(batch, vocabulary, dtype=torch.float32, device=device)
        self.settings: Settings | None = None
        self.pads = False

    def begin(
        self, settings: Settings | None, prompt: Tensor, ends: set[int], pad: Tensor | None
    ) -> None:
        """Without `settings` the host chooses. With `pad`, it follows a row's end."""
        self.settings, self.pads = settings, pad is not None and len(prompt) > 1
        if self.pads:
            assert pad is not None
            self.finished.zero_()
            self.pad.copy_(pad)
            self._mark(self.is_end, list(ends))
        if settings is None:
            return
        if settings.samples or settings.penalty != 1:
            top_p = max(settings.top_p, 1e-30)  # The likeliest token always stays.
            numbers = settings.penalty, settings.temperature, top_p, settings.min_p
            self.numbers.copy_(torch.tensor(numbers, dtype=torch.float32), non_blocking=True)
        if settings.penalty != 1:
            self._mark_seen(prompt.to(self.seen.device, torch.int64), settings.unpenalised)
        if settings.banned_until_then is not None:
            self._mark(self.banned, settings.banned_until_then.tolist())

    def _mark_seen(self, prompt: Tensor, unpenalised: int | Tensor) -> None:
        starts = torch.as_tensor(unpenalised, device=prompt.device).view(-1, 1)
        counts = torch.arange(prompt.shape[1], device=prompt.device) >= starts
        spare = self.seen.shape[1] - 1
        self.seen.zero_().scatter_(1, prompt.clamp(max=spare).where(counts, spare), True)

    @staticmethod
    def _mark(flags: Tensor, tokens: list[int]) -> None:
        flags.zero_()
        for token in tokens:
            if 0 <= token < len(flags):
                flags[token].fill_(True)

    def reach(self, length: int) -> None:
        """The next token will follow `length` others."""
        settings = self.settings
        if settings is not None and 0 < settings.min_length <= length:
            self.banned.zero_()
            settings.min_length = 0

    @property
    def form(self) -> Hashable:
        """All that decides which kernels `choose` launches."""
        if (s := self.settings) is None:
            return self, None
        switches = s.penalty != 1, s.banned_until_then is None, s.top_p < 1, s.min_p > 0
        return self, self.pads, s.samples, s.top_k, switches

    def choose(self, logits: Tensor, buffers: Buffers) -> None:
        """Write the token that follows the cached ones, or keep the logits for the host."""
        if (settings := self.settings) is None:
            self.logits.copy_(logits)
            return
        scores, penalty = logits, self.numbers[0]
        if settings.penalty != 1:
            scores = scores.float()
            scores = (
                (scores * penalty)
                .where(scores < 0, scores / penalty)
                .where(self.seen[:, :-1], scores)
            )
        if settings.banned_until_then is not None:
            scores = scores.masked_fill_(self.banned, -math.inf)
        token = self._sample(scores, settings) if settings.samples else scores.argmax(-1, True)
        self.record(token, buffers)

    def record(self, token: Tensor, buffers: Buffers) -> None:
        if self.pads:
            token = self.pad.where(self.finished, token)
            self.finished |= self.is_end[token.clamp(0, len(self.is_end) - 1)]
        if self.settings is not None and self.settings.penalty != 1:
            self.seen.scatter_(1, token.clamp(0, len(self.is_end)), True)
        buffers.tokens.index_copy_(1, buffers.length[None], token)

    def _sample(self, scores: Tensor, settings: Settings) -> Tensor:
        _, temperature, top_p, min_p = self.numbers
        tokens, vocabulary = None, scores.shape[1]
        if settings.top_k is not None and settings.top_k < vocabulary:
            scores, tokens = scores.topk(min(2 * settings.top_k + _TIES, vocabulary))
            scores = scores.masked_fill_(scores < scores[:, settings.top_k - 1, None], -math.inf)
        elif settings.top_p < 1:
            scores, tokens = scores.sort(descending=True)
        shares = (scores / temperature[None]).softmax(-1)  # That division widens to float32.
        if settings.top_p < 1:
            shares = shares.masked_fill_(shares.cumsum(-1) - shares >= top_p, 0)
        if settings.min_p > 0:
            shares = shares.masked_fill_(shares < min_p * shares.amax(-1, True), 0)
        choice = shares.multinomial(1)
        return choice if tokens is None else tokens.gather(1, choice)
