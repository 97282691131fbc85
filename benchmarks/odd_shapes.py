"""Decode steps of shapes that no table of tiles was tuned to, drawn from a fixed seed."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from replayed import Replayed

from ntcompile.tools.models import random_model

_BATCHES = 1, 1, 1, 2, 3, 3, 5, 6, 7, 9, 11, 13, 17, 23, 29, 33, 41, 57, 64, 100


@dataclasses.dataclass(frozen=True)
class OddLlama:
    """A builder."""

    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int

    def __call__(self) -> Any:
        config = transformers.LlamaConfig(
            hidden_size=self.width,
            intermediate_size=self.inner,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            num_hidden_layers=4,
            vocab_size=20_008,
        )
        return random_model(config, "cuda", torch.bfloat16, "sdpa")


def odd_steps() -> Iterator[tuple[str, OddLlama, Replayed]]:
    draw = random.Random(0)
    for batch in _BATCHES:
        kv_heads, group = draw.choice([1, 2, 3, 5, 6]), draw.choice([3, 5, 7])
        heads, head_size = kv_heads * group, draw.choice([64, 80, 96, 128])
        # transformers wants a multiple of the heads.
        width = heads * 8 * draw.randint(80 // heads + 1, 600 // heads)
        inner, slots = 8 * draw.randint(width // 4, width // 2), draw.randint(300, 3000)
        model = OddLlama(width, inner, heads, kv_heads, head_size)
        name = f"batch {batch}, {width} x {inner}, {heads}/{kv_heads} heads of {head_size}"
        yield name, model, Replayed(batch, filled=slots * 2 // 3, slots=slots, checked_steps=8)
