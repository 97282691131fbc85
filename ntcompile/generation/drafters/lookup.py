"""Draft what followed the last time that the text ended as it does now."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ntcompile.generation.adapters.rope import Frequencies
from ntcompile.generation.cache.spec import CacheSpec


@dataclasses.dataclass(frozen=True)
class Lookup:
    drafts: int
    # A longer match counts as this long. Of equal matches, the latest wins.
    max_match: int
    cache = CacheSpec(())
    reads_features = False

    def new_overlay(self) -> Frequencies:
        return Frequencies(())

    def forward(self, model: Any, module: Any, pools: Any, states: Any, inputs: Any) -> Tensor:
        rows, last, texts = inputs.rows[:, None], inputs.newest, inputs.texts
        ends = torch.arange(texts.shape[1], device=texts.device)
        is_match, lengths = ends < last, torch.zeros_like(ends)
        for back in range(self.max_match):
            earlier, latest = (texts[rows, (index - back).clamp(min=0)] for index in (ends, last))
            is_match = is_match & (ends >= back) & (earlier == latest)
            lengths = lengths + is_match
        end = (lengths * len(ends) + ends).where(ends < last, 0).amax(1, keepdim=True) % len(ends)
        # Drafts that run into the text's end go on as a loop would.
        offsets = torch.arange(self.drafts, device=texts.device)
        drafts = texts[rows, (end + 1 + offsets % (last - end).clamp(min=1)).minimum(last)]
        inputs.append_draft(drafts, offsets)
        return drafts
