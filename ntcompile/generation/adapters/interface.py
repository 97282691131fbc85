"""Call a transformers model on a step's batch, with its cache in our pools."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from ntcompile._compat.dynamo import check
from ntcompile._compat.recurrent import Slots, StateLayer
from ntcompile.generation.adapters import rope, time_steps, training
from ntcompile.generation.adapters.layers import HybridLayer, PagedLayer
from ntcompile.generation.adapters.steps import source_inputs
from ntcompile.generation.batch import Batch
from ntcompile.generation.cache.spec import EMPTY_SLOT, CacheSpec


@dataclasses.dataclass(frozen=True)
class CausalLM:
    """How a model is called, and what it caches.

    A packed model gets its masks from us, and takes positions from `position_ids` alone. Any other
    makes its own masks, from one length that all rows share.
    """

    cache: CacheSpec
    # A digest of its modules' classes. Dynamo would not notice that one of torch's was patched.
    code: str
    cache_parameter: str
    takes_positions: bool
    takes_logits_to_keep: bool
    vocabulary: int
    logits_dtype: torch.dtype
    is_packed: bool = False
    # Whether it may be shown keys that do not exist yet, as a static cache would show it.
    pads_keys: bool = True
    # If not, it attends to a prompt's padding in every step but the first.
    hides_padding: bool = True
    # If not, only a step of one token is right on our cache, so transformers reads each prompt.
    reads_prompts: bool = True
    # Whether its states stay zero through hidden tokens, so that those may precede a text.
    pads_prompts: bool = False
    # Whether a chunk of tokens gives other logits than the same tokens in a step each.
    depends_on_cuts: bool = False
    masks_sources: bool = False
    # Whether it gives the same logits with no cache.
    is_cache_optional: bool = False
    # Whether a decode step of texts with no padding gives the same logits with no mask.
    is_mask_optional: bool = False
    max_length: int = sys.maxsize
    # That of an additive mask, or bool.
    mask_dtype: torch.dtype = torch.bool
    # Where the groups of layers are several, the model takes a mask for each type of layer.
    layer_types: tuple[tuple[str, int], ...] = ()
    # The layers of the model's cache that have states or no keys, by their places.
    state_layers: tuple[tuple[int, Slots], ...] = ()
    rope_tables: tuple[rope.Table, ...] = ()
    # What its own steps add to the positions that `generate` counts. None if they drop them.
    position_offset: int | None = 0

    def new_overlay(self) -> training.Overlay:
        return training.Overlay(self.rope_tables)

    def stepwise(self, model: Any) -> Any:
        is_limited = self.depends_on_cuts
        return time_steps.with_limits(model, time_steps.UNLIMITED) if is_limited else model

    def share_out(self, states: Sequence[Any]) -> list[tuple[int, Slots, Sequence[Any]]]:
        shares, start = [], 0
        for place, slots in self.state_layers:
            shares.append((place, slots, states[start : start + len(slots.names)]))
            start += len(slots.names)
        return shares

    def states_in(self, cache: Any) -> list[Tensor]:
        return [s for place, slots in self.state_layers for s in slots.read(cache.layers[place])]

    def cache_of(self, paged: Sequence[PagedLayer], states: Sequence[Tensor], length: Any) -> Cache:
        """The model's cache, given its attention layers."""
        layers: list[Any] = list(paged)
        for place, slots, own in self.share_out(states):
            if slots.has_keys:
                layers[place] = HybridLayer(layers[place], slots, own)
            else:
                layers.insert(place, StateLayer(slots, own, length))
        return Cache(layers=layers)

    def masks(self, visible: list[Tensor]) -> Any:
        """The model's `attention_mask`, given each group's as [rows, tokens, keys]."""
        masks = [mask[:, None] for mask in visible]
        if self.mask_dtype != torch.bool:
            zero = torch.zeros((), dtype=self.mask_dtype, device=masks[0].device)
            masks = [torch.where(mask, zero, torch.finfo(self.mask_dtype).min) for mask in masks]
        return {name: masks[group] for name, group in self.layer_types} or masks[0]

    def inputs(
        self, tokens: Tensor, positions: Any, mask: Any, cache: Any, cross: Sequence[PagedLayer]
    ) -> dict[str, Any]:
        inputs = {"input_ids": tokens, "attention_mask": mask, self.cache_parameter: cache}
        return inputs | ({"position_ids": positions} if self.takes_positions else {})

    def logits(
        self, model: Any, tokens: Tensor, positions: Any, mask: Any, cache: Any,
        cross: Sequence[PagedLayer] = (), **more: Any,
    ) -> Tensor:  # fmt: skip
        inputs = self.inputs(tokens, positions, mask, cache, cross)
        return model(**inputs, **more, use_cache=True, return_dict=True).logits

    def _typed(self, is_visible: Tensor) -> Tensor:
        """A model that knows no static cache may do arithmetic on a mask."""
        return is_visible if self.pads_keys else is_visible.long()

    def _mask(self, batch: Batch) -> Any:
        # A recurrent layer finds a prompt's hidden tokens only in a mask of two dimensions.
        if batch.hides_tokens or not self.is_packed:
            return self._typed(batch.groups[0].reads != EMPTY_SLOT)
        return self.masks([access.mask for access in batch.groups]) if self.cache.layers else None

    def forward(
        self, model: Any, pools: list[list[Tensor]], states: list[Tensor], batch: Batch
    ) -> Tensor:
        groups, layers, cross = self.cache.groups, [], []
        length = batch.length if self.pads_keys else batch.groups[0].reads.shape[1] - 1
        for parts, group in zip(pools, groups):
            for pool in parts:
                check(pool.shape[0] == pools[groups.index(group)][0].shape[0])
            if group < len(batch.groups):
                writes, reads, _ = batch.groups[group]
                layers.append(PagedLayer(parts, writes, reads, length))
            else:
                cross.append(PagedLayer(parts, None, batch.source, batch.source.shape[1]))
        for pool in states:
            check(pool.shape[0] == states[0].shape[0])
        # One token is a chunk to the model only while its cache has no states.
        given = [] if batch.is_first_token and self.depends_on_cuts else states
        cache = self.cache_of(layers, [pool[batch.read_rows] for pool in given], length)
        offset = self.position_offset
        positions = batch.positions + offset if offset else batch.positions
        inputs = model, batch.tokens, positions, self._mask(batch), cache, cross
        if batch.outputs is None:
            logits = self.logits(*inputs)
        elif self.takes_logits_to_keep:
            logits = self.logits(*inputs, logits_to_keep=batch.outputs)
        else:
            logits = self.logits(*inputs)[:, batch.outputs]
        for pool, state in zip(states, self.states_in(cache)):
            pool[batch.written_rows] = state
        return logits.flatten(0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoder(CausalLM):
    """Its decoder. The encoder's output is the source, of which only keys and values are kept."""

    source_width: int
    # Whether it ignores `attention_mask`. Any mask of the source is then its encoder's.
    ignores_source_mask: bool = False

    def inputs(
        self, tokens: Tensor, positions: Any, mask: Any, cache: Any, cross: Sequence[PagedLayer]
    ) -> dict[str, Any]:
        reads = cross[0].reads
        # With its keys and values cached, only its shape is read.
        source = cross[0].pools[0].new_zeros(*reads.shape, self.source_width)
        is_visible = self._typed(reads != EMPTY_SLOT) if self.masks_sources else None
        return ({"decoder_position_ids": positions} if self.takes_positions else {}) | {
            "decoder_input_ids": tokens,
            "decoder_attention_mask": mask,
            **source_inputs(source, is_visible, self.ignores_source_mask),
            self.cache_parameter: EncoderDecoderCache(cache, Cache(layers=list(cross))),
        }
