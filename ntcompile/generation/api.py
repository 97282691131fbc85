"""`generate`: one call of transformers' kind, served by the engine or handed over."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationMixin

from ntcompile._compat import transformers as compat
from ntcompile.errors import FallbackWarning, Unsupported, require_support
from ntcompile.generation import ranks
from ntcompile.generation.adapters import calls
from ntcompile.generation.adapters.drafting import for_transformers, take_drafting
from ntcompile.generation.adapters.loop import Loop
from ntcompile.generation.adapters.models import Served, adapters_of
from ntcompile.generation.adapters.rows import seed
from ntcompile.generation.adapters.shards import on_every_rank
from ntcompile.generation.adapters.wrappers import (
    beneath_ours,
    has_its_own_generate,
    unwrapped,
    with_stock_generate,
)
from ntcompile.generation.engine import Engine
from ntcompile.generation.request import Request

# The models whose `generate` this thread has called, to hand a request over.
_handing_over = threading.local()


def their_generate(model: Any) -> Any:
    """`model.generate`, unless that leads back here."""
    if not callable(method := getattr(model, "generate", None)):
        raise TypeError(f"a {type(model).__name__} is no transformers model that can generate")
    if "generate" in vars(model) and any(model is other for other in _being_handed_over()):
        return types.MethodType(type(model).generate, model)
    return beneath_ours(method)


def _being_handed_over() -> tuple[Any, ...]:
    return vars(_handing_over).get("models", ())


def is_handing_over(base: Any) -> bool:
    """Whether this thread is within a hand-over for this model, or for a wrapper of it."""
    return any(isinstance(m, torch.nn.Module) and base in m.modules() for m in _being_handed_over())


def warn_of_hand_over(reason: str, stacklevel: int) -> None:
    message = f"ntcompile.generate leaves this request to transformers' loop, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=stacklevel + 1)


def hand_over(model: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    models = _being_handed_over()
    _handing_over.models = (*models, model)
    try:
        return method(*args, **for_transformers(model, kwargs))
    finally:
        _handing_over.models = models


@contextlib.contextmanager
def running(engine: Engine, requests: Sequence[Request]) -> Iterator[None]:
    try:
        with ranks.reporting(), torch.no_grad():
            ranks.require_same_requests(requests)
            seed(list(requests), engine.device)
            engine.join_streams()
            engine.call(lambda: engine.add(requests))
            yield
    finally:
        engine.post(lambda: engine.release(requests))
        engine.flush()
        engine.join_streams()


def _loop_for(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], wrapper: Any) -> Loop:
    served = Served(model, adapters_of(model, wrapper, kwargs.get("adapter_names")))
    drafting, named = take_drafting(model, calls.by_name(args, kwargs))
    call = calls.prepare(model, named)
    engine = served.engine(call.config.compile_config, drafting=drafting)
    loop = Loop(served, engine, call)
    served.compile(engine, len(loop.requests))
    loop.read_prompt()
    longest, length = loop.longest
    if not engine.call(lambda: engine.fits(longest, length)):
        raise ValueError(f"the cache for a text of {length:,} tokens does not fit in memory")
    return loop


def _serve(loop: Loop) -> Any:
    loop.start()
    with running(loop.engine, loop.requests):
        while not loop.is_done:
            loop.engine.run_until(loop.is_ready)
            loop.advance()
        return loop.result()


def _within_its_own_generate(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the model's own `generate`, such as Whisper's, and serve its calls of the stock one."""
    # For each of those calls, why it was handed over, if it was.
    reasons: list[str | None] = []

    def stock_generate(*args: Any, **kwargs: Any) -> Any:
        try:
            with ranks.deciding():
                loop = _loop_for(model, args, kwargs, None)
        except Unsupported as unsupported:
            reasons.append(str(unsupported))
        else:
            reasons.append(None)
            return _serve(loop)
        return GenerationMixin.generate(model, *args, **kwargs)

    result = with_stock_generate(model, stock_generate)(*args, **kwargs)
    for reason in filter(None, dict.fromkeys(reasons or ["the model has a `generate` of its own"])):
        warn_of_hand_over(reason, stacklevel=5)
    return result


@torch.compiler.disable  # A caller that is compiled must not trace the loop.
def generate(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], method: Any = None) -> Any:
    """An attached model gives the `method` that it had before."""
    if method is None and compat.is_prepared(kwargs.get("generation_config")):
        raise TypeError(
            "ntcompile.generate is no `custom_generate`: call it in place of `model.generate`"
        )
    method = method or their_generate(model)
    with on_every_rank(model, args, kwargs):
        try:
            with ranks.deciding():
                base = unwrapped(method)
                if has_its_own_generate(base):
                    require_support(
                        "adapter_names" not in kwargs, "it passes the model adapter_names"
                    )
                    serve = functools.partial(_within_its_own_generate, base, args, kwargs)
                else:
                    wrapper = beneath_ours(method).__self__
                    serve = functools.partial(_serve, _loop_for(base, args, kwargs, wrapper))
        except Unsupported as unsupported:
            reason = str(unsupported)
        else:
            return serve()
        warn_of_hand_over(reason, stacklevel=4)
        return hand_over(model, method, *args, **kwargs)
