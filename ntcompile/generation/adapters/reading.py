"""Have transformers read a prompt that the engine cannot. The engine goes on from its cache.

That is a prompt with images, one that follows an encoder, and any prompt of a model whose steps of
several tokens are wrong on our cache.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat import transformers as compat
from ntcompile.errors import require_support
from ntcompile.generation.adapters import caches, media
from ntcompile.generation.adapters.calls import Call
from ntcompile.generation.adapters.far_query import is_same
from ntcompile.generation.adapters.interface import EncoderDecoder
from ntcompile.generation.adapters.models import Served
from ntcompile.generation.request import Request


def _source_mask(served: Served, interface: EncoderDecoder, call: Call) -> Tensor | None:
    """Which of the encoder's outputs each row attends to, on the host. None stands for all."""
    require_support(not caches.cuts_the_source(call.cache), "its cache cuts the encoder's output")
    output, mask = call.model_inputs["encoder_outputs"], call.model_inputs.get("attention_mask")
    if interface.ignores_source_mask:
        mask = getattr(output, "attention_mask", None) if interface.masks_sources else None
    states, *others = (part for part in output[:] if part is not mask)
    masks = [x for x in others if isinstance(x, Tensor) and not x.is_floating_point()]
    require_support(all(mask.all() for mask in masks), "its encoder gives a mask of its own")
    if mask is None:
        return None
    mask = mask.cpu() != 0
    if interface.masks_sources:
        is_plain = mask.shape == states.shape[:2] and bool(mask.any(1).all())
    else:
        is_plain = bool(mask.all()) and _needs_no_mask(served, call)
    require_support(is_plain, "the model hides the padding of its input in its own way")
    return None if mask.all() else mask


def _needs_no_mask(served: Served, call: Call) -> bool:
    """A model that shortens a mask of ones to its encoder's output might hide the last of it."""
    unmasked = dataclasses.replace(call, model_inputs=call.model_inputs | {"attention_mask": None})
    logits = [_prefill(served, own, caches.new_cache(served.model), 0) for own in (call, unmasked)]
    return is_same(*logits)


def _prefill(served: Served, call: Call, cache: Any, length: int) -> Tensor:
    frequencies = served.interface.new_overlay()
    frequencies.stretch_to(served.model, length)
    inputs = call.model_inputs | {compat.cache_keyword(served.model): cache, "use_cache": True}
    model = frequencies.applied_to(served.model)
    return compat.prefill(model, call.prompt, call.config, inputs).logits[:, -1]


@torch.no_grad()
def read_prompt(served: Served, call: Call, requests: Sequence[Request], names: list[str]) -> Any:
    """Give the requests their pasts and their first logits. Returns the cache that holds those.

    `names` are the call's other inputs. The caller's own cache stays as it is.
    """
    interface, width = served.interface, call.prompt.shape[1]
    mask = _source_mask(served, interface, call) if isinstance(interface, EncoderDecoder) else None
    cache = caches.new_cache(served.model)
    if requests[0].past.states or caches.length_of(call.cache):
        is_dynamic = type(caches.of_text(call.cache)) is type(caches.of_text(cache))
        require_support(is_dynamic, "it continues from a static cache")
        cache = copy.deepcopy(call.cache)
    logits = _prefill(served, call, cache, requests[0].rope_length(0)).to(torch.float32, copy=True)
    reason = f"it passes the model {', '.join(names) or 'a prompt'}, which"
    if names:
        tensors = (state.tensors for state in (served.state, served.state_now()))
        before, after = (list(map(id, own)) for own in tensors)
        require_support(before == after, f"{reason} the model keeps for itself")
    is_usual = caches.holds_only(cache, interface, width)
    require_support(is_usual, f"{reason} the model caches in its own way")
    if names:
        is_plain = media.goes_on_as_text(served, call, names, cache)
        require_support(is_plain, f"{reason} changes its later steps")
    for row, request in enumerate(requests):
        caches.give_past(request, cache, interface, row, width - request.prompt_length, width)
        request.logits = logits[row]
        if mask is not None:
            visible = mask[row].nonzero()[:, 0].to(served.device)
            cross = [[part[:, visible] for part in layer] for layer in request.past.cross]
            request.past = request.past._replace(cross=cross)
    return cache
