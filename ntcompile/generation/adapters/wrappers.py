"""What stands between a caller and transformers' stock `generate`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin

import ntcompile
from ntcompile.errors import require_support

_PEFT_WRAPPERS = "PeftModel", "PeftModelForCausalLM", "PeftModelForSeq2SeqLM", "PeftMixedModel"


def unwrapped(method: Any) -> Any:
    """The transformers model whose class's `generate` the bound `method` comes down to."""
    function = getattr(method, "__func__", None)
    model: Any = getattr(method, "__self__", None)
    if function is ntcompile.generate:  # It was set on a model that PEFT then wrapped.
        function = type(model).generate
    if isinstance(model, GenerationMixin) and function is type(model).generate:
        return model
    peft: Any = sys.modules.get("peft")
    is_peft = peft and any(function is getattr(peft, name).generate for name in _PEFT_WRAPPERS)
    require_support(is_peft, "the model has a `generate` of its own")
    for config in model.peft_config.values():
        needs_wrapper = config.is_prompt_learning or getattr(
            config, "alora_invocation_tokens", None
        )
        needs_wrapper = needs_wrapper or config.peft_type in ("POLY", "XLORA")
        require_support(not needs_wrapper, "its PEFT adapter changes the prompt, or depends on it")
    base = unwrapped(model.base_model.generate)
    if function is peft.PeftModelForCausalLM.generate:  # As that does.
        base.generation_config = model.generation_config
    return base


def has_its_own_generate(model: Any) -> bool:
    return type(model).generate is not GenerationMixin.generate


class _Intercepting(GenerationMixin):
    """Last among a class's bases, it comes just before the stock `generate`."""

    __slots__ = ("stock_generate",)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock_generate(*args, **kwargs)


@functools.lru_cache(maxsize=32)
def _intercepting(kind: type) -> type:
    return type(kind.__name__, (kind, _Intercepting), {"__module__": kind.__module__})


def with_stock_generate(model: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The `generate` of the model's class, in which `super().generate` is `function`."""
    twin: Any = object.__new__(_intercepting(model.__class__))
    object.__setattr__(twin, "__dict__", vars(model))
    twin.stock_generate = function
    return functools.partial(type(model).generate, twin)
