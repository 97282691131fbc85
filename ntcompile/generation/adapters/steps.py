"""The inputs that transformers' own loop gives a model, for the models that it gives usual ones."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ntcompile._compat import transformers as compat
from ntcompile.errors import require_support


def step_inputs(
    model: Any, ids: Tensor, mask: Tensor, positions: Tensor, count: int, cache: Any, **source: Any
) -> dict[str, Any]:
    """The model's own inputs for the last `count` of `ids`, if they are the usual ones."""
    tokens_name, mask_name = (
        compat.decoder_name(model, n) for n in ("input_ids", "attention_mask")
    )
    given = {mask_name: mask, "use_cache": True, compat.cache_keyword(model): cache, **source}
    expected = {tokens_name: ids[:, -count:], mask_name: mask, **source}
    expected[compat.cache_parameter(model)] = cache
    if "position_ids" in inspect.signature(model.forward).parameters and not source:
        given["position_ids"], expected["position_ids"] = positions, positions[:, -count:]
    given |= {"next_sequence_length": count, "is_first_iteration": count == ids.shape[1]}
    try:
        inputs = model.prepare_inputs_for_generation(ids, **given)
    except (TypeError, KeyError, AttributeError):  # It wants arguments that only it knows.
        inputs = {}
    if "decoder_position_ids" in inputs:  # A decoder is given none, and may count its mask.
        expected["decoder_position_ids"] = positions[:, -count:]
    if count == 1 and inputs.get(mask_name) is None:  # A recurrent model needs none.
        del expected[mask_name]
    rest = (v for k, v in inputs.items() if k not in (*expected, "use_cache", "logits_to_keep"))
    is_usual = all(not isinstance(v, Tensor) and v in (None, False, {}) for v in rest)
    for name, value in expected.items():
        found = inputs.get(name)
        is_usual &= found is value or (isinstance(found, Tensor) and torch.equal(found, value))
    require_support(is_usual, "the model prepares each step in its own way")
    return inputs


class _CacheOfLength(DynamicCache):
    def __init__(self, config: Any, length: int) -> None:
        super().__init__(config=config)
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


def require_usual_steps(model: Any, cached: int, length: int) -> None:
    """Some models change their steps as a text grows from `cached` tokens to `length`."""
    if compat.prepares_its_own_inputs(model) and not model.config.is_encoder_decoder:
        ones = torch.ones((), dtype=torch.int64, device=model.device).expand(1, max(length - 1, 2))
        step_inputs(model, ones, ones, ones, 1, _CacheOfLength(model.config, cached))
