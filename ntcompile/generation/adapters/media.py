"""A prompt with other inputs, such as images. transformers reads it, and the engine goes on.

That is right only if the later steps are those of plain text, which is checked on the model.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat import transformers as compat
from ntcompile.errors import require_support
from ntcompile.generation.adapters import caches
from ntcompile.generation.adapters.calls import Call
from ntcompile.generation.adapters.far_query import is_same
from ntcompile.generation.adapters.models import Served
from ntcompile.generation.adapters.probe import holds

_PLAIN = {"input_ids", "attention_mask", "position_ids", "logits_to_keep", "use_cache"}
_PLAIN |= {"decoder_input_ids", "decoder_attention_mask", "encoder_outputs", *compat.CACHE_NAMES}


def _is_integers(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def _is_absent(value: Any) -> bool:
    return value is None or (type(value) is dict and all(v is None for v in value.values()))


def _others(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in inputs.items() if name not in _PLAIN and not _is_absent(v)}


def _ignores_zeros(served: Served, name: str) -> bool:
    ids = torch.arange(8, device=served.device)[None] % served.num_embeddings
    plain, marked = (
        served.model(input_ids=ids, use_cache=False, return_dict=True, **more).logits
        for more in ({}, {name: torch.zeros_like(ids)})
    )
    return is_same(marked[0], plain[0])


@torch.no_grad()
def inputs_of(served: Served, call: Call) -> list[str]:
    """Their names. A processor marks plain text with zeros, which most models do without."""
    # The engine always has a mask. A decoder gets none, and newer versions drop one of all ones.
    mask = call.model_inputs.get(compat.decoder_name(served.model, "attention_mask"))
    is_alike = mask is not None or served.interface.is_mask_optional
    require_support(is_alike, "it has no attention mask, which changes this model's results")
    others = _others(call.model_inputs)
    names = [
        name
        for name, value in others.items()
        if not (_is_integers(value) and value.shape == call.prompt.shape and not value.any())
        or not served.holds(("ignores zeros", name), lambda n=name: _ignores_zeros(served, n))  # type: ignore[misc]
    ]
    if names:
        reason = f"it passes the model {', '.join(names)}"
        require_support(not caches.length_of(call.cache), f"{reason}, and a cache that is in use")
        require_support(call.config.use_cache, f"{reason}, with no cache")
        require_support(not call.config.prefill_chunk_size, f"{reason}, in chunks")
        is_plain = holds(_later_steps_get_no_features, served, call)
        require_support(is_plain, f"{reason}, at every step")
    return names


def _second_step(served: Served, call: Call, cache: Any) -> dict[str, Any]:
    """The model's inputs, if the first new token were the prompt's first."""
    ids = torch.cat([call.prompt, call.prompt[:, :1]], 1)
    inputs = call.model_inputs | {compat.cache_keyword(served.model): cache}
    return compat.next_inputs(served.model, ids, inputs)


def _later_steps_get_no_features(served: Served, call: Call) -> bool:
    """Labels, such as an image's grid, are tried later. A faint feature might pass for rounding."""
    later = _others(_second_step(served, call, caches.new_cache(served.model)))
    if served.interface.cache.cross:
        return not later
    return all(value is False or _is_integers(value) for value in later.values())


def _second_steps_agree(served: Served, call: Call, cache: Any) -> bool:
    inputs = _second_step(served, call, copy.deepcopy(cache))
    model = served.interface.new_overlay().applied_to(served.model)
    theirs = model(**inputs, return_dict=True).logits
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 3:
        positions = positions[-1]
    plain: Any = inputs["input_ids"], positions, inputs.get("attention_mask"), copy.deepcopy(cache)
    return is_same(served.interface.logits(model, *plain)[:, -1], theirs[:, -1])


def goes_on_as_text(served: Served, call: Call, names: list[str], cache: Any) -> bool:
    """`cache` holds the prompt."""
    if served.interface.cache.cross:  # Its later steps get none of them.
        return True
    positions = call.model_inputs.get("position_ids")
    last = () if positions is None else positions[..., 0, -1].flatten().tolist()
    key = "goes on as text", *names, len(set(last))
    return served.holds(key, lambda: _second_steps_agree(served, call, cache))
