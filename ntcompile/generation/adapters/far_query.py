"""One query far into a text, to see which keys a model's own masks show it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.modules import WatchedTensor
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.adapters.layers import PagedLayer
from ntcompile.generation.cache.spec import Heads

# A longer window is not tried. It becomes the longest text that the model is served for.
_LONGEST_WINDOW = 1 << 15
_SOURCE_LENGTH = 4


def errors_of(found: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row of logits."""
    found, expected = found.float(), expected.float()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-30)


def is_same(found: Tensor, expected: Tensor) -> bool:
    """For runs of the same shapes, which round alike."""
    return bool(errors_of(found, expected).median() <= max(torch.finfo(expected.dtype).eps, 1e-5))


class FarQuery:
    """All keys are padding but the first, the last, and the two at the edge of each window.

    The key at each distance from the query is in the slot of that number, plus one.
    """

    def __init__(self, model: Any, interface: CausalLM, device: torch.device, least: int) -> None:
        config = model.config.get_text_config(decoder=True)
        declared = (getattr(config, n, None) for n in ("sliding_window", "attention_chunk_size"))
        windows = {w for w in (*interface.cache.windows, *declared) if isinstance(w, int) and w > 0}
        limit = min([interface.max_length, *(w for w in windows if w > _LONGEST_WINDOW)])
        windows = {window for window in windows if window < limit}
        self.model, self.device = model, device
        self.interface = dataclasses.replace(interface, max_length=limit)
        self.length = min(max([least, *(window + 8 for window in windows)]), limit)
        self.distances = torch.arange(self.length, device=device).flip(0)
        edges = [0, self.length - 1, *windows, *(window - 1 for window in windows)]
        self.is_present = torch.isin(self.distances, torch.tensor(edges, device=device))
        self.random = torch.Generator(device).manual_seed(0)
        # Layers of one kind share their keys and values.
        kinds = dict.fromkeys(interface.cache.layers + interface.cache.cross)
        self.pools = {kv: list(map(self._draw, kv.parts)) for kv in kinds}

    def _draw(self, heads: Heads) -> Tensor:
        sizes = self.length + 1, heads.heads, heads.size
        return torch.randn(sizes, generator=self.random, device=self.device, dtype=heads.dtype) / 4

    def _in_window(self, window: int | None) -> Tensor:
        return self.distances < (window or self.length)

    def _logits(
        self, mask: Any, length: Any = None, reads: Any = None, pools: Any = None
    ) -> Tensor:
        length = self.distances[0].clone() if length is None else length
        reads = (self.distances + 1 if reads is None else reads)[None]
        spec, pools = self.interface.cache, pools or self.pools
        token = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        layers = [PagedLayer(pools[kv], token - 1, reads, length) for kv in spec.layers]
        for layer, kv in zip(layers, spec.layers):
            layer.is_sliding = bool(kv.window)
        source = self.distances[None, :_SOURCE_LENGTH] + 1
        cross = [PagedLayer(self.pools[kv], None, source, _SOURCE_LENGTH) for kv in spec.cross]
        zeros = [torch.zeros(1, *s, dtype=dtype, device=self.device) for s, dtype in spec.states]
        cache = self.interface.cache_of(layers, zeros, length)
        return self.interface.logits(self.model, token, token, mask, cache, cross)

    def _our_masks(self, is_present: Tensor, shift: int = 0) -> Any:
        visible = (is_present & self._in_window(w) for w in self.interface.cache.windows)
        return self.interface.masks([mask.roll(shift)[None, None] for mask in visible])

    def _kept(self, drops_keys: bool) -> Tensor:
        """With `drops_keys`, the model may rely on transformers' cache to apply its one window."""
        windows = self.interface.cache.windows
        return self._in_window(windows[0] if drops_keys and len(windows) == 1 else None)

    def takes_our_masks(self, drops_keys: bool) -> bool:
        """Whether its own masks are the same as ours, and it has no other use for the length."""
        length = self.distances[0].clone().as_subclass(WatchedTensor)
        ours = self._logits(self._our_masks(self.is_present), length)
        theirs = self._logits((self.is_present & self._kept(drops_keys))[None].long())
        return not length.is_read and is_same(ours, theirs)

    def ignores_its_mask(self) -> bool:
        mask = self.is_present[None].long()
        return is_same(self._logits(mask), self._logits(torch.ones_like(mask)))

    def applies_its_windows(self) -> bool:
        """If not, only transformers' cache does, by dropping keys between two steps."""
        slots = torch.arange(self.length + 1, device=self.device)[:, None, None]
        changed = {
            kv: [pool.where(slots <= (kv.window or self.length), -pool) for pool in pools]
            for kv, pools in self.pools.items()
        }
        mask = self.is_present[None].long()
        return is_same(self._logits(mask, pools=changed), self._logits(mask))

    def error_among_other_keys(self, drops_keys: bool) -> float:
        """A model that knows only a dynamic cache may take the last key for the query's own."""
        half = self.length // 2
        length, reads = self.distances[half].clone(), self.distances + 1
        is_present = self.is_present & (self.distances < length) | (self.distances == length)
        shown = is_present & self._kept(drops_keys)
        theirs = self._logits(shown[None, half:].long(), length, reads[half:])
        shift = -(half // 2)
        ours = self._logits(self._our_masks(is_present, shift), length, reads.roll(shift))
        return float(errors_of(ours, theirs))
