"""Draft with a head that reads the model's hidden states, such as EAGLE-3 or MTP.

The model leaves each token's features in a pool, and the head reads a token together with the
features of the one before it. For a draft, those are the features that the head has predicted.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ntcompile._compat.dynamo import check
from ntcompile.generation.adapters import caches
from ntcompile.generation.adapters.layers import PagedLayer
from ntcompile.generation.adapters.rope import Frequencies
from ntcompile.generation.batch import Decode, Prefill
from ntcompile.generation.cache.spec import CacheSpec, Heads, PagedKV
from ntcompile.generation.drafters.taps import Taps
from ntcompile.generation.tables import Column


@dataclasses.dataclass(frozen=True)
class Head:
    cache: CacheSpec
    reads_features = True

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, module: Any, window: int | None) -> Head:
        """One token shows what it caches. Its layers join the model's group of that `window`."""
        token, cache = torch.zeros(1, 1, dtype=torch.int64, device=model.device), module.new_cache()
        taps = Taps(model, module.taps)
        taps.model(input_ids=token, use_cache=False)
        features = module.features(taps.take())
        module(model, token, features, token, torch.ones_like(token).bool()[None, None], cache)
        spec, _ = caches.spec_of(cache, rows=1, length=1, source_length=0)
        parts = *(kv.parts for kv in spec.layers), (Heads(1, features.shape[2], features.dtype),)
        return cls(CacheSpec(tuple(PagedKV(own, window) for own in parts)))

    def new_overlay(self) -> Frequencies:
        return Frequencies(())

    def forward(
        self, model: Any, module: Any, pools: Any, states: Any, inputs: Decode | Prefill
    ) -> Tensor:
        *own, (features,) = pools
        if isinstance(inputs, Prefill):
            batch, previous = inputs.batch(), inputs.previous_slots
        else:
            batch, table = inputs.batch(inputs.column(Column.FIRST_DRAFTED)), inputs.groups[0].table
            end = inputs.column(Column.STOP) - 1
            previous = inputs.slots_at(table, inputs.indices - 1, 0, end)
        ((writes, reads, mask),) = batch.groups
        for pool in (pool for parts in own for pool in parts):
            check(pool.shape[0] == features.shape[0])
        cache = Cache(layers=[PagedLayer(parts, writes, reads, batch.length) for parts in own])
        earlier = features[previous][:, :, 0]
        predicted = module(model, batch.tokens, earlier, batch.positions, mask[:, None], cache)[
            :, -1
        ]
        if isinstance(inputs, Decode):
            features[writes[:, -1]] = predicted[:, None].to(features.dtype)
            inputs.append_draft(module.tokens(module.logits(model, predicted).argmax(-1))[:, None])
        return predicted
