"""Draft with a smaller model that has the same vocabulary."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from ntcompile.generation.batch import Decode, Prefill
from ntcompile.generation.cache.spec import CacheSpec
from ntcompile.generation.protocols import Interface, Overlay


@dataclasses.dataclass(frozen=True)
class Assistant:
    interface: Interface
    reads_features = False

    @property
    def cache(self) -> CacheSpec:
        return self.interface.cache

    def new_overlay(self) -> Overlay:
        return self.interface.new_overlay()

    def forward(
        self, model: Any, module: Any, pools: Any, states: Any, inputs: Decode | Prefill
    ) -> Tensor:
        batch = inputs.batch()
        positions = batch.positions.clamp(max=min(self.interface.max_length - 1, 1 << 30))
        logits = self.interface.forward(module, pools, states, batch._replace(positions=positions))
        if isinstance(inputs, Prefill):
            return logits
        choices = logits.argmax(-1).view(-1, inputs.span)
        place = (inputs.newest - inputs.indices[:, :1]).clamp(max=inputs.span - 1)
        inputs.append_draft(choices.gather(1, place))
        return choices
