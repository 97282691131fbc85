"""What generation needs of transformers that is private, or that differs between versions."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import sys
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
# The cache's name among the results of `generate`.
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"
CACHE_NAMES = "cache", "cache_params", "past_key_values"
_LOOP = "_sample", "_prefill", "_has_unfinished_sequences"
_UPDATE = "_update_model_kwargs_for_generation"
_LIMITS = (
    "max_decoder_position_embeddings",
    "max_position_embeddings",
    "max_target_positions",
    "max_text_positions",
    "max_seq_len",
)
# PEFT's wrappers and `generate` itself remove these before it looks for typos.
_TAKEN_ON_THE_WAY = ("adapter_names", "alora_offsets", "assistant_tokenizer", "trust_remote_code")


def cache_parameter(model: Any) -> str:
    """The cache's name among the arguments of the model's `forward`."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), "past_key_values")


def cache_keyword(model: Any) -> str:
    """Its name among the arguments of `generate`."""
    return CACHE if CACHE == "cache" else cache_parameter(model)


def decoder_name(model: Any, name: str) -> str:
    return f"decoder_{name}" if model.config.is_encoder_decoder else name


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    return {cache_parameter(model): cache}


def declares_a_static_cache(model: Any) -> bool:
    return model._can_compile_fullgraph


def attention_of(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation


def _overrides(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name)


def prepares_its_own_inputs(model: Any) -> bool:
    return _overrides(model, "prepare_inputs_for_generation")


def _extends_text_as_usual(model: Any) -> bool:
    """Between two steps, and with no look at what the model gave."""
    if model.config.is_encoder_decoder:
        return False
    given = {"attention_mask": torch.tensor([[0, 1, 1]]), "position_ids": torch.tensor([[0, 0, 1]])}
    try:
        own, usual = (
            getattr(kind, _UPDATE)(model, (), dict(given))
            for kind in (type(model), GenerationMixin)
        )
    except (AttributeError, KeyError, TypeError):
        return False
    return own.keys() == usual.keys() and all(torch.equal(own[name], usual[name]) for name in own)


def has_its_own_steps(model: Any) -> bool:
    """Whether a part of the loop is overridden. transformers' own models may prepare inputs."""
    methods = model.prepare_inputs_for_generation, getattr(model, _UPDATE)
    sources = (getattr(method, "__module__", None) or "" for method in methods)
    if not all(source.startswith("transformers.") for source in sources):
        return True
    is_usual = not _overrides(model, _UPDATE) or _extends_text_as_usual(model)
    return not is_usual or any(_overrides(model, name) for name in _LOOP)


def prefill(model: Any, ids: Any, config: Any, model_kwargs: dict[str, Any]) -> Any:
    """The first step of transformers' loop."""
    return model._prefill(ids, config, dict(model_kwargs))


def next_inputs(model: Any, ids: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's inputs in that loop's second step."""
    later = getattr(model, _UPDATE)((), dict(model_kwargs), model.config.is_encoder_decoder)
    return model.prepare_inputs_for_generation(ids, next_sequence_length=1, **later)


def has_position_axes(model: Any) -> bool:
    """Whether transformers gives it positions as [axes, rows, tokens]."""
    return _overrides(model, "_prepare_position_ids_for_generation")


def pad_token(config: Any) -> Any:
    """Of a prepared generation config: its pad token, or the end token that stands in for one."""
    return config._pad_token_tensor


def dropped_mask_length(config: Any) -> int | None:
    """Newer versions drop an attention mask that hides nothing, and keep its length."""
    return getattr(config, "_mask_length", None)


def is_prepared(config: Any) -> bool:
    """Whether this is `generate`'s own, prepared copy of a generation config."""
    return hasattr(config, "_eos_token_tensor")


def prepared_by_generate(model: Any, **kwargs: Any) -> Any:
    """`GenerationMixin.generate`, but it builds no default config of the model's class.

    transformers 5.17 does that in every call, only to excuse settings of generation that the
    model's config has by default. For a vision-language model, it takes longer than all the rest.
    """
    names = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    if any(getattr(model.config, name, None) is not None for name in names):
        return GenerationMixin.generate(model, **kwargs)
    twin, config = object.__new__(type(model)), copy.copy(model.config)
    vars(config)["has_no_defaults_at_init"] = True
    vars(twin).update(before := vars(model) | {"config": config})
    result = GenerationMixin.generate(twin, **kwargs)
    # Some models note their positions for the next call.
    vars(model).update({k: v for k, v in vars(twin).items() if v is not before.get(k, twin)})
    return result


def generation_fields() -> set[str]:
    return {n for n in vars(GenerationConfig()) if n[0] != "_" and n != "transformers_version"}


def reject_mistyped(model: Any, kwargs: dict[str, Any]) -> None:
    """Raise transformers' own error for an argument that neither it nor PEFT takes."""
    if unknown := {k: v for k, v in kwargs.items() if k not in _TAKEN_ON_THE_WAY}:
        model._validate_model_kwargs(unknown)


def position_limit(model: Any) -> int:
    """How many tokens the model can take at all. RoPE goes on past what it was trained on."""
    config = model.config.get_text_config(decoder=True)
    is_rotary = getattr(config, "rope_parameters", None) is not None
    limits = (limit for name in _LIMITS if (limit := getattr(config, name, None) or 0) > 0)
    return sys.maxsize if is_rotary else next(limits, sys.maxsize)


def num_embeddings(model: Any) -> int:
    """Of the tokens that it generates."""
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    with contextlib.suppress(AttributeError, NotImplementedError):
        return decoder.get_input_embeddings().num_embeddings
    return getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or sys.maxsize


def is_foreign_hook(hook: Any) -> bool:
    """transformers has hooks of its own, by which it records outputs and sums gradients."""
    own = "transformers.utils.output_capturing", "transformers.distributed.tensor_parallel"
    return getattr(hook, "__module__", None) not in own
