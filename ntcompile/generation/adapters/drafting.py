"""Read transformers' arguments for assisted decoding as a `Speculation` of the engine's."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

from torch import nn

from ntcompile.errors import Unsupported, require_support
from ntcompile.generation.adapters.calls import setting, without
from ntcompile.generation.adapters.models import Served
from ntcompile.generation.adapters.state import ModelState
from ntcompile.generation.adapters.wrappers import unwrapped
from ntcompile.generation.cache.spec import CacheSpec
from ntcompile.generation.drafters.assistant import Assistant
from ntcompile.generation.drafters.head import Head
from ntcompile.generation.drafters.lookup import Lookup
from ntcompile.generation.protocols import Drafter
from ntcompile.generation.rounds import MAX_DRAFTS, Speculation
from ntcompile.heads import DraftHead, mtp_head

_DRAFTS, _MTP_DRAFTS, _MAX_MATCH = 4, 3, 8
# A layer's further launches in a check take as long as reading this many bytes. The smallest layers
# are bound by launches in a plain step too, so their share stops growing.
_LAUNCH_BYTES, _MAX_CHECK_COST = 30e6, 0.7
_ARGUMENTS = "assistant_model", "prompt_lookup_num_tokens", "use_mtp"
_OTHER_VOCABULARY = "its assistant has another vocabulary"
# These ask for other methods.
_UNSUPPORTED = "assistant_tokenizer", "assistant_ensemble_weight", "speculation_type"


@dataclasses.dataclass(frozen=True)
class Drafting:
    """What a call asks for. With no module, it is lookup."""

    module: Any
    drafts: int
    max_match: int = _MAX_MATCH

    def _drafter(self, served: Served) -> Drafter:
        if self.module is None:
            return Lookup(self.drafts, self.max_match)
        devices = {weight.device for weight in self.module.parameters()}
        require_support(devices == {served.device}, "its drafter is on another device")
        if isinstance(self.module, DraftHead):
            windows = served.interface.cache.windows
            window = None if None in windows else windows[0]
            find = functools.partial(Head.of, served.model, self.module, window)
            return served.remembered(ModelState(self.module).key, find)
        try:
            interface = Served(self.module).look_up()
        except Unsupported as reason:
            raise Unsupported(f"of its assistant: {reason}") from None
        is_plain = interface.is_packed and interface.reads_prompts
        require_support(is_plain, "its assistant cannot read several texts in one step")
        require_support(interface.vocabulary == served.interface.vocabulary, _OTHER_VOCABULARY)
        return Assistant(interface)

    def speculation(self, served: Served) -> Speculation:
        can_check = served.interface.reads_prompts
        require_support(can_check, "it asks for drafts, which this model cannot check on our cache")
        drafter, cache = self._drafter(served), served.interface.cache
        own = drafter.cache
        both = CacheSpec(
            cache.layers + own.layers, cache.states + own.states, has_spare_states=True
        )
        check_cost = _check_cost(served)
        if self.module is None:
            return Speculation(drafter, self.drafts, both, 0.0, check_cost, self.max_match)
        pass_cost = _pass_cost(self.module, served, own)
        return Speculation(drafter, self.drafts, both, pass_cost, check_cost)


def _depth(cache: CacheSpec) -> float:
    return len(cache.layers) + len(cache.states) / 2


def _check_cost(served: Served) -> float:
    """Several tokens need more launches than one, which counts for most in a small layer."""
    weight_bytes = sum(tensor.nbytes for tensor in set(served.state.tensors))
    launch_bytes = _LAUNCH_BYTES * _depth(served.interface.cache)
    return min(launch_bytes / weight_bytes, _MAX_CHECK_COST)


def _pass_cost(module: nn.Module, served: Served, own: CacheSpec) -> float:
    """A step's time goes to reading weights, and to launching layers."""
    weights = module.parameters(), set(served.state.parameters)
    sizes = (sum(weight.nbytes for weight in own) for own in weights)
    return (operator.truediv(*sizes) + _depth(own) / _depth(served.interface.cache)) / 2


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} is a positive integer, not {value!r}")
    return min(int(value), MAX_DRAFTS)


def take_drafting(model: Any, kwargs: dict[str, Any]) -> tuple[Drafting | None, dict[str, Any]]:
    """Also gives the arguments of the same call with no drafts."""
    module, lookups, uses_mtp = (setting(model, kwargs, name) for name in _ARGUMENTS)
    if module is None and lookups is None and not uses_mtp:
        return None, kwargs
    for name in _UNSUPPORTED:
        require_support(setting(model, kwargs, name) is None, f"it has `{name}`")
    plain = without(model, kwargs, *_ARGUMENTS)
    if lookups is not None:
        longest = setting(model, kwargs, "max_matching_ngram_size") or _MAX_MATCH
        counts = (
            _count("prompt_lookup_num_tokens", lookups),
            _count("max_matching_ngram_size", longest),
        )
        return Drafting(None, *counts), plain
    drafts = setting(model, kwargs, "num_assistant_tokens")
    if uses_mtp:
        module, drafts = mtp_head(model), _MTP_DRAFTS if drafts is None else drafts
    elif isinstance(module, DraftHead):
        module.require_target(model)
    else:
        require_support(hasattr(module, "generate"), "its assistant cannot generate")
        module = unwrapped(module.generate)
        sizes = {m.config.get_text_config().vocab_size for m in (module, model)}
        require_support(len(sizes) == 1, _OTHER_VOCABULARY)
        drafts = module.generation_config.num_assistant_tokens if drafts is None else drafts
    return Drafting(
        module, _count("num_assistant_tokens", _DRAFTS if drafts is None else drafts)
    ), plain


def for_transformers(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Its loop cannot run our heads, and gives the same tokens without them."""
    is_ours = isinstance(kwargs.get("assistant_model"), DraftHead)
    is_ours |= bool(setting(model, kwargs, "use_mtp"))
    return without(model, kwargs, "assistant_model", "use_mtp") if is_ours else kwargs
