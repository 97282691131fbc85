"""The inputs that transformers' own loop gives a model, for the models that it gives usual ones."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutput

from ntcompile._compat import transformers as compat
from ntcompile.errors import require_support


@dataclasses.dataclass
class _EncoderOutput(BaseModelOutput):
    """Some models read these as well."""

    attention_mask: Tensor | None = None
    router_logits: None = None


def source_inputs(states: Tensor, mask: Tensor | None, is_encoded: bool) -> dict[str, Any]:
    """An encoder that shortens its input gives the mask of its output itself."""
    own, given = (mask, None) if is_encoded else (None, mask)
    output = _EncoderOutput(last_hidden_state=states, attention_mask=own)  # type: ignore[arg-type]
    return {"encoder_outputs": output, "attention_mask": given}


def _prepared(model: Any, ids: Tensor, count: int, cache: Any, **given: Any) -> dict[str, Any]:
    given |= {"use_cache": True, compat.cache_keyword(model): cache}
    given |= {"next_sequence_length": count, "is_first_iteration": count == ids.shape[1]}
    try:
        return model.prepare_inputs_for_generation(ids, **given)
    except (TypeError, KeyError, AttributeError):  # It wants arguments that only it knows.
        return {}


def _is_given_positions(model: Any) -> bool:
    takes_them = "position_ids" in inspect.signature(model.forward).parameters
    return takes_them and not model.config.is_encoder_decoder


def position_offset(model: Any) -> int | None:
    """What the model's steps add to the positions that it is given. None if they drop them."""
    if not (_is_given_positions(model) and compat.prepares_its_own_inputs(model)):
        return 0
    ones = torch.ones(1, 1, dtype=torch.int64, device=model.device)
    cache = DynamicCache(config=model.config)
    inputs = _prepared(model, ones, 1, cache, attention_mask=ones, position_ids=ones - 1)
    return None if inputs.get("position_ids") is None else int(inputs["position_ids"].max())


def step_inputs(
    model: Any,
    offset: int | None,
    ids: Tensor,
    mask: Tensor,
    positions: Tensor,
    count: int,
    cache: Any,
    **source: Any,
) -> dict[str, Any]:
    """The model's own inputs for the last `count` of `ids`, if they are the usual ones.

    `offset` is its `position_offset`.
    """
    tokens_name, mask_name = (
        compat.decoder_name(model, n) for n in ("input_ids", "attention_mask")
    )
    source = {name: value for name, value in source.items() if value is not None}
    given = {mask_name: mask, **source}
    expected = {tokens_name: ids[:, -count:], mask_name: mask, **source}
    expected[compat.cache_parameter(model)] = cache
    if _is_given_positions(model):
        given["position_ids"] = positions
        if offset is not None:
            expected["position_ids"] = positions[:, -count:] + offset
    inputs = _prepared(model, ids, count, cache, **given)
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


def require_usual_steps(model: Any, offset: int | None, cached: int, length: int) -> None:
    """Some models change their steps as a text grows from `cached` tokens to `length`."""
    if compat.prepares_its_own_inputs(model) and not model.config.is_encoder_decoder:
        ones = torch.ones((), dtype=torch.int64, device=model.device).expand(1, max(length - 1, 2))
        step_inputs(model, offset, ones, ones, ones, 1, _CacheOfLength(model.config, cached))
