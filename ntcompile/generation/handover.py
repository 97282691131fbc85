"""What the loop does not do, and so leaves to transformers."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers import DynamicCache, StaticCache, cache_utils
from transformers.generation import GenerationMode

from ntcompile._compat import dynamo
from ntcompile._compat import transformers as compat
from ntcompile.generation.request import Request

_KV_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)
_KNOWN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", compat.CACHE}


class HandOver(Exception):
    """The message completes "it is left to transformers' loop, because ..."."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise HandOver(reason)


def unknown_inputs(inputs: dict[str, Any], *known: str) -> list[str]:
    given = (name for name, v in inputs.items() if v is not None and v is not False and v != {})
    return [name for name in given if name not in (*_KNOWN_INPUTS, *known)]


def position_limit(model: Any) -> int:
    """How many tokens the model can take at all. RoPE goes on past what it was trained on."""
    config = model.config.get_text_config(decoder=True)
    is_rotary = getattr(config, "rope_parameters", None) is not None
    return (not is_rotary and getattr(config, "max_position_embeddings", None)) or sys.maxsize


def require_plain_arguments(kwargs: dict[str, Any]) -> None:
    for name in ("assistant_model", "custom_generate", "synced_gpus"):
        require(kwargs.get(name) in (None, False), f"it has `{name}`")


def require_servable(model: Any, request: Request) -> None:
    config = request.config
    mode = config.get_generation_mode()
    is_plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    require(is_plain, f"it asks for {mode.value.replace('_', ' ')}")
    for name in ("disable_compile", "output_attentions", "output_hidden_states", "is_assistant"):
        require(not getattr(config, name), f"it sets `{name}`")
    require(config.use_cache, "it turns the cache off")
    require(not dynamo.skips_every_frame(), "Dynamo is disabled, or a dispatch mode is active")
    _require_model(model)
    _require_inputs(request)
    _require_cache(request)
    require(request.max_length <= position_limit(model), "it may outgrow the model's positions")


def _require_model(model: Any) -> None:
    require(not model.config.is_encoder_decoder, "the model has an encoder")
    require(compat.supports_a_static_cache(model), "the model does not support a static cache")
    require(not compat.updates_its_own_inputs(model), "the model prepares each step in its own way")
    attention = compat.attention_of(model)
    require(attention in ("sdpa", "eager"), f"the model's attention is {attention}")
    is_checkpointed = model.training and compat.is_checkpointed(model)
    require(not is_checkpointed, "the model is training with gradient checkpointing")
    require(not compat.has_foreign_hooks(model), "a CUDA graph would skip the model's hooks")


def _require_inputs(request: Request) -> None:
    inputs, prompt = request.model_kwargs, request.prompt
    others = unknown_inputs(inputs)
    require(not others, f"it passes the model {', '.join(others)}")
    require(prompt.ndim == 2 and prompt.numel(), "its prompt is no matrix of tokens")
    require(prompt.shape[1] < (request.max_length or 0), "it leaves no room for a token")
    lengths = {compat.dropped_mask_length(request.config) or prompt.shape[1]}
    for name in ("attention_mask", "position_ids"):
        if (tensor := inputs.get(name)) is not None:
            require(
                isinstance(tensor, torch.Tensor) and tensor.ndim == 2, f"its {name} is no matrix"
            )
            lengths.add(tensor.shape[1])
    require(lengths == {prompt.shape[1]}, "its prompt leaves out the tokens that are cached")


def _require_cache(request: Request) -> None:
    cache = request.cache
    is_plain = type(cache) in (DynamicCache, StaticCache) and not cache.offloading
    require(is_plain, "the model's cache is of another kind")
    others = {type(layer).__name__ for layer in cache.layers if type(layer) not in _KV_LAYERS}
    require(not others, f"the cache holds more than keys and values: {', '.join(sorted(others))}")
    require(request.cached_length < request.prompt.shape[1], "its whole prompt is cached")
    for layer in cache.layers:
        if type(layer) is cache_utils.StaticLayer:
            require(
                request.max_length - 1 <= layer.max_cache_len, "it may outgrow its static cache"
            )
        if request.cached_length:
            require(len(layer.keys) == len(request.prompt), "its cache has another batch size")
