"""LoRA adapters as the engine runs them: copied into slots, whose addresses are fixed.

A compiled step reads the slots, and knows no adapter's name or scale. So another adapter of the
same shape needs neither a compile nor a new CUDA graph.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ntcompile._compat import foreach
from ntcompile._compat.modules import children_of, module_at, shallow_copy
from ntcompile.ops import Checksum
from ntcompile.ops.base import widen
from ntcompile.ops.gemm.gathered import gathered_product

# More than a step has, so that no graph is guarded against reaching it.
_MAX_TOKENS = 1 << 13


class Site(NamedTuple):
    """A layer that may have an adapter. With a rank of zero, it has none."""

    path: str
    inputs: int
    outputs: int
    rank: int
    dtype: torch.dtype | None

    @property
    def nbytes(self) -> int:
        return self.rank * (self.inputs + self.outputs) * (self.dtype.itemsize if self.dtype else 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """All that a compiled step knows of its adapters. With one slot, its rows share an adapter."""

    sites: tuple[Site, ...]
    slots: int = 1
    # The layers that see only the tokens whose logits are wanted.
    heads: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """At the layout's site `sites[i]`, it adds `x @ downs[i].T @ ups[i].T * scales[i]`."""

    layout: Layout
    sites: tuple[int, ...]
    downs: Sequence[Tensor]
    ups: Sequence[Tensor]
    scales: tuple[float, ...]

    def digest(self, device: torch.device) -> bytes:
        """Of every bit that it adds to a model."""
        weights = [*self.downs, *self.ups]
        digest = hashlib.blake2b(repr((self.sites, self.scales)).encode(), digest_size=16)
        digest.update(repr([(*weight.shape, weight.dtype) for weight in weights]).encode())
        if weights:
            words = torch.cat([weight.flatten().view(torch.uint8) for weight in weights])
            words = words if len(words) % 4 else words.view(torch.int32)
            digest.update(Checksum(words=words).run_on(device)[0].cpu().numpy().tobytes())
        return digest.digest()


class Adapted(nn.Module):
    """It stands in for a LoRA layer. With `ids`, the weights are stacks, and rows choose theirs."""

    def __init__(self, down: Any = None, up: Any = None, ids: Tensor | None = None) -> None:
        super().__init__()
        self.down, self.up, self.ids = down, up, ids
        self.training = False

    def around(self, layer: nn.Module) -> Adapted:
        copy = shallow_copy(self)
        children_of(vars(copy))["base_layer"] = children_of(vars(layer))["base_layer"]
        return copy

    # Models read these of their linear layers.
    weight = property(lambda self: self.base_layer.weight)
    bias = property(lambda self: self.base_layer.bias)
    in_features = property(lambda self: self.base_layer.in_features)
    out_features = property(lambda self: self.base_layer.out_features)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = self.base_layer(x, *args, **kwargs)  # type: ignore[operator]
        if self.down is None:
            return result
        if self.ids is None:
            update = _update(x, self.down, self.up)
        else:
            rows = x.reshape(-1, x.shape[-1])
            update = self._mixed_update(rows, self.ids[: rows.shape[0]]).view(result.shape)
        return (result + update).to(result.dtype)

    def _mixed_update(self, x: Tensor, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return gathered_product(gathered_product(x, self.down, ids), self.up, ids)
        # Eager would copy the weights for each row.
        update = widen(self.up.new_empty(len(x), self.up.shape[1]))
        for slot in set(ids.tolist()):
            is_own = ids == slot
            update[is_own] = _update(x[is_own], self.down[slot], self.up[slot]).to(update.dtype)
        return update


def _update(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return F.linear(F.linear(x.to(down.dtype), down), up)


class Bank:
    """The slots of one layout. An adapter stays in its slot until another one needs that."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        # The slot of each of a step's tokens, and of each whose logits are wanted.
        self._ids = [torch.zeros(_MAX_TOKENS, dtype=torch.int32, device=device) for _ in range(2)]
        self._listed: list[Any] = [None, None]
        self._stacks: dict[int, list[Tensor]] = {}
        self._layers: dict[str, Adapted] = {}
        for index, (path, inputs, outputs, rank, dtype) in enumerate(layout.sites):
            if not rank:
                self._layers[path] = Adapted()
                continue
            shapes = (layout.slots, rank, inputs), (layout.slots, outputs, rank)
            self._stacks[index] = down, up = [
                torch.zeros(shape, dtype=dtype, device=device) for shape in shapes
            ]
            if layout.slots == 1:
                self._layers[path] = Adapted(down[0].detach(), up[0].detach())
            else:
                self._layers[path] = Adapted(down, up, self._ids[path in layout.heads])
        self._views: dict[int, dict[int, list[Tensor]]] = {}
        # The least recently used comes first.
        self._slots: OrderedDict[Adapter, int] = OrderedDict()

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._ids, *(stack for pair in self._stacks.values() for stack in pair)]

    def layers_for(self, model: nn.Module) -> dict[str, nn.Module]:
        """What to run in place of the model's LoRA layers."""
        return {path: layer.around(module_at(model, path)) for path, layer in self._layers.items()}

    def forget(self, adapter: Adapter | None = None) -> None:
        """It is copied again when it is next needed. By default, all are."""
        if adapter is None:
            self._slots.clear()
        else:
            self._slots.pop(adapter, None)

    def select(self, tokens: list[tuple[Adapter, int]], outputs: list[tuple[Adapter, int]]) -> None:
        """For the next step: whose its tokens are, and its outputs, as runs of these lengths."""
        adapters = dict.fromkeys(adapter for adapter, _ in tokens)
        for adapter in adapters.keys() & self._slots.keys():
            self._slots.move_to_end(adapter)
        for adapter in (adapter for adapter in adapters if adapter not in self._slots):
            if len(self._slots) == self.layout.slots:
                self._slots.popitem(last=False)
            slot = min(set(range(self.layout.slots)).difference(self._slots.values()))
            self._copy(adapter, slot)
            self._slots[adapter] = slot
        if self.layout.slots > 1:
            self._list(0, tokens)
            if self.layout.heads:
                self._list(1, outputs)

    def _list(self, place: int, runs: list[tuple[Adapter, int]]) -> None:
        listed = [(self._slots[adapter], count) for adapter, count in runs]
        if listed and listed != self._listed[place]:
            ids = torch.from_numpy(np.repeat(*np.array(listed, np.int32).T))
            self._ids[place][: len(ids)].copy_(ids, non_blocking=True)
            self._listed[place] = listed

    def _copy(self, adapter: Adapter, slot: int) -> None:
        if slot not in self._views:
            self._views[slot] = {i: [s[slot] for s in pair] for i, pair in self._stacks.items()}
        views, sites = self._views[slot], self.layout.sites
        downs, ups, is_whole = [], [], len(adapter.sites) == len(views)
        for index, weight in zip(adapter.sites, adapter.downs):
            (down, up), rank = views[index], weight.shape[0]
            if rank != sites[index].rank:
                down, up, is_whole = down[:rank], up[:, :rank], False
            downs.append(down)
            ups.append(up)
        if not is_whole:
            foreach.zero([view for pair in views.values() for view in pair])
        if downs:
            foreach.copy([*downs, *ups], [*adapter.downs, *adapter.ups])
        # Training leaves `up` small, and in float16 a scale could round it away.
        if any(scale != 1 for scale in adapter.scales):
            foreach.multiply(downs, list(adapter.scales))
