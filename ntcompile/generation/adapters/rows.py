"""The requests for the rows of a prepared call."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from ntcompile._compat import transformers as compat
from ntcompile.errors import require_support
from ntcompile.generation import ranks
from ntcompile.generation.adapters import caches
from ntcompile.generation.adapters.calls import Call
from ntcompile.generation.adapters.models import Served
from ntcompile.generation.adapters.processors import read_sampling, without_first_token_bans
from ntcompile.generation.adapters.prompts import request_for, require_known_tokens, stretch_for
from ntcompile.generation.adapters.steps import require_usual_steps
from ntcompile.generation.request import Request


def _of_one_axis(positions: Any, mask: Any, is_read: bool) -> Any:
    """Images have several axes. In text they agree, but for a first that only counts the tokens."""
    used = positions[-3:, :, -1:] if is_read else positions
    is_alike = used == used[:1]
    if mask is not None and mask.shape == used.shape[1:]:
        is_alike |= mask == 0
    require_support(is_alike.all(), "its positions differ between their axes")
    return positions[-1]


def _matrix(call: Call, name: str, tensor: Any) -> Any:
    if tensor is None:
        return None
    is_matrix = isinstance(tensor, torch.Tensor) and tensor.ndim == 2
    require_support(is_matrix and len(tensor) in (1, len(call.prompt)), f"its {name} is no matrix")
    is_whole = tensor.shape[1] == call.prompt.shape[1]
    require_support(is_whole, "its prompt leaves out the tokens that are cached")
    tensor = tensor.cpu()
    require_support((tensor == tensor.long()).all(), f"its {name} has fractions")
    return np.broadcast_to(tensor.long().numpy(), call.prompt.shape)


def _mask_and_positions(served: Served, call: Call, is_read: bool) -> tuple[np.ndarray, Any]:
    width, interface = call.prompt.shape[1], served.interface
    is_whole = compat.dropped_mask_length(call.config) in (None, width)
    require_support(is_whole, "its prompt leaves out the tokens that are cached")
    names = (compat.decoder_name(served.model, n) for n in ("attention_mask", "position_ids"))
    mask, positions = map(call.model_inputs.get, names)
    if interface.position_offset is None:
        positions = None
    if getattr(positions, "ndim", 0) == 3:
        require_support(compat.has_position_axes(served.model), "its position_ids is no matrix")
        positions = _of_one_axis(positions, mask, is_read)
    mask = _matrix(call, "attention_mask", mask)
    positions = _matrix(call, "position_ids", positions)
    if mask is None:
        mask = np.ones(call.prompt.shape, np.int64)
    require_support(
        ((mask == 0) | (mask == 1)).all(), "its attention_mask is not of zeros and ones"
    )
    require_support(mask.any(1).all(), "a row of its prompt is all padding")
    counts_its_mask = interface.takes_positions and interface.cache.cross
    if counts_its_mask:
        positions = (mask.cumsum(1) - 1) * mask
    has_window = any(map(caches.window_of, caches.attention_layers(call.cache)))
    has_window = has_window or any(interface.cache.windows)
    has_states = bool(interface.cache.states)
    require_support(
        mask[:, -1].all() or not (has_window or has_states or counts_its_mask),
        "it is padded on the right",
    )
    # A recurrent layer ignores the mask in a step of one token.
    is_cut = has_states and call.config.prefill_chunk_size
    require_support(mask.all() or not is_cut, "it is padded, and sets `prefill_chunk_size`")

    new = call.max_length - width
    require_support(new > 0, "it leaves no room for a token")
    longest = call.max_length
    if positions is not None:
        require_support(interface.takes_positions, "it passes the model position_ids")
        require_support(0 <= positions.min() <= positions.max() < 1 << 30, "its positions are odd")
        # The model never reads the last new token.
        longest = max(longest, positions.max() + 1, positions[:, -1].max() + new)
    require_support(longest <= interface.max_length, "it may outgrow the model's positions")
    require_usual_steps(
        served.model,
        interface.position_offset,
        caches.length_of(call.cache) if call.owns_cache else width,
        call.max_length,
    )
    return mask, positions


def requests_of(
    served: Served, call: Call, prompt: np.ndarray, needs_logits: bool, is_read: bool
) -> list[Request]:
    """They keep their logits if the host must choose the tokens. Each then asks for one.

    With `is_read`, transformers will read the prompt.
    """
    require_support(
        prompt.ndim == 2 and prompt.dtype.kind == "i", "its prompt is no matrix of tokens"
    )
    if not prompt.size:
        raise ValueError("the prompt is empty")
    require_known_tokens(prompt, served.num_embeddings, "the prompt")
    (rows, width), interface = prompt.shape, served.interface
    adapters = served.adapters_for(call.adapter_names, rows)
    is_ours = call.adapter_names is None or not is_read
    require_support(is_ours, "it passes adapter_names, and transformers reads its prompt")
    if call.owns_cache:
        caches.require_fitting_cache(call.cache, served.model, interface, rows, call.max_length - 1)
    cached = caches.length_of(call.cache)
    require_support(cached < width, "its whole prompt is cached")
    mask, positions = _mask_and_positions(served, call, is_read)

    length = width if positions is None else int(positions.max()) + 1
    if stretch := stretch_for(interface, length, call.max_length - width):
        ends_there = positions is None or positions[:, -1].max() == positions.max()
        is_plain = ends_there and not call.config.prefill_chunk_size
        require_support(
            is_plain, "its RoPE depends on the length, which its steps do not raise by one"
        )
    # Without a cache, transformers reads the whole text again for each token.
    is_alike = call.config.use_cache or (interface.is_cache_optional and not stretch)
    require_support(is_alike, "it turns the cache off, which changes this model's results")

    # The host chooses the first token after a prompt that transformers has read.
    processors = without_first_token_bans(call.processors, width) if is_read else call.processors
    sampling = None if needs_logits else read_sampling(processors, call.config.do_sample)
    sampling = None if ranks.anywhere(sampling is None) else sampling
    new_tokens, ends = 1 if sampling is None else call.max_length - width, call.ends
    requests = []
    for row in range(rows):
        own_positions = None if positions is None else positions[row]
        request = request_for(interface, prompt[row], mask[row], own_positions, new_tokens)
        padding = width - request.prompt_length
        request.max_chunk = call.config.prefill_chunk_size or request.max_chunk
        request.keeps_logits, request.stretch = sampling is None, stretch
        request.adapter = adapters[row]
        caches.give_past(request, call.cache, interface, row, padding, cached)
        if sampling is not None:
            request.ends = ends
            request.sampling = dataclasses.replace(
                sampling,
                penalised=prompt[row].tolist() if sampling.penalty != 1 else (),
                min_length=min(sampling.min_length, call.max_length) - padding,
            )
        requests.append(request)
    return requests


def seed(requests: list[Request], device: torch.device) -> None:
    """From the generator that transformers would sample with.

    This comes last, so that a call that is handed over has drawn nothing.
    """
    if sampled := [request for request in requests if request.sampling.temperature]:
        seeds = ranks.first(torch.randint(1 << 62, (len(sampled),), device=device).tolist())
        for request, number in zip(sampled, seeds):
            request.sampling = dataclasses.replace(request.sampling, seed=number)
