"""Run the loop as transformers' `custom_generate`, or hand the request over to its own loop."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from transformers import StoppingCriteriaList, StopStringCriteria

from ntcompile._compat.transformers import CACHE
from ntcompile.errors import FallbackWarning
from ntcompile.generation.handover import HandOver, require, require_plain_arguments
from ntcompile.generation.loop import run
from ntcompile.generation.request import Request


@torch.compiler.disable  # A caller that is compiled must not trace the loop.
def serve(model: Any, input_ids: Any, kwargs: dict[str, Any]) -> Any:
    if not callable(getattr(model, "generate", None)):
        raise TypeError(f"a {type(model).__name__} is no transformers model that can generate")
    if input_ids is not None:
        kwargs = {"input_ids": input_ids, **kwargs}
    try:
        return _through_our_loop(model, dict(kwargs))
    except HandOver as reason:
        message = f"ntcompile.generate leaves this request to transformers' loop, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=4)
    return model.generate(**kwargs)


def _setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    values = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((value for value in values if value is not None), None))


def _stop_strings_as_a_criterion(model: Any, kwargs: dict[str, Any]) -> None:
    """Under `custom_generate`, transformers loses the tokenizer before it makes this criterion."""
    strings, tokenizer = _setting(model, kwargs, "stop_strings"), kwargs.get("tokenizer")
    if strings is None or tokenizer is None:
        return
    criteria = StoppingCriteriaList(kwargs.get("stopping_criteria") or ())
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.append(StopStringCriteria(tokenizer, strings))
    kwargs["stopping_criteria"] = criteria
    kwargs.pop("stop_strings", None)
    if kwargs.get("generation_config") is not None:
        kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
        kwargs["generation_config"].stop_strings = None
    if _setting(model, kwargs, "stop_strings") is not None:
        kwargs["stop_strings"] = None


def _through_our_loop(model: Any, kwargs: dict[str, Any]) -> Any:
    require_plain_arguments(kwargs)
    require(not _setting(model, kwargs, "token_healing"), "it asks for token healing")
    kind = _setting(model, kwargs, "cache_implementation")
    require(kind in (None, "dynamic", "static", "hybrid"), f"it asks for a {kind} cache")
    _stop_strings_as_a_criterion(model, kwargs)
    # Held back, so that it has seen nothing if the request is handed over.
    streamer = kwargs.pop("streamer", None)
    owns_cache = any(kwargs.get(name) is not None for name in (CACHE, "past_key_values"))

    def loop(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        request = Request(
            input_ids, generation_config, logits_processor, stopping_criteria, model_kwargs
        )
        return run(model, request, streamer, owns_cache)

    return model.generate(**kwargs, custom_generate=loop)
