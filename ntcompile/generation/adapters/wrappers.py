"""What stands between a caller and transformers' stock `generate`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GenerationMixin

import ntcompile
from ntcompile.errors import require_support

_PEFT_WRAPPERS = "PeftModel", "PeftModelForCausalLM", "PeftModelForSeq2SeqLM", "PeftMixedModel"
# The attribute of an attached model. It is what counts, since others may wrap our `generate`.
MARK = "_is_attached_to_ntcompile"


def is_ours(method: Any) -> bool:
    """Whether `attach` made it, or the user bound `ntcompile.generate` to a model."""
    return ntcompile.generate in (getattr(method, name, None) for name in ("__func__", "func"))


def is_attached(model: Any) -> bool:
    return MARK in vars(model) or is_ours(vars(model).get("generate"))


def beneath_ours(method: Any) -> Any:
    """What the model's `generate` would be if it were not attached."""
    if not is_ours(method):
        return method
    model = method.args[0] if isinstance(method, functools.partial) else method.__self__
    return getattr(method, "__wrapped__", None) or types.MethodType(type(model).generate, model)


def _peft_wrappers() -> tuple[Any, ...]:
    peft = sys.modules.get("peft")
    return tuple(getattr(peft, name) for name in _PEFT_WRAPPERS) if peft else ()


def generators_in(model: Any) -> list[Any]:
    """PEFT's wrappers, if any, and last the transformers model. Other wrappers are passed over."""
    found: list[Any] = []
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, GenerationMixin):
            if hasattr(model, "generate"):
                return [*found, module]
        elif isinstance(module, _peft_wrappers()):
            found.append(module)
    raise TypeError(f"a {type(model).__name__} is no transformers model that can generate")


def unwrapped(method: Any) -> Any:
    """The transformers model whose class's `generate` the bound `method` comes down to."""
    method = beneath_ours(method)
    function = getattr(method, "__func__", None)
    model: Any = getattr(method, "__self__", None)
    if isinstance(model, GenerationMixin) and function is type(model).generate:
        return model
    is_peft = any(function is wrapper.generate for wrapper in _peft_wrappers())
    require_support(is_peft, "the model has a `generate` of its own")
    for config in model.peft_config.values():
        needs_wrapper = config.is_prompt_learning or getattr(
            config, "alora_invocation_tokens", None
        )
        needs_wrapper = needs_wrapper or config.peft_type in ("POLY", "XLORA")
        require_support(not needs_wrapper, "its PEFT adapter changes the prompt, or depends on it")
    base = unwrapped(model.base_model.generate)
    if function is sys.modules["peft"].PeftModelForCausalLM.generate:  # As that does.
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
