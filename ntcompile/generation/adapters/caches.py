"""Copy a transformers cache into requests, and extend it with what they have cached."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, StaticCache, cache_utils

from ntcompile._compat.recurrent import Slots, has_slots, holds_no_keys, is_plain_layer
from ntcompile.errors import require_support
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.cache.spec import CacheSpec, Heads, PagedKV, State
from ntcompile.generation.request import Cached, Request


def new_cache(model: Any) -> Any:
    """The one that `generate` makes. No window applies to an encoder's output."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return EncoderDecoderCache(DynamicCache(config=config), DynamicCache())
    return DynamicCache(config=config)


def of_text(cache: Any) -> Any:
    """Without the part for an encoder's output."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def window_of(layer: Any) -> int | None:
    """The most tokens that a layer shows a query, if it drops older ones."""
    if not getattr(layer, "is_sliding", False):
        return None
    return getattr(layer, "sliding_window", None) or layer.max_cache_len


def attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in of_text(cache).layers if not holds_no_keys(layer)]


def _cross_layers(cache: Any) -> list[Any]:
    layers = cache.cross_attention_cache.layers if type(cache) is EncoderDecoderCache else ()
    return [layer for layer in layers if layer.get_seq_length()]


def cuts_the_source(cache: Any) -> bool:
    is_split = type(cache) is EncoderDecoderCache
    return is_split and any(map(window_of, cache.cross_attention_cache.layers))


def length_of(cache: Any) -> int:
    """In some versions, a cache of states alone does not count its tokens."""
    can_count = any(hasattr(layer, "get_seq_length") for layer in of_text(cache).layers)
    return int(cache.get_seq_length()) if can_count else 0


def _parts(layer: Any) -> list[Tensor]:
    """Each as [rows, heads, tokens, size]."""
    indexer = getattr(layer, "indexer_keys", None)
    return [layer.keys, layer.values, *([] if indexer is None else [indexer[:, None]])]


def _slots(cache: Any) -> tuple[tuple[int, Slots], ...]:
    layers = enumerate(of_text(cache).layers)
    return tuple((place, Slots.of(layer)) for place, layer in layers if has_slots(layer))


def require_plain_cache(cache: Any) -> None:
    cache = of_text(cache)
    is_plain = type(cache) in (DynamicCache, StaticCache) and not cache.offloading
    require_support(is_plain, "the model's cache is of another kind")
    others = {type(layer).__name__ for layer in cache.layers if not is_plain_layer(layer)}
    names = ", ".join(sorted(others))
    require_support(not others, f"the cache holds more than keys, values and states: {names}")


def spec_of(
    cache: Any, rows: int, length: int, source_length: int
) -> tuple[CacheSpec, tuple[tuple[int, Slots], ...]]:
    """What a model has put in a cache, given these sizes, and which layers have its states."""
    attention, cross, slots = attention_layers(cache), _cross_layers(cache), _slots(cache)
    layers = [layer for layer in attention if layer.is_initialized]
    states = [s for place, own in slots for s in own.read(of_text(cache).layers[place])]
    parts = [part for layer in layers + cross for part in _parts(layer)]
    is_usual = bool(layers or states) and layers == attention[: len(layers)]
    is_usual &= all(len(tensor) == rows for tensor in states + parts)
    is_usual &= all(part.ndim == 4 for part in parts)
    is_usual &= all(layer.get_seq_length() == length for layer in layers)
    is_usual &= all(layer.get_seq_length() == source_length for layer in cross)
    require_support(is_usual, "the model fills its cache in its own way")

    def paged(layer: Any) -> PagedKV:
        heads = (Heads(part.shape[1], part.shape[3], part.dtype) for part in _parts(layer))
        return PagedKV(tuple(heads), window_of(layer))

    shapes = (State(tuple(state.shape[1:]), state.dtype) for state in states)
    return CacheSpec(tuple(map(paged, layers)), tuple(shapes), tuple(map(paged, cross))), slots


def holds_only(cache: Any, interface: CausalLM, length: int) -> bool:
    """Whether it holds `length` tokens, in the layers that the probe saw filled and in no other."""
    lengths = [int(layer.get_seq_length()) for layer in attention_layers(cache)]
    count = len(interface.cache.layers)
    has_rest = _slots(cache) == interface.state_layers
    has_rest &= len(_cross_layers(cache)) == len(interface.cache.cross)
    return has_rest and lengths[:count] == [length] * count and not any(lengths[count:])


def require_fitting_cache(
    cache: Any, model: Any, interface: CausalLM, rows: int, length: int
) -> None:
    """It must act as the model's own would, for `rows` texts of `length` cached tokens."""
    own_cache, slots = new_cache(model), _slots(cache)
    require_plain_cache(cache)
    is_alike = (cache is of_text(cache)) == (own_cache is of_text(own_cache))
    is_alike &= [place for place, _ in slots] == [place for place, _ in interface.state_layers]
    require_support(is_alike, "its cache has other kinds of layer than the model")
    cached, layers = length_of(cache), attention_layers(cache)
    count = len(interface.cache.layers)
    can_grow = not cached and of_text(cache).layer_class_to_replicate is not None
    require_support(len(layers) >= count or can_grow, "its cache has too few layers")
    is_empty = not cached and not any(any(own.has_previous_state) for _, own in slots)
    is_alike = is_empty or (slots == interface.state_layers and bool(cached or not count))
    require_support(is_alike, "its cache has states that are not those of its tokens")
    is_alike = is_empty or all(len(state) == rows for state in interface.states_in(cache))
    for layer, own in zip(layers[:count], attention_layers(own_cache)):
        if isinstance(layer, cache_utils.StaticLayer) and not layer.is_sliding:
            require_support(length <= layer.max_cache_len, "it may outgrow its static cache")
        is_wide = (window_of(layer) or length) >= min(window_of(own) or length, length)
        require_support(is_wide, "its cache has a narrower window than the model")
        is_alike &= is_empty or (int(layer.get_seq_length()), len(layer.keys)) == (cached, rows)
    require_support(is_alike, "its cache has another batch size, or layers of several lengths")


def give_past(
    request: Request, cache: Any, interface: CausalLM, row: int, padding: int, length: int
) -> None:
    """Views of what a row has cached of `length` tokens, without the first `padding`."""
    has_states = any(any(slots.has_previous_state) for _, slots in _slots(cache))
    if length > padding or (has_states and not length):
        layers = attention_layers(cache)[: len(interface.cache.layers)]
        request.past = Cached(
            [[x[row, :, :length][:, padding - length :] for x in _parts(own)] for own in layers],
            [state[row] for state in interface.states_in(cache)],
            [[x[row] for x in _parts(layer)] for layer in _cross_layers(cache)],
        )
        request.past_length = max(length - padding, 0)


def extend(cache: Any, interface: CausalLM, rows: Sequence[Cached], count: int) -> None:
    """By `count` tokens. A row that has fewer was padded on the left, and gets zeros there."""
    cache, length = of_text(cache), length_of(cache) + count
    taken = {place for place, slots in interface.state_layers if not slots.has_keys}
    places = (place for place in itertools.count() if place not in taken)
    for index, (layer, place) in enumerate(zip(zip(*(row.layers for row in rows)), places)):
        wholes = []
        for parts in zip(*layer):
            whole = parts[0].new_zeros(len(parts), len(parts[0]), count, parts[0].shape[2])
            for line, part in zip(whole, parts):
                line[:, count - part.shape[1] :] = part
            wholes.append(whole)
        cache.update(*wholes[:2], place)
        for indexer in wholes[2:]:
            cache.update_indexer(indexer[:, 0], place)
        for row in rows:  # Or the text would be held three times.
            row.layers[index] = []  # type: ignore[index]
    for place, slots, states in interface.share_out(list(zip(*(row.states for row in rows)))):
        slots.write(cache.layers[place], list(map(torch.stack, states)), length)


def copy_source(cache: Any, filled: Any) -> None:
    """Give `cache` the keys and values of the encoder's output, if it lacks them."""
    for place, layer in enumerate([] if _cross_layers(cache) else _cross_layers(filled)):
        cache.cross_attention_cache.update(layer.keys, layer.values, place)
        cache.is_updated[place] = True
