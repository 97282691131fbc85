"""Read transformers' logits processors as settings of the sampling kernel."""

from __future__ import annotations

import math
from typing import Any

import transformers

from ntcompile.generation.request import Sampling

# In the order in which the kernel applies them.
_KNOWN = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.LogitNormalization,
)
# Beyond this factor, it or its reciprocal is no normal float32.
_EXTREME = 1e30


def without_first_token_bans(processors: list[Any], width: int) -> list[Any]:
    """Those that still act once a token has followed a prompt of `width`."""
    kind = transformers.SuppressTokensAtBeginLogitsProcessor
    return [p for p in processors if type(p) is not kind or p.begin_index > width]


def read_sampling(processors: list[Any], samples: bool) -> Sampling | None:
    """None if the processors ask for more, or for another order. The host then runs them."""
    remaining = iter(_KNOWN)
    settings: dict[str, Any] = {"temperature": 1.0}
    for processor in processors:
        # A ban may come anywhere before the tokens are cut.
        if type(processor) is transformers.SuppressTokensLogitsProcessor and not (
            settings.keys() & {"top_k", "top_p", "min_p"}
        ):
            tokens = processor.suppress_tokens.flatten().tolist()
            settings["suppressed"] = (*settings.get("suppressed", ()), *tokens)
            continue
        if type(processor) not in remaining:
            return None
        fields = vars(processor)
        is_plain = fields.get("filter_value", -math.inf) == -math.inf
        is_plain &= fields.get("min_tokens_to_keep", 1) == 1
        if not is_plain or fields.get("prompt_ignore_length") is not None:
            return None
        names = fields.keys() & {"penalty", "temperature", "top_k", "top_p", "min_p"}
        settings |= {name: fields[name] for name in names}
        if (ends := fields.get("eos_token_id")) is not None:
            banned = tuple(ends.flatten().tolist())
            if ends.is_floating_point() or settings.setdefault("banned", banned) != banned:
                return None
            least = fields.get("min_length", fields.get("min_new_tokens"))
            least += fields.get("prompt_length_to_skip", 0)
            settings["min_length"] = max(settings.get("min_length", 0), least)
    if not all(1 / _EXTREME < settings.get(n, 1) < _EXTREME for n in ("penalty", "temperature")):
        return None
    if not samples and settings.keys() & {"top_p"}:  # Among tied scores it may cut the first.
        return None
    if not samples:
        settings["temperature"] = 0.0
    return Sampling(**settings)
