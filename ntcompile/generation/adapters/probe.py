"""Find out how a model can be served, by running a few tokens through it in eager.

The engine reads a text in chunks, beside other texts, under masks of its own. A model is served
only in a way that is seen to give what transformers' own steps give.
"""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ntcompile._compat import transformers as compat
from ntcompile._compat.recurrent import Slots, holds_no_keys
from ntcompile.errors import Unsupported, require_support
from ntcompile.generation.adapters.caches import attention_layers, require_plain_cache, window_of
from ntcompile.generation.adapters.far_query import FarQuery, errors_of, is_same
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.adapters.prompts import request_for
from ntcompile.generation.adapters.state import Watch
from ntcompile.generation.cache.spec import CacheSpec, Heads, PagedKV, State
from ntcompile.generation.engine import Engine
from ntcompile.generation.portable import digest

_PROMPT, _LENGTH, _CHUNK = 5, 7, 3
# The texts come in two pairs. The second pair is padded on the left.
_PADDING = (0, 0, 2, 2)


def step_inputs(
    model: Any, ids: Tensor, mask: Tensor, positions: Tensor, count: int, cache: Any
) -> dict[str, Any]:
    """The model's own inputs for the last `count` of `ids`, if they are the usual ones."""
    given = {"attention_mask": mask, "use_cache": True, compat.CACHE: cache}
    expected = {"input_ids": ids[:, -count:], "attention_mask": mask}
    if "position_ids" in inspect.signature(model.forward).parameters:
        given["position_ids"], expected["position_ids"] = positions, positions[:, -count:]
    given |= {"next_sequence_length": count, "is_first_iteration": count == ids.shape[1]}
    try:
        inputs = model.prepare_inputs_for_generation(ids, **given)
    except (TypeError, KeyError, AttributeError):  # It wants arguments that only it knows.
        inputs = {}
    rest = {k: v for k, v in inputs.items() if k not in (*expected, "use_cache", "logits_to_keep")}
    is_usual = rest.pop(compat.cache_parameter(model), None) is cache
    is_usual &= all(
        value is None or value is False or value == {}
        for value in rest.values()
        if not isinstance(value, Tensor)
    )
    is_usual &= not any(isinstance(value, Tensor) for value in rest.values())
    for name, tensor in expected.items():
        found = inputs.get(name)
        is_usual &= found is tensor or (isinstance(found, Tensor) and torch.equal(found, tensor))
    require_support(is_usual, "the model prepares each step in its own way")
    return inputs


class _Probe:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        require_support(compat.position_limit(model) > _LENGTH, "the model has too few positions")
        highest = min(compat.num_embeddings(model), 1000)
        self.ids = torch.from_numpy(
            np.random.default_rng(0).integers(highest, size=(len(_PADDING), _LENGTH))
        ).to(device)
        padding = torch.tensor(_PADDING, device=device)[:, None]
        self.positions = (torch.arange(_LENGTH, device=device) - padding).clamp(min=0)
        self.mask = (torch.arange(_LENGTH, device=device) >= padding).long()

        cache = DynamicCache(config=model.config)
        require_plain_cache(cache)
        require_support(attention_layers(cache) or not cache.layers, "it has no attention layer")
        steps = [(_PROMPT, _PROMPT), *((end + 1, 1) for end in range(_PROMPT, _LENGTH))]
        self.expected = torch.stack(
            [self._their_step(self.ids, *s, cache)[:, -1] for s in steps], 1
        )
        require_support(self.expected.isfinite().all(), "the model's logits are not finite")
        self.interface = self._interface_of(cache)

    def _their_step(self, ids: Tensor, end: int, count: int, cache: Any) -> Tensor:
        parts = (tensor[:, :end] for tensor in (ids, self.mask, self.positions))
        inputs = step_inputs(self.model, *parts, count, cache)  # type: ignore[call-arg, arg-type]
        inputs.pop("logits_to_keep", None)
        return self.model(**inputs, return_dict=True).logits

    def _in_one_pass(self, ids: Tensor) -> Tensor:
        return self._their_step(ids, _LENGTH, _LENGTH, DynamicCache(config=self.model.config))

    def _interface_of(self, cache: Any) -> CausalLM:
        recurrent = {i: Slots.of(x) for i, x in enumerate(cache.layers) if holds_no_keys(x)}
        attention = attention_layers(cache)
        layers = [layer for layer in attention if layer.is_initialized]
        states = [s for place, slots in recurrent.items() for s in slots.read(cache.layers[place])]
        tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        is_usual = bool(layers) and layers == attention[: len(layers)]
        is_usual &= all(len(state) == len(self.ids) for state in states)
        is_usual &= all(tensor.ndim == 4 and len(tensor) == len(self.ids) for tensor in tensors)
        is_usual &= all(layer.get_seq_length() == _LENGTH for layer in layers)
        require_support(is_usual, "the model fills its cache in its own way")
        heads = [Heads(tensor.shape[1], tensor.shape[3], tensor.dtype) for tensor in tensors]
        spec = CacheSpec(
            tuple(map(PagedKV, heads[::2], heads[1::2], map(window_of, layers))),
            tuple(State(tuple(state.shape[1:]), state.dtype) for state in states),
        )
        config = self.model.config.get_text_config(decoder=True)
        types = dict(zip(config.layer_types, spec.groups)) if len(spec.windows) > 1 else {}
        parameters = inspect.signature(self.model.forward).parameters
        is_sdpa = compat.attention_of(self.model) == "sdpa"
        return CausalLM(
            spec,
            digest(set(map(type, self.model.modules()))),
            compat.cache_parameter(self.model),
            takes_positions="position_ids" in parameters,
            takes_logits_to_keep="logits_to_keep" in parameters,
            vocabulary=self.expected.shape[-1],
            logits_dtype=self.expected.dtype,
            max_length=compat.position_limit(self.model),
            mask_dtype=torch.bool if is_sdpa else self.model.dtype,
            layer_types=tuple(types.items()),
            state_layers=tuple(recurrent.items()),
        )

    def require_independent_tokens(self) -> None:
        """A token's logits must depend on the earlier ones of its own text, and on nothing else."""
        watch = Watch(self.model)
        whole = self._in_one_pass(self.ids)
        # Steps of other shapes round differently, and quantised activations amplify that.
        noise = float(errors_of(whole[:, _PROMPT - 1 :], self.expected).median())
        self.tolerance = max(torch.finfo(self.expected.dtype).eps ** 0.5, 4 * noise)

        first = torch.cat([self.ids[0, :_CHUNK], self.ids[0, _CHUNK:].roll(1)])
        pairs = [(self._in_one_pass(first.expand_as(self.ids))[0, :_CHUNK], whole[0, :_CHUNK])]
        pairs.append((self._in_one_pass(self.ids[1].expand_as(self.ids))[1], whole[1]))
        is_pure = not watch.has_changed()
        require_support(is_pure, "the model's forward changes the model")
        if not all(is_same(*pair) for pair in pairs):
            is_repeatable = is_same(self._in_one_pass(self.ids), whole)
            require_support(is_repeatable, "the model draws random numbers; try `model.eval()`")
            raise Unsupported("a token's logits depend on later tokens, or on the other rows")

    def agrees(self, interface: CausalLM) -> bool:
        """Whether the engine gives the expected logits. One text of each pair will do.

        In 16 bits, rounding may give the other one different experts.
        """
        engine = Engine(self.model, interface, self.device, backend=None)
        parts = (
            tensor[:, :_PROMPT].cpu().numpy() for tensor in (self.ids, self.mask, self.positions)
        )
        requests = [request_for(interface, ids, mask, at, 1) for ids, mask, at in zip(*parts)]
        for request in requests:
            request.keeps_logits, request.revisable_from, request.max_chunk = True, 0, _CHUNK
        engine.call(lambda: engine.add(requests))
        found = []
        for index in range(_PROMPT, _LENGTH + 1):
            engine.run_until(lambda: all(request.is_finished for request in requests))
            found.append(torch.stack([request.logits for request in requests]))  # type: ignore[misc]
            for request, token in zip(requests, self.ids[:, index : index + 1].flatten().tolist()):
                engine.revise(request, len(request.tokens) - 1, [token], len(request.tokens) + 1)
        errors = errors_of(torch.stack(found, 1), self.expected).unflatten(0, (-1, 2))
        return bool(errors.amin(1).max() <= self.tolerance)


def holds(test: Any, *arguments: Any) -> bool:
    """A model that cannot take what a test gives it may raise anything."""
    try:
        return test(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


@torch.inference_mode(False)
@torch.no_grad()
def probe(model: Any, device: torch.device) -> CausalLM:
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices, enabled=any(m.training for m in model.modules())):
        try:
            trial = _Probe(model, device)
            trial.require_independent_tokens()
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:  # If the request would fail too, transformers will say so.
            raise Unsupported(f"the model fails on a padded batch: {error!r}") from error
    far = FarQuery(model, trial.interface, device)
    packed = dataclasses.replace(far.interface, is_packed=True)
    can_pack = not (packed.state_layers and any(packed.cache.windows))
    if can_pack and holds(far.takes_our_masks) and holds(trial.agrees, packed):
        return packed

    spec, limit = packed.cache, packed.max_length
    if (windows := list(filter(None, spec.windows))) and not holds(far.applies_its_windows):
        limit = min(limit, *windows)
        require_support(limit > _LENGTH, "its cache has a sliding window, and its mask has none")
    layers = tuple(dataclasses.replace(kv, window=None) for kv in spec.layers)
    unwindowed = CacheSpec(layers, spec.states)
    aligned = dataclasses.replace(
        trial.interface, cache=unwindowed, max_length=limit, layer_types=()
    )
    require_support(holds(trial.agrees, aligned), "the model gives other logits on a paged cache")
    return aligned
