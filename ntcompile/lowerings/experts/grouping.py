"""A counting sort of the pairs of a token and an id, into tiles that each have one expert.

`pairs` has a row for each tile, and `experts` an entry. What is unused of either is -1.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, looped, power_of_two, tiled
from ntcompile.lowerings.experts.stacks import expert_of
from ntcompile.ops.arithmetic import Tile
from ntcompile.runtime import Config, Kernel, Launch, Operands


@dataclass(frozen=True, kw_only=True)
class GroupingConfig(Config):
    num_experts: int
    bounds: str
    block_m: int
    # The ids that are read at a time.
    block_n: int

    @property
    def bins(self) -> int:
        """One more than the experts, for the ids that have none."""
        return power_of_two(self.num_experts + 1, least=32)


def arrangement(config: GroupingConfig, tensors: Operands) -> Operands:
    """A program for each expert. Each reads all the ids, so none waits for another."""
    ids = looped(tiled(tensors["ids"].flatten(), config.block_n), 0).expand((config.num_experts,))
    return {"ids": ids, **{name: as_pointer(tensors[name]) for name in ("pairs", "experts")}}


def _bins(config: GroupingConfig, ids: Tile, step: Tile) -> tuple[Tile, Tile]:
    places = step * config.block_n + ntl.arange(0, config.block_n)
    expert, exists = expert_of(config, ids[step])
    inside = places < ids.source.shape[0] * ids.source.shape[1]
    return places, ntl.where(inside & exists, expert, config.num_experts)


def application(config, ids, pairs, experts) -> None:
    own, bins = ntl.program_id(0), ntl.arange(0, config.bins)
    counts = ntl.zeros((config.bins,), ntl.int32)
    for step in range(ids.shape[0]):
        _, chosen = _bins(config, ids, step)
        counts += ntl.histogram(chosen, config.bins)
    tiles = (counts + (config.block_m - 1)) // config.block_m
    first = ntl.sum(ntl.where(bins < own, tiles, 0))
    end = first + ntl.sum(ntl.where(bins == own, tiles, 0))

    filled = first * config.block_m
    for step in range(ids.shape[0]):
        places, chosen = _bins(config, ids, step)
        is_own = ntl.cast(chosen == own, ntl.int32)
        targets = filled + ntl.cumsum(is_own, 0) - 1
        ntl.store(pairs.source.data_ptr() + targets, places, mask=chosen == own)
        filled += ntl.sum(is_own)
    rest = filled + ntl.arange(0, config.block_m)
    ntl.store(pairs.source.data_ptr() + rest, -1, mask=rest < end * config.block_m)

    for tile in range(first, end):
        ntl.store(experts.source.data_ptr() + tile, own)
    if own == config.num_experts - 1:
        for unused in range(end, experts.source.shape[0]):
            ntl.store(experts.source.data_ptr() + unused, -1)


KERNEL = Kernel(
    "group_by_expert", arrangement, application, ids="tokens TOP", pairs="tiles M", experts="tiles"
)


def launch(ids: Tensor, **fields: Any) -> Launch:
    """Each expert that has a pair may leave one tile partly empty."""
    num_warps = 8 if ids.numel() > 1024 else 4
    config = GroupingConfig(**fields, block_n=256 * num_warps, num_warps=num_warps)
    tiles = triton.cdiv(ids.numel(), config.block_m) + min(config.num_experts, ids.numel())
    pairs = ids.new_empty((tiles, config.block_m), dtype=torch.int32)
    return KERNEL(config, ids=ids, pairs=pairs, experts=pairs.new_empty(tiles))
