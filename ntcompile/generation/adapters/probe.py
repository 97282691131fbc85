"""Find out how a model can be served, by running a few tokens through it in eager.

The engine reads a text in chunks, beside other texts, under masks of its own. A model is served
only in a way that is seen to give what transformers' own steps give.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntcompile._compat import transformers as compat
from ntcompile.errors import Unsupported, require_support
from ntcompile.generation import ranks
from ntcompile.generation.adapters import caches, rope, time_steps, training
from ntcompile.generation.adapters.bounds import CheckedIndices
from ntcompile.generation.adapters.far_query import FarQuery, errors_of, is_same
from ntcompile.generation.adapters.interface import CausalLM, EncoderDecoder
from ntcompile.generation.adapters.prompts import request_for
from ntcompile.generation.adapters.state import Watch
from ntcompile.generation.adapters.steps import position_offset, source_inputs, step_inputs
from ntcompile.generation.adapters.twins import with_twins
from ntcompile.generation.engine import Engine
from ntcompile.generation.portable import digest

_PROMPT, _LENGTH, _CHUNK, _SOURCE = 5, 8, 3, 6
# The texts come in two pairs. The second pair is padded on the left.
_PADDING = (0, 0, 2, 2)
# How far a query is tried, on a model that declares a static cache and on one that does not.
_FAR, _FARTHER = 256, 8192
# Unrelated logits have a relative error of about 1.4.
_MAX_TOLERANCE = 0.6


class _Probe:
    """`model` has plain RoPE."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device, draw = model, device, np.random.default_rng(0)
        require_support(compat.position_limit(model) > _LENGTH, "the model has too few positions")
        highest = min(compat.num_embeddings(model), 1000)
        self.ids = torch.from_numpy(draw.integers(highest, size=(len(_PADDING), _LENGTH))).to(
            device
        )
        padding = torch.tensor(_PADDING, device=device)[:, None]
        self.positions = (torch.arange(_LENGTH, device=device) - padding).clamp(min=0)
        self.mask = (torch.arange(_LENGTH, device=device) >= padding).long()
        self.source: Any = None
        if model.config.is_encoder_decoder:
            encoder = model.get_encoder().config
            sizes = len(_PADDING), _SOURCE, getattr(encoder, "text_config", encoder).hidden_size
            self.source = torch.from_numpy(draw.normal(size=sizes)).to(device, model.dtype)

        cache = caches.new_cache(model)
        caches.require_plain_cache(cache)
        self.offset = position_offset(model)
        steps = [self._their_step(self.ids, _PROMPT, _PROMPT, cache)]
        self.after_prompt = copy.deepcopy(cache)
        steps += [self._their_step(self.ids, end + 1, 1, cache) for end in range(_PROMPT, _LENGTH)]
        self.expected = torch.stack([logits[:, -1] for logits in steps], 1)
        require_support(self.expected.isfinite().all(), "the model's logits are not finite")
        # accelerate computes the logits in 16 bits, and then widens them.
        dtypes = torch.bfloat16, torch.float16, self.expected.dtype
        narrowest = next(t for t in dtypes if (self.expected.to(t) == self.expected).all())
        self.tolerance = torch.finfo(narrowest).eps ** 0.5
        self.interface = self._interface_of(cache)

    def _their_inputs(self, ids: Tensor, end: int, count: int, cache: Any, **source: Any) -> Any:
        if self.source is not None and not source:
            source = source_inputs(self.source[: len(ids)], None, False)
        source = copy.deepcopy(source)  # A decoder may add its positions in place.
        parts = (tensor[: len(ids), :end] for tensor in (ids, self.mask, self.positions))
        inputs = step_inputs(self.model, self.offset, *parts, count, cache, **source)  # type: ignore[call-arg, arg-type]
        inputs.pop("logits_to_keep", None)
        positions = inputs.get(compat.decoder_name(self.model, "position_ids"))
        self.takes_positions = positions is not None
        return inputs | {"return_dict": True}

    def _their_step(self, ids: Tensor, end: int, count: int, cache: Any, **source: Any) -> Tensor:
        return self.model(**self._their_inputs(ids, end, count, cache, **source)).logits

    def _in_one_pass(self, ids: Tensor, **source: Any) -> Tensor:
        return self._their_step(ids, _LENGTH, _LENGTH, caches.new_cache(self.model), **source)

    def _interface_of(self, cache: Any) -> CausalLM:
        spec, state_layers = caches.spec_of(cache, len(self.ids), _LENGTH, _SOURCE)
        config = self.model.config.get_text_config(decoder=True)
        types = dict(zip(config.layer_types, spec.groups)) if len(spec.windows) > 1 else {}
        is_sdpa = compat.attention_of(self.model) == "sdpa"
        interface = CausalLM(
            spec,
            digest(set(map(type, self.model.modules()))),
            compat.cache_parameter(self.model),
            takes_positions=self.takes_positions,
            takes_logits_to_keep="logits_to_keep"
            in inspect.signature(self.model.forward).parameters,
            vocabulary=self.expected.shape[-1],
            logits_dtype=self.expected.dtype,
            max_length=compat.position_limit(self.model),
            mask_dtype=torch.bool if is_sdpa else self.model.dtype,
            layer_types=tuple(types.items()),
            state_layers=state_layers,
            position_offset=self.offset,
            depends_on_cuts=self._steps_ignore_time_step_limits(),
        )
        if self.source is None:
            return interface
        require_support(spec.cross, "the model does not cache what its encoder gives")
        ignores = holds(self._ignores_source_mask)
        fields: Any = vars(interface) | {"masks_sources": holds(self._masks_sources, ignores)}
        return EncoderDecoder(
            **fields, source_width=self.source.shape[2], ignores_source_mask=ignores
        )

    def _steps_ignore_time_step_limits(self) -> bool:
        """The model's own limits act too seldom for a few tokens to show them."""
        if (pinned := time_steps.with_limits(self.model, (1.0, 1.0))) is self.model:
            return False
        inputs = self._their_inputs(self.ids, _PROMPT + 1, 1, copy.deepcopy(self.after_prompt))
        return is_same(pinned(**inputs).logits[:, -1], self.expected[:, 1])

    def _under_a_source_mask(self, source: Tensor, is_encoded: bool = False) -> Tensor:
        mask = (torch.arange(_SOURCE, device=self.device) % 2).expand(len(source), -1)
        return self._in_one_pass(self.ids, **source_inputs(source, mask, is_encoded))

    def _masks_sources(self, is_encoded: bool) -> bool:
        """Whether to hide a part of the source is to leave it out."""
        louder = self.source.clone()
        louder[:, ::2] *= -8
        masked = self._under_a_source_mask(louder, is_encoded)
        is_hidden = is_same(masked, self._under_a_source_mask(self.source, is_encoded))
        shortened = source_inputs(self.source[:, 1::2], None, is_encoded)
        error = errors_of(masked, self._in_one_pass(self.ids, **shortened)).median()
        return is_hidden and bool(error <= self.tolerance)

    def _ignores_source_mask(self) -> bool:
        return is_same(self._under_a_source_mask(self.source), self._in_one_pass(self.ids))

    def allow_for_rounding(self) -> None:
        """A deep model may amplify the last bit of its cached keys many times over."""
        cache, draw = copy.deepcopy(self.after_prompt), torch.Generator(self.device).manual_seed(0)
        for layer in caches.attention_layers(cache)[: len(self.interface.cache.layers)]:
            signs = torch.empty_like(layer.keys).bernoulli_(generator=draw) * 2 - 1
            layer.keys = layer.keys + layer.keys * signs * torch.finfo(layer.keys.dtype).eps / 2
        logits = self._their_step(self.ids, _PROMPT + 1, 1, cache)[:, -1]
        noise = float(errors_of(logits, self.expected[:, 1]).median())
        self.tolerance = max(self.tolerance, min(4 * noise, _MAX_TOLERANCE))

    def require_independent_rows(self) -> None:
        watch = Watch(self.model)
        self.whole = self._in_one_pass(self.ids)
        among_others = self._in_one_pass(self.ids[1].expand_as(self.ids))[1]
        require_support(not watch.has_changed(), "the model's forward changes the model")
        if not is_same(among_others, self.whole[1]):
            is_repeatable = is_same(self._in_one_pass(self.ids), self.whole)
            require_support(is_repeatable, "the model draws random numbers; try `model.eval()`")
            raise Unsupported("a token's logits depend on the other rows")

    def is_causal(self) -> bool:
        """Whether a token's logits depend on no later token."""
        changed = self.ids.clone()
        changed[0, _CHUNK:] = changed[0, _CHUNK:].roll(1)
        # Without padding, transformers makes no mask, and leaves it to the layers to be causal.
        unpadded = self._in_one_pass(self.ids[:1])
        for ids, logits in ((changed, self.whole), (changed[:1], unpadded)):
            if not is_same(self._in_one_pass(ids)[0, :_CHUNK], logits[0, :_CHUNK]):
                return False
        # Steps of other shapes round differently, and quantised activations amplify that.
        noise = float(errors_of(self.whole[:, _PROMPT - 1], self.expected[:, 0]).median())
        self.tolerance = max(self.tolerance, 4 * noise)
        return True

    def needs_no_mask(self, cached: int) -> bool:
        """Whether the pair with no padding does without, in a step after `cached` tokens."""
        ids, cache, found = self.ids[:2], caches.new_cache(self.model), []
        if cached:
            self._their_step(ids, cached, cached, cache)
        for mask in ({}, {compat.decoder_name(self.model, "attention_mask"): None}):
            inputs = self._their_inputs(ids, _LENGTH, _LENGTH - cached, copy.deepcopy(cache))
            found.append(self.model(**inputs | mask).logits)
        return bool(errors_of(*found).median() <= self.tolerance)

    def keeps_padding_out_of_states(self) -> bool:
        """Whether they are exactly zero after it, whatever values the model's biases get later."""

        def fill_vectors(twin: Any) -> None:
            for name, parameter in list(twin.named_parameters(recurse=False)):
                if parameter.ndim == 1:
                    setattr(twin, name, nn.Parameter(torch.ones_like(parameter), False))

        biased = with_twins(self.model, self.model.modules(), fill_vectors)
        cache, padding = caches.new_cache(self.model), _PADDING[-1]
        biased(**self._their_inputs(self.ids, padding, padding, cache))
        return not any(state[-1].any() for state in self.interface.states_in(cache))

    def agrees(self, interface: CausalLM) -> bool:
        """Whether the engine gives the expected logits. One text of each pair will do.

        In 16 bits, rounding may give the other one different experts.
        """
        engine = Engine(self.model, interface, self.device, backend=None)
        start = _PROMPT + (not interface.reads_prompts)
        parts = (t[:, :start].cpu().numpy() for t in (self.ids, self.mask, self.positions))
        requests = [request_for(interface, ids, mask, at, 1) for ids, mask, at in zip(*parts)]
        for row, request in enumerate(requests):
            request.keeps_logits, request.revisable_from, request.max_chunk = True, 0, _CHUNK
            if not interface.reads_prompts:
                padding = start - request.prompt_length
                caches.give_past(request, self.after_prompt, interface, row, padding, _PROMPT)
        engine.call(lambda: engine.add(requests))
        found = []
        for index in range(start, _LENGTH + 1):
            engine.run_until(lambda: all(request.is_finished for request in requests))
            found.append(torch.stack([request.logits for request in requests]))  # type: ignore[misc]
            for request, token in zip(requests, self.ids[:, index : index + 1].flatten().tolist()):
                engine.revise(request, len(request.tokens) - 1, [token], len(request.tokens) + 1)
        errors = errors_of(torch.stack(found, 1), self.expected[:, start - _PROMPT :])
        return bool(errors.unflatten(0, (-1, 2)).amin(1).max() <= self.tolerance)

    def ways(self) -> Iterator[CausalLM]:
        """Those that hold far into a text, the fastest first."""
        is_declared = compat.declares_a_static_cache(self.model)
        far = FarQuery(self.model, self.interface, self.device, _FAR if is_declared else _FARTHER)
        spec = self.interface.cache

        def takes_our_masks(drops_keys: bool) -> bool:
            return far.takes_our_masks(drops_keys) and (
                is_declared or far.error_among_other_keys(drops_keys) <= self.tolerance
            )

        # An indexer may choose keys by their places, which few tokens would not show.
        can_pack = all(len(kv.parts) == 2 for kv in spec.layers)
        has_windows = any(spec.windows)
        applies_windows = not has_windows or holds(far.applies_its_windows)
        is_causal = self.is_causal() and holds(self.needs_no_mask, 0)
        general = dataclasses.replace(
            far.interface,
            is_cache_optional=is_causal and applies_windows and not self.interface.depends_on_cuts,
            is_mask_optional=holds(self.needs_no_mask, _LENGTH - 1),
        )
        for reads_prompts in (True, False) if is_causal and self.source is None else (False,):
            way = dataclasses.replace(general, reads_prompts=reads_prompts)
            # Hidden tokens reach a recurrent layer in a mask that has no room for a window.
            is_packable = can_pack and not (reads_prompts and spec.states and has_windows)
            if is_packable and (not spec.layers or holds(takes_our_masks, not reads_prompts)):
                if reads_prompts and spec.states and holds(self.keeps_padding_out_of_states):
                    yield dataclasses.replace(way, is_packed=True, pads_prompts=True)
                yield dataclasses.replace(way, is_packed=True)
            if not reads_prompts or (is_declared and applies_windows):
                windows = () if applies_windows else filter(None, spec.windows)
                limit = min([way.max_length, *windows])
                require_support(limit > _LENGTH, "its cache has a window, and its mask has none")
                layers = tuple(dataclasses.replace(kv, window=None) for kv in spec.layers)
                changes: Any = {
                    "cache": dataclasses.replace(spec, layers=layers),
                    "layer_types": (),
                }
                way = dataclasses.replace(way, **changes, max_length=limit, pads_keys=is_declared)
                yield way
                if not (is_declared or spec.states) and holds(far.ignores_its_mask):
                    yield dataclasses.replace(way, hides_padding=False)


def holds(test: Any, *arguments: Any) -> bool:
    """A model that cannot take what a test gives it may raise anything."""
    try:
        with CheckedIndices():
            return test(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


@torch.inference_mode(False)
@torch.no_grad()
def ignores_training(model: Any, interface: CausalLM, device: torch.device) -> bool:
    """Whether it draws no random number, and gives the logits of the model that is traced."""
    overlay, cuda = interface.new_overlay(), [device] if device.type == "cuda" else []

    def generators() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, cuda)])

    with torch.random.fork_rng(cuda):
        before = generators()
        own, traced = (_Probe(overlay.applied_to(model, each), device) for each in (False, True))
        is_close = errors_of(traced.expected, own.expected).max() <= own.tolerance
        return bool(is_close) and torch.equal(generators(), before)


@torch.inference_mode(False)
@torch.no_grad()
def runs_on_local_shards(model: Any, interface: CausalLM, device: torch.device) -> bool:
    """Whether this rank's twin of a sharded model gives the logits of the model itself."""
    overlay = interface.new_overlay()
    local = _Probe(overlay.applied_to(model), device)
    ranks.meet()  # No alarm could wake a rank from the model's own collectives.
    own = _Probe(overlay.keeping_dtensors(model), device)
    return bool(errors_of(local.expected, own.expected).median() <= own.tolerance)


@torch.inference_mode(False)
@torch.no_grad()
def probe(model: Any, device: torch.device) -> CausalLM:
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices, enabled=any(m.training for m in model.modules())):
        try:
            tables = tuple(rope.tables_of(model))
            rope.require_no_other_use_of_the_length(model, tables)
            trial = _Probe(training.Overlay(tables).applied_to(model), device)
            trial.require_independent_rows()
            trial.allow_for_rounding()
            way = next((way for way in trial.ways() if holds(trial.agrees, way)), None)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:  # If the request would fail too, transformers will say so.
            raise Unsupported(f"the model fails on a padded batch: {error!r}") from error
    if way is None:
        raise Unsupported("the model gives other logits on a paged cache")
    return dataclasses.replace(way, rope_tables=tables)
