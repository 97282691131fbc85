"""One query far into a text, to see which keys a model's own masks show it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from ntcompile._compat.modules import WatchedTensor
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.cache.spec import Heads

# A longer window is not tried. It becomes the longest text that the model is served for.
_LONGEST_WINDOW = 1 << 15
_LEAST_LENGTH = 256


def errors_of(found: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row of logits."""
    found, expected = found.float(), expected.float()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-30)


def is_same(found: Tensor, expected: Tensor) -> bool:
    """For runs of the same shapes, which round alike."""
    return bool(errors_of(found, expected).median() <= max(torch.finfo(expected.dtype).eps, 1e-5))


class _FilledLayer(StaticLayer):
    def __init__(self, states: list[Tensor], is_sliding: bool, length: Tensor) -> None:
        self.states, self.is_sliding, self.cumulative_length = states, is_sliding, length
        self.max_cache_len, self.is_initialized = states[0].shape[2], True

    def update(self, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        return tuple(self.states)


class FarQuery:
    """All keys are padding but the first, the last, and the two at the edge of each window."""

    def __init__(self, model: Any, interface: CausalLM, device: torch.device) -> None:
        config = model.config.get_text_config(decoder=True)
        declared = (getattr(config, n, None) for n in ("sliding_window", "attention_chunk_size"))
        windows = {w for w in (*interface.cache.windows, *declared) if isinstance(w, int) and w > 0}
        limit = min([interface.max_length, *(w for w in windows if w > _LONGEST_WINDOW)])
        windows = {window for window in windows if window < limit}
        self.model, self.device = model, device
        self.interface = dataclasses.replace(interface, max_length=limit)
        self.length = min(max([_LEAST_LENGTH, *(window + 8 for window in windows)]), limit)
        self.distances = torch.arange(self.length, device=device).flip(0)
        edges = [0, self.length - 1, *windows, *(window - 1 for window in windows)]
        self.is_present = torch.isin(self.distances, torch.tensor(edges, device=device))
        self.random = torch.Generator(device).manual_seed(0)
        # The layers of a group share their keys and values.
        self.states = {
            kv: [self._draw(kv.key), self._draw(kv.value)] for kv in interface.cache.layers
        }

    def _draw(self, heads: Heads) -> Tensor:
        sizes = 1, heads.heads, self.length, heads.size
        return torch.randn(sizes, generator=self.random, device=self.device, dtype=heads.dtype) / 4

    def _in_window(self, window: int | None) -> Tensor:
        return self.distances < (window or self.length)

    def _logits(self, states: dict[Any, list[Tensor]], mask: Any, length: Any = None) -> Tensor:
        length = self.distances[0].clone() if length is None else length
        layers = self.interface.cache.layers
        filled = [_FilledLayer(states[kv], bool(kv.window), length) for kv in layers]
        zeros = [
            torch.zeros(1, *shape, dtype=dtype, device=self.device)
            for shape, dtype in self.interface.cache.states
        ]
        cache = self.interface.cache_of(filled, zeros, length)
        token = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        return self.interface.logits(self.model, token, token, mask, cache)

    def takes_our_masks(self) -> bool:
        """Whether its own masks are the same as ours, and it has no other use for the length."""
        length = self.distances[0].clone().as_subclass(WatchedTensor)
        visible = (self.is_present & self._in_window(w) for w in self.interface.cache.windows)
        ours = self._logits(
            self.states, self.interface.masks([v[None, None] for v in visible]), length
        )
        theirs = self._logits(self.states, self.is_present[None].long())
        return not length.is_read and is_same(ours, theirs)

    def applies_its_windows(self) -> bool:
        """If not, only transformers' cache does, by dropping keys between two steps."""
        changed = {
            kv: [tensor.where(self._in_window(kv.window)[:, None], -tensor) for tensor in pair]
            for kv, pair in self.states.items()
        }
        return is_same(
            *(self._logits(s, self.is_present[None].long()) for s in (changed, self.states))
        )
