"""Shift a full sliding window's keys and values by one slot, in place."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, power_of_two
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import CachedAttention
from ntcompile.ops.arithmetic import Tile
from ntcompile.runtime import Config, DeviceInfo, Kernel, Launch, Operands

# One sector of memory.
_SECTOR_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class RollConfig(Config):
    block_m: int
    block_n: int
    strips: int


def arrangement(config: RollConfig, tensors: Operands) -> Operands:
    """A program owns a strip of one head through all slots, so no other writes what it reads."""
    return {
        name: as_pointer(tensor)[:, :, :1, :1].squeeze(2).expand((-1, -1, config.strips))
        for name, tensor in tensors.items()
    }


def _roll(config: RollConfig, cache: Tile) -> None:
    program = ntl.program_id(0) // config.strips
    columns = ntl.program_id(0) % config.strips * config.block_n + ntl.arange(0, config.block_n)
    strip = cache.source.data_ptr() + columns[None, :] * cache.source.stride(3)
    strip += program // cache.source.shape[1] * cache.source.stride(0)
    strip += program % cache.source.shape[1] * cache.source.stride(1)
    inside = columns[None, :] < cache.source.shape[3]
    length = cache.source.shape[2]
    first = ntl.load(strip, mask=inside)
    for start in range(0, length - 1, config.block_m):
        slots = start + ntl.arange(0, config.block_m)[:, None]
        moves = inside & (slots < length - 1)
        following = ntl.load(strip + (slots + 1) * cache.source.stride(2), mask=moves)
        ntl.debug_barrier()
        ntl.store(strip + slots * cache.source.stride(2), following, mask=moves)
    ntl.store(strip + (length - 1) * cache.source.stride(2), first, mask=inside)


def application(config, key, value) -> None:
    pdl_begin(config)
    _roll(config, key)
    _roll(config, value)


KERNEL = Kernel(
    "roll_cache", arrangement, application, key="batch heads keys K", value="batch heads keys V"
)


def roll(gpu: DeviceInfo, call: CachedAttention[Tensor]) -> Launch:
    size, block_n = max(call.key.shape[3], call.value.shape[3]), _SECTOR_BYTES // call.key.itemsize
    config = RollConfig(
        block_m=power_of_two(call.key.shape[2], most=1024),
        block_n=block_n,
        strips=triton.cdiv(size, block_n),
        num_warps=8,
        pdl=gpu.has_pdl,
    )
    return KERNEL(config, key=call.key, value=call.value)
