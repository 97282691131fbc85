"""What the decode loop needs of transformers that is private, or that differs between versions."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
# The cache's name among the arguments and the results of `generate`.
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


def cache_parameter(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    return {cache_parameter(model): cache}


def supports_a_static_cache(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return model._can_compile_fullgraph and (quantizer is None or quantizer.is_compileable)


def attention_of(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation


def is_checkpointed(model: torch.nn.Module) -> bool:
    """The property for this has another name in newer versions."""
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def updates_its_own_inputs(model: Any) -> bool:
    """Whether the model has its own way to go from one step's arguments to the next's."""
    name = "_update_model_kwargs_for_generation"
    return getattr(type(model), name) is not getattr(GenerationMixin, name)


def pad_token(config: Any) -> torch.Tensor | None:
    """Of a prepared generation config: its pad token, or the end token that stands in for one."""
    return config._pad_token_tensor


def dropped_mask_length(config: Any) -> int | None:
    """Newer versions drop an attention mask that hides nothing, and keep its length."""
    return getattr(config, "_mask_length", None)


def decoding(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Older versions switch their experts to a form for few tokens while they decode."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def has_foreign_hooks(model: torch.nn.Module) -> bool:
    """Whether a forward hook is there, other than those by which transformers records outputs."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for module in model.modules()
        for hooks in (module._forward_hooks, module._forward_pre_hooks)
        for hook in hooks.values()
    )
