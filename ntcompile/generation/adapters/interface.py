"""Call a transformers model on a step's batch, with its cache in our pools."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import StaticLayer

from ntcompile._compat.dynamo import check
from ntcompile._compat.recurrent import Slots, StateLayer
from ntcompile.generation.batch import Access, Batch
from ntcompile.generation.cache.spec import EMPTY_SLOT, CacheSpec


class _PagedLayer(StaticLayer):
    """This is plain PyTorch. The backend fuses it into the attention that follows."""

    def __init__(self, pools: list[Tensor], access: Access, length: Tensor) -> None:
        self.pools, self.access, self.cumulative_length = pools, access, length
        self.batch_size, self.max_cache_len = access.reads.shape
        self.dtype, self.device, self.is_initialized = pools[0].dtype, pools[0].device, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        for pool, new in zip(self.pools, (keys, values)):
            # Under autocast the two may differ in type, and a dynamic cache then widens the values.
            pool[self.access.writes] = new.transpose(1, 2).to(pool.dtype)
        return tuple(pool[self.access.reads].transpose(1, 2).contiguous() for pool in self.pools)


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
    max_length: int = sys.maxsize
    # That of an additive mask, or bool.
    mask_dtype: torch.dtype = torch.bool
    # Where the groups of layers are several, the model takes a mask for each type of layer.
    layer_types: tuple[tuple[str, int], ...] = ()
    # The layers of the model's cache that hold no keys, by their places. They share out the states.
    state_layers: tuple[tuple[int, Slots], ...] = ()

    def share_out(self, states: Sequence[Any]) -> list[tuple[int, Slots, Sequence[Any]]]:
        shares, start = [], 0
        for place, slots in self.state_layers:
            shares.append((place, slots, states[start : start + len(slots.names)]))
            start += len(slots.names)
        return shares

    def states_in(self, cache: Any) -> list[Tensor]:
        return [s for place, slots in self.state_layers for s in slots.read(cache.layers[place])]

    def cache_of(self, attention: Sequence[Any], states: Sequence[Tensor], length: Tensor) -> Cache:
        """The model's cache, given its attention layers."""
        layers = list(attention)
        for place, slots, own in self.share_out(states):
            layers.insert(place, StateLayer(slots, own, length))
        return Cache(layers=layers)

    def masks(self, visible: list[Tensor]) -> Any:
        """The model's `attention_mask`, given each group's as [rows, tokens, keys]."""
        masks = [mask[:, None] for mask in visible]
        if self.mask_dtype != torch.bool:
            zero = torch.zeros((), dtype=self.mask_dtype, device=masks[0].device)
            masks = [torch.where(mask, zero, torch.finfo(self.mask_dtype).min) for mask in masks]
        return {name: masks[group] for name, group in self.layer_types} or masks[0]

    def logits(
        self, model: Any, tokens: Tensor, positions: Tensor, mask: Any, cache: Any, **more: Any
    ) -> Tensor:
        inputs = {"input_ids": tokens, "attention_mask": mask, self.cache_parameter: cache, **more}
        if self.takes_positions:
            inputs["position_ids"] = positions
        return model(**inputs, use_cache=True, return_dict=True).logits

    def forward(
        self, model: Any, pools: list[list[Tensor]], states: list[Tensor], batch: Batch
    ) -> Tensor:
        groups, layers = self.cache.groups, []
        for pair, group in zip(pools, groups):
            for pool in pair:
                check(pool.shape[0] == pools[groups.index(group)][0].shape[0])
            layers.append(_PagedLayer(pair, batch.groups[group], batch.length))
        # A recurrent layer finds a prompt's hidden tokens only in a mask of two dimensions.
        if self.is_packed and not (states and batch.outputs is not None):
            mask = self.masks([access.mask for access in batch.groups])
        else:
            mask = batch.groups[0].reads != EMPTY_SLOT
        for pool in states:
            check(pool.shape[0] == states[0].shape[0])
        earlier = [pool[batch.rows] for pool in states if batch.has_past]
        cache = self.cache_of(layers, earlier, batch.length)
        inputs = model, batch.tokens, batch.positions, mask, cache
        if batch.outputs is None:
            logits = self.logits(*inputs)[:, 0]
        elif self.takes_logits_to_keep:
            logits = self.logits(*inputs, logits_to_keep=batch.outputs)[0]
        else:
            logits = self.logits(*inputs)[0, batch.outputs]
        for pool, state in zip(states, self.states_in(cache)):
            pool[batch.rows] = state
        return logits
