"""Text generation for transformers models: an engine with a paged cache, and its clients."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

from ntcompile.dependencies import require_module
from ntcompile.heap import seldom_collected

_Model = TypeVar("_Model")


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(*args, **kwargs)`, with prefill and decode compiled by ntops.

    It needs no cache or compile settings. Calls from several threads share their steps. A request
    that the engine does not serve, such as a beam search, goes to transformers' own loop with a
    warning that says why.
    """
    require_module("transformers", extra="models")
    with seldom_collected():
        from ntcompile.generation import api

    return api.generate(model, args, kwargs)


def generate_batch(
    model: Any,
    prompts: Sequence[Sequence[int]],
    generation_config: Any = None,
    *,
    max_cached_tokens: int | None = None,
    **settings: Any,
) -> list[list[int]]:
    """The new tokens of each prompt, in order, by continuous batching.

    `generation_config` is one for all prompts, or a list with one for each. `settings` are those of
    `model.generate`, and override it. The KV cache grows as needed, to at most `max_cached_tokens`
    or else to most of the free memory.
    """
    require_module("transformers", extra="models")
    with seldom_collected():
        from ntcompile.generation import batch_api

    return batch_api.generate_batch(model, prompts, generation_config, max_cached_tokens, settings)


def attach(model: _Model) -> _Model:
    """Have `model.generate` run our loop, for the libraries that call it. Returns the model.

    It also does so if the library sets `disable_compile`. Copies of the model stay attached.
    """
    _attachment().attach(model)
    return model


def detach(model: _Model) -> _Model:
    """Undo `attach`, and release the model's cache. Returns the model."""
    _attachment().detach(model)
    return model


def release_cache(model: Any) -> None:
    """Free the model's KV cache and CUDA graphs. Its next call compiles nothing again.

    Calls that are under way keep theirs until they end.
    """
    _attachment().release_cache(model)


def _attachment() -> ModuleType:
    require_module("transformers", extra="models")
    with seldom_collected():
        from ntcompile.generation import attachment

    return attachment
