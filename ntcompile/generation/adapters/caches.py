"""Copy a transformers cache into requests, and extend it with what they have cached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache, StaticCache, cache_utils

from ntcompile.errors import require_support

_FULL = cache_utils.DynamicLayer, cache_utils.StaticLayer
_SLIDING = cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer


def window_of(layer: Any) -> int | None:
    """The most tokens that a layer shows a query, if it drops older ones."""
    return layer.get_max_length() if type(layer) in _SLIDING else None


def require_plain_cache(cache: Any) -> None:
    is_plain = type(cache) in (DynamicCache, StaticCache) and not cache.offloading
    require_support(is_plain, "the model's cache is of another kind")
    others = {type(layer).__name__ for layer in cache.layers if type(layer) not in _FULL + _SLIDING}
    names = ", ".join(sorted(others))
    require_support(not others, f"the cache holds more than keys and values: {names}")


def require_fitting_cache(cache: Any, model: Any, layers: int, rows: int, length: int) -> None:
    """It must act as the model's own would, for `rows` texts of `length` cached tokens."""
    require_plain_cache(cache)
    cached = int(cache.get_seq_length())
    has_all = len(cache.layers) >= layers or not (cached or cache.layer_class_to_replicate is None)
    require_support(has_all, "its cache has too few layers")
    for layer, own in zip(cache.layers[:layers], DynamicCache(config=model.config).layers):
        if type(layer) is cache_utils.StaticLayer:
            require_support(length <= layer.max_cache_len, "it may outgrow its static cache")
        is_wide = (window_of(layer) or length) >= min(window_of(own) or length, length)
        require_support(is_wide, "its cache has a narrower window than the model")
        if cached:
            is_alike = int(layer.get_seq_length()) == cached and len(layer.keys) == rows
            require_support(
                is_alike, "its cache has another batch size, or layers of several lengths"
            )


def past_of(cache: Any, layers: int, row: int, padding: int) -> list[tuple[Tensor, Tensor]]:
    """Views of a row's keys and values, without the first `padding` tokens."""
    length = int(cache.get_seq_length())
    return [
        tuple(
            states[row, :, :length][:, padding - length :] for states in (layer.keys, layer.values)
        )
        for layer in cache.layers[:layers]
    ]


def extend(cache: Any, rows: Sequence[list[list[Tensor]]], count: int) -> None:
    """By `count` tokens. A row that has fewer was padded on the left, and gets zeros there."""
    for index, layer in enumerate(zip(*rows)):
        states = []
        for parts in zip(*layer):
            whole = parts[0].new_zeros(len(parts), len(parts[0]), count, parts[0].shape[2])
            for row, part in zip(whole, parts):
                row[:, count - part.shape[1] :] = part
            states.append(whole)
        cache.update(*states, index)
        for row in rows:  # Or the text would be held three times.
            row[index] = []
