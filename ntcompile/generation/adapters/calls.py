"""Have transformers prepare a call of `generate`, without running the model.

Whatever makes a call unsupported is found before `model.generate` is entered, or after it has
returned. An exception through it would leave a wrapper's hooks behind.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import Any

from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import GenerationMode

from ntcompile._compat import transformers as compat
from ntcompile.errors import require_support
from ntcompile.generation.adapters import caches
from ntcompile.generation.adapters.wrappers import is_attached

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_MODEL_INPUTS = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "logits_to_keep",
    *compat.CACHE_NAMES,
}
_KNOWN = {*_SIGNATURE.parameters, *_MODEL_INPUTS, "tokenizer", "adapter_names"}


@dataclasses.dataclass
class Call:
    """What transformers' own loop would get."""

    prompt: Tensor
    config: Any
    processors: Any
    criteria: Any
    model_inputs: dict[str, Any]
    streamer: Any = None
    # An empty one if the call turns it off.
    cache: Any = None
    # Whether the caller passed the cache.
    owns_cache: bool = False
    adapter_names: Any = None

    @property
    def wants_cache(self) -> bool:
        return self.owns_cache or bool(
            self.config.return_dict_in_generate and self.config.use_cache
        )

    @property
    def max_length(self) -> int:
        return min(int(c.max_length) for c in self.criteria if type(c) is MaxLengthCriteria)

    @property
    def ends(self) -> frozenset[int]:
        lists = (
            c.eos_token_id.flatten().tolist() for c in self.criteria if type(c) is EosTokenCriteria
        )
        return frozenset().union(*lists)

    @property
    def other_criteria(self) -> Any:
        """Those that only the host can check."""
        plain = EosTokenCriteria, MaxLengthCriteria
        return StoppingCriteriaList(c for c in self.criteria if type(c) not in plain)


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = _SIGNATURE.bind(None, *args, **kwargs).arguments
    del named["self"]
    return {**named.pop("kwargs", {}), **named}


def setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    configs = kwargs.get("generation_config"), model.generation_config
    values = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((value for value in values if value is not None), None))


def without(model: Any, kwargs: dict[str, Any], *names: str) -> dict[str, Any]:
    """The same call with these settings turned off, wherever they were given."""
    rest = {name: value for name, value in kwargs.items() if name not in names}
    if (config := rest.get("generation_config")) is not None:
        rest["generation_config"] = config = copy.copy(config)
        vars(config).update(dict.fromkeys(vars(config).keys() & names))
    return rest | {name: None for name in names if setting(model, rest, name) is not None}


def _require_known_arguments(model: Any, kwargs: dict[str, Any]) -> None:
    configs = kwargs.get("generation_config"), model.generation_config
    unknown = {
        name: value
        for name, value in kwargs.items()
        if value is not None and name not in _KNOWN and not any(hasattr(c, name) for c in configs)
    }
    compat.reject_mistyped(model, unknown)
    # `media` decides on the other inputs, once transformers has prepared them.
    inputs = unknown and inspect.signature(model.forward).parameters.keys() - {"inputs_embeds"}
    others = [name for name in unknown if name not in inputs]
    require_support(not others, f"it passes the model {', '.join(others)}")
    for name in ("custom_generate", "synced_gpus"):
        require_support(kwargs.get(name) in (None, False), f"it has `{name}`")
    require_support(not setting(model, kwargs, "token_healing"), "it asks for token healing")
    # Before any encoder has run.
    require_support((setting(model, kwargs, "num_beams") or 1) == 1, "it asks for beam search")
    kind = setting(model, kwargs, "cache_implementation")
    require_support(kind in (None, "dynamic", "static", "hybrid"), f"it asks for a {kind} cache")


def _stop_strings_as_a_criterion(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Under `custom_generate`, transformers loses the tokenizer before it makes this criterion."""
    strings, tokenizer = setting(model, kwargs, "stop_strings"), kwargs.get("tokenizer")
    if strings is None or tokenizer is None:
        return dict(kwargs)
    criteria = StoppingCriteriaList(kwargs.get("stopping_criteria") or ())
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.append(StopStringCriteria(tokenizer, strings))
    return without(model, kwargs, "stop_strings") | {"stopping_criteria": criteria}


def _capture(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Call:
    return Call(input_ids, generation_config, logits_processor, stopping_criteria, model_kwargs)


def prepare(model: Any, kwargs: dict[str, Any]) -> Call:
    _require_known_arguments(model, kwargs)
    kwargs = _stop_strings_as_a_criterion(model, kwargs)
    # Held back, so that it has seen nothing if the call is handed over.
    streamer, adapter_names = kwargs.pop("streamer", None), kwargs.pop("adapter_names", None)
    call: Call = compat.prepared_by_generate(model, **kwargs | {"custom_generate": _capture})
    config, call.streamer, call.adapter_names = call.config, streamer, adapter_names
    call.owns_cache = any(kwargs.get(name) is not None for name in compat.CACHE_NAMES)

    call.cache = call.model_inputs.get(compat.cache_keyword(model))
    if call.cache is None:
        call.cache = caches.new_cache(model)

    mode = config.get_generation_mode()
    is_plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    require_support(is_plain, f"it asks for {mode.value.replace('_', ' ')}")
    require_support(not config.disable_compile or is_attached(model), "it sets `disable_compile`")
    for name in ("output_attentions", "output_hidden_states", "is_assistant"):
        require_support(not getattr(config, name), f"it sets `{name}`")
    require_support(config.use_cache or not call.owns_cache, "it turns its own cache off")
    has_limit = any(type(criterion) is MaxLengthCriteria for criterion in call.criteria)
    require_support(has_limit, "it has no maximum length")
    kept = call.model_inputs.get("logits_to_keep")
    require_support(not isinstance(kept, Tensor), "it picks its own logits")
    return call
