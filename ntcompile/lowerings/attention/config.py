"""The config that the attention kernels share, and the choice of its tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.ops.attention.attention import Attending
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import Config, DeviceInfo

ConfigType = TypeVar("ConfigType", bound="AttentionConfig")


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(Config):
    # The queries and the keys of a block of scores.
    block_m: int
    block_n: int
    # The head sizes, padded to a tile.
    key_size: int
    value_size: int
    additive: bool
    tf32: bool
    # With nothing added to them, scores stay unscaled, and the exponential applies the scale.
    unscaled: bool = False
    # Scores are summed in float64. A chain in float32 errs more than cuBLAS does for few queries.
    exact_scores: bool = False
    # Matmuls are computed as their transposes. A warp group needs 64 rows, which the keys have.
    transposed: bool = False
    largest_block: int = TILE

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        tiles = tuple(tile for tile in (32, 64, 128) if tile <= self.largest_block)
        return {"block_m": tiles, "block_n": tiles, "num_warps": (4, 8), "num_stages": (1, 2, 3, 4)}


def attention_fields(gpu: DeviceInfo, call: Any) -> dict[str, Any]:
    """The config fields that follow from the call."""
    return {
        "key_size": power_of_two(call.key.shape[3], least=MIN_DOT),
        "value_size": power_of_two(call.value.shape[3], least=MIN_DOT),
        "additive": call.mask is not None and call.mask.is_floating_point(),
        "tf32": gpu.tf32 and call.key.dtype == torch.float32,
    }


def stays_unscaled(call: Attending[Tensor], keeps_statistics: bool) -> bool:
    selects = call.mask is None or (call.mask.dtype == torch.bool and call.fill is None)
    # Its shift is rounded once more than the backward's, which float32 would show.
    is_narrow = call.query.itemsize == 2 or not keeps_statistics
    return selects and is_narrow and call.softcap is None and call.softmax_scale() > 0


def fitting_tile(gpu: DeviceInfo, call: Attending[Tensor], most: int, resident: int) -> int:
    """The most positions whose keys and values fit in shared memory `resident` times over."""
    sizes = (power_of_two(tensor.shape[3]) for tensor in (call.key, call.value))
    fitting = gpu.shared_memory // (resident * sum(sizes) * call.key.itemsize)
    return power_of_two(fitting // 2 + 1, least=16, most=most)


def shrinking(config: ConfigType) -> Iterator[ConfigType]:
    """`config`, then ones that need ever less shared memory, which only the compiler knows."""
    yield config
    if config.num_stages > 2:
        yield (config := replace(config, num_stages=2))
    while max(config.block_m, config.block_n) > MIN_DOT:
        if config.block_n >= config.block_m:
            yield (config := replace(config, block_n=config.block_n // 2))
        else:
            yield (config := replace(config, block_m=config.block_m // 2))
    yield replace(config, num_stages=1)
