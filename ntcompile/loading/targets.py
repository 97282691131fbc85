"""Which of a model's weights a checkpoint holds quantised, and reading each of them whole.

The tensors decide, and not the config's lists of layers, which each maker matches in its own way.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ntcompile._compat.checkpoints import Names, Place
from ntcompile.loading.files import CheckpointError, Files, Stored, key_of, name_of, require_scheme
from ntcompile.loading.formats import Format
from ntcompile.loading.modules import PackedWeight
from ntcompile.loading.packing import WHOLE_INPUT, Packed
from ntcompile.ops.gemm.codebooks import Blockwise
from ntcompile.ops.parts import flatten, leaves_of, map_operands, unflatten


@dataclass
class Target:
    """A parameter of the model, and the weights in the checkpoint that make it up."""

    name: str
    # (N, K), or (experts, N, K).
    shape: tuple[int, ...]
    is_transposed: bool
    is_embedding: bool
    # For each part of its rows, and each expert that is stored by itself: the name and its place.
    sources: dict[tuple[int, int], tuple[str, Place]] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    def keys(self, files: Files, format: Format) -> dict[str, str]:
        """Its tensors' keys in the checkpoint, by what they would be with the model's prefixes."""
        pairs = itertools.product(self.sources.values(), ("weight", *format.roles))
        keys = {key_of(place.renamed, role): key_of(name, role) for (name, place), role in pairs}
        return {renamed: key for renamed, key in keys.items() if key in files.handles}

    def read(self, files: Files, format: Format, device: torch.device) -> PackedWeight:
        _, place = next(iter(self.sources.values()))
        *stack, n, k = self.shape
        shape = (n // place.parts, k) if place.is_stacked else self.shape

        def read_one(part: int, expert: int) -> Packed:
            if (part, expert) not in self.sources:
                raise CheckpointError(
                    f"the checkpoint lacks the codes of expert {expert} of {self.name}"
                )
            name, own = self.sources[part, expert]
            modules = tuple(each.rpartition(".")[0] for each in (name, own.renamed))
            kind = self.is_transposed, self.is_embedding
            return format.read(Stored(files, name, modules, shape, *kind, device))

        if not place.is_stacked:
            parts = [read_one(0, 0)]
        else:
            parts = [
                self._stacked([read_one(part, expert) for expert in range(*stack)])
                for part in range(place.parts)
            ]
        weights, roundings, orders = zip(*parts)
        rounding = roundings[0]
        if stack:
            rounding = _merging_parts(self._stacked_rounding(roundings, -2), stack)
        return PackedWeight(weights, rounding, _merging_parts(_stacked_orders(orders, -2), stack))

    def _stacked(self, experts: list[Packed]) -> Packed:
        weights, roundings, orders = zip(*experts)
        operands, texts = zip(*map(flatten, weights))
        is_alike = len(set(texts)) == 1
        if is_alike and isinstance(weights[0], Blockwise) and weights[0].table is not None:
            is_alike = all(torch.equal(each.table, weights[0].table) for each in weights)
        require_scheme(is_alike, f"experts of different schemes, as in {self.name}")
        weight = unflatten([torch.stack(each) for each in zip(*operands)], texts[0])
        return Packed(weight, self._stacked_rounding(roundings, 0), _stacked_orders(orders, 0))

    def _stacked_rounding(self, roundings: tuple[Any, ...], dim: int) -> Any:
        operands, texts = zip(*map(flatten, roundings))
        require_scheme(len(set(texts)) == 1, f"experts of different activations, as in {self.name}")
        is_whole = roundings[0] is not None and roundings[0].group == WHOLE_INPUT
        require_scheme(not is_whole, "experts with a dynamic scale for a whole input")
        stacks = (torch.cat([each.view(-1, 1, 1) for each in own], dim) for own in zip(*operands))
        return unflatten(list(stacks), texts[0])


def _merging_parts(tree: Any, stack: list[int]) -> Any:
    """Gate and up were calibrated on one input, so the first part's tensors usually serve both."""
    is_alike = all((tensor == tensor[..., :1, :]).all() for tensor in leaves_of(tree))
    kept = slice(1 if is_alike else None)
    return map_operands(tree, lambda each: each[..., kept, :].expand(*stack, -1, -1).contiguous())


def _stacked_orders(orders: tuple[Any, ...], dim: int) -> Any:
    if (some := next((order for order in orders if order is not None), None)) is None:
        return None
    return torch.stack([some.sort().values if order is None else order for order in orders], dim)


def _target(model: nn.Module, name: str) -> Target | None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    if (parameter := getattr(module, attribute)).ndim < 2 or not parameter.is_floating_point():
        return None
    is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    shape = tuple((parameter.mT if is_transposed else parameter).shape)
    return Target(name, shape, is_transposed, isinstance(module, nn.Embedding))


def find_targets(
    model: nn.Module, files: Files, format: Format, key_mapping: dict[str, str] | None
) -> list[Target]:
    """Weights that the model has no place for are left out, as transformers leaves them."""
    pairs = itertools.product(files.handles, format.roles)
    by_role = filter(None, itertools.starmap(name_of, pairs))
    names, targets = Names(model, key_mapping), dict[str, Any]()
    modules = {name for name, _ in model.named_modules() if "." in name}
    for name in dict.fromkeys([*by_role, *filter(files.holds_bytes, files.handles)]):
        if (place := names.place_of(name)) is None:
            # Such as the scales by which AWQ may divide an activation.
            keys = [key for role in format.roles if (key := key_of(name, role)) in files.handles]
            is_lone = len(keys) == 1 and name not in files.handles and name.endswith(".weight")
            require_scheme(not (is_lone and name.rsplit(".", 2)[0] in modules), "".join(keys))
            continue
        if place.parameter not in targets:
            targets[place.parameter] = _target(model, place.parameter)
        if (target := targets[place.parameter]) is not None:
            steps = " and ".join(place.steps)
            require_scheme(not steps, f"a quantised {name}, which transformers loads by {steps}")
            expert = int(re.findall(r"\.(\d+)\.", name)[-1]) if place.is_stacked else 0
            target.sources[place.part, expert] = name, place
    return list(filter(None, targets.values()))
