"""`attach` and `detach`: have a model's own `generate` run our loop."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

import ntcompile
from ntcompile._compat.training import is_being_trained
from ntcompile.generation import api
from ntcompile.generation.adapters import models
from ntcompile.generation.adapters.wrappers import MARK, generators_in, is_attached, is_ours

# Between a trainer's turns, a cache of up to this share of the free memory is kept, and with it
# the CUDA graphs that hold its addresses.
_SPARED_SHARE = 1 / 32


def _break_cycle(attributes: dict[str, Any], _: Any) -> None:
    attributes.pop("generate", None)


class AttachedGenerate:
    """Like `MethodType(ntcompile.generate, model)`, but the model is freed with its last reference.

    It holds only the model's attributes, and leaves them when the model goes. So a caller that
    still has it, as in `deepcopy(model).generate(ids)`, gets a model with the same attributes.
    """

    __name__ = "generate"

    def __init__(self, model: Any, previous: Any) -> None:
        # What the model had as an attribute of its own, if anything.
        self.previous = previous
        self._class, self._attributes = type(model), vars(model)
        self._model = weakref.ref(model, functools.partial(_break_cycle, self._attributes))

    def __reduce__(self) -> tuple[Any, ...]:
        return AttachedGenerate, (self.__self__, self.previous)

    @functools.cached_property
    def _successor(self) -> Any:
        model: Any = object.__new__(self._class)
        object.__setattr__(model, "__dict__", self._attributes)
        return model

    @property
    def __func__(self) -> Any:
        return ntcompile.generate

    @property
    def __self__(self) -> Any:
        return self._successor if (model := self._model()) is None else model

    @property
    def __wrapped__(self) -> Any:
        return self.previous or types.MethodType(type(self.__self__).generate, self.__self__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__self__
        base = generators_in(model)[-1]
        if not is_attached(base) or api.is_handing_over(base):
            return self.__wrapped__(*args, **kwargs)
        try:
            return api.generate(model, args, kwargs, self.__wrapped__)
        finally:
            if is_being_trained(model):
                models.release_large_cache(base, _SPARED_SHARE)


def attach(model: Any) -> None:
    *wrappers, base = generators_in(model)
    was_attached = MARK in vars(base)
    for each in (*wrappers, base):
        own = vars(each).get("generate")
        # Whatever was set since the model was attached may be calling ours.
        is_in_place = own is not None and each is base and was_attached
        if not (is_in_place or isinstance(own, AttachedGenerate)):
            vars(each)["generate"] = AttachedGenerate(each, None if is_ours(own) else own)
    vars(base)[MARK] = True


def detach(model: Any) -> None:
    generators = generators_in(model)
    vars(generators[-1]).pop(MARK, None)
    for each in generators:
        if is_ours(ours := vars(each).get("generate")):
            del each.generate
            if (previous := getattr(ours, "previous", None)) is not None:
                each.generate = previous
    release_cache(model)


def release_cache(model: Any) -> None:
    models.release_cache(generators_in(model)[-1])
