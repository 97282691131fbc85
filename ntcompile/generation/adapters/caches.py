"""Copy a transformers cache into requests, and extend it with what they have cached."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, StaticCache, cache_utils

from ntcompile._compat.recurrent import Slots, holds_no_keys
from ntcompile.errors import require_support
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.cache.pools import Cached
from ntcompile.generation.request import Request

_FULL = cache_utils.DynamicLayer, cache_utils.StaticLayer
_SLIDING = cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer


def window_of(layer: Any) -> int | None:
    """The most tokens that a layer shows a query, if it drops older ones."""
    return layer.get_max_length() if type(layer) in _SLIDING else None


def attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if not holds_no_keys(layer)]


def require_plain_cache(cache: Any) -> None:
    is_plain = type(cache) in (DynamicCache, StaticCache) and not cache.offloading
    require_support(is_plain, "the model's cache is of another kind")
    others = set(map(type, attention_layers(cache))) - {*_FULL, *_SLIDING}
    names = ", ".join(sorted(kind.__name__ for kind in others))
    require_support(not others, f"the cache holds more than keys, values and states: {names}")


def holds_only(cache: Any, interface: CausalLM, length: int) -> bool:
    """Whether it holds `length` tokens, in the layers that the probe saw filled and in no other."""
    lengths = [int(layer.get_seq_length()) for layer in attention_layers(cache)]
    count = len(interface.cache.layers)
    has_states = all(
        Slots.of(cache.layers[place]) == slots for place, slots in interface.state_layers
    )
    return has_states and lengths[:count] == [length] * count and not any(lengths[count:])


def require_fitting_cache(
    cache: Any, model: Any, interface: CausalLM, rows: int, length: int
) -> None:
    """It must act as the model's own would, for `rows` texts of `length` cached tokens."""
    require_plain_cache(cache)
    places = [place for place, layer in enumerate(cache.layers) if holds_no_keys(layer)]
    is_alike = places == [place for place, _ in interface.state_layers]
    require_support(is_alike, "its cache has other kinds of layer than the model")
    cached, layers = int(cache.get_seq_length()), attention_layers(cache)
    count = len(interface.cache.layers)
    has_all = len(layers) >= count or not (cached or cache.layer_class_to_replicate is None)
    require_support(has_all, "its cache has too few layers")
    for place, slots in interface.state_layers:
        found = Slots.of(cache.layers[place])
        is_alike = found == slots if cached else not any(found.has_previous_state)
        require_support(is_alike, "its cache has states that are not those of its tokens")
    for layer, own in zip(layers[:count], attention_layers(DynamicCache(config=model.config))):
        if type(layer) is cache_utils.StaticLayer:
            require_support(length <= layer.max_cache_len, "it may outgrow its static cache")
        is_wide = (window_of(layer) or length) >= min(window_of(own) or length, length)
        require_support(is_wide, "its cache has a narrower window than the model")
        if cached:
            is_alike = int(layer.get_seq_length()) == cached and len(layer.keys) == rows
            require_support(
                is_alike, "its cache has another batch size, or layers of several lengths"
            )


def give_past(request: Request, cache: Any, interface: CausalLM, row: int, padding: int) -> None:
    """Views of what a row has cached, without the first `padding` tokens."""
    length = int(cache.get_seq_length())
    if length > padding:
        request.past = [
            tuple(x[row, :, :length][:, padding - length :] for x in (layer.keys, layer.values))
            for layer in attention_layers(cache)[: len(interface.cache.layers)]
        ]
        request.past_states = [state[row] for state in interface.states_in(cache)]
        request.past_length = length - padding


def extend(cache: Any, interface: CausalLM, rows: Sequence[Cached], count: int) -> None:
    """By `count` tokens. A row that has fewer was padded on the left, and gets zeros there."""
    length, taken = int(cache.get_seq_length()) + count, dict(interface.state_layers)
    places = (place for place in itertools.count() if place not in taken)
    for index, layer in enumerate(zip(*(row.layers for row in rows))):
        pair = []
        for parts in zip(*layer):
            whole = parts[0].new_zeros(len(parts), len(parts[0]), count, parts[0].shape[2])
            for line, part in zip(whole, parts):
                line[:, count - part.shape[1] :] = part
            pair.append(whole)
        cache.update(*pair, next(places))
        for row in rows:  # Or the text would be held three times.
            row.layers[index] = []
    for place, slots, states in interface.share_out(list(zip(*(row.states for row in rows)))):
        slots.write(cache.layers[place], list(map(torch.stack, states)), length)
