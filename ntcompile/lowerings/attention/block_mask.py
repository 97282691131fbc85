"""Classify a mask's blocks, then list the full and the partial ones of each row or column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, looped, power_of_two, tiled
from ntcompile.lowerings.attention.masking import apply_mask, masking_operands
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import BlockMask
from ntcompile.ops.arithmetic import INFINITY, Tile
from ntcompile.ops.attention.masking import FULL, NEGLIGIBLE, PARTIAL, TILE
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

_HIDDEN, _PARTLY_VISIBLE, _PLAIN = 0, 1, 2


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(Config):
    block_m: int
    blocks: int
    additive: bool
    # A finite bias hides a key only in comparison with the rest of its row.
    finite: bool


def classify_arrangement(config: ClassifyConfig, tensors: Operands) -> Operands:
    return {
        "kinds": looped(tiled(tensors["kinds"], config.blocks), 3),
        "mask": looped(tiled(tensors["mask"], config.block_m, config.blocks * TILE), 3),
    }


def _bias(
    config: ClassifyConfig, mask: Tile, step: Tile, fill: Tile, lower: Tile, upper: Tile
) -> Tile:
    queries = mask[step].offsets(2)[:, None]
    keys = mask[step].offsets(3)[None, :]
    inside = (queries < mask.source.shape[2]) & (keys < mask.source.shape[3])
    zeros = ntl.zeros((config.block_m, config.blocks * TILE), ntl.float32)
    return apply_mask(config, zeros, mask, step, fill, keys - queries, lower, upper, inside)


def _per_block(config: ClassifyConfig, flags: Tile) -> Tile:
    columns = ntl.sum(ntl.cast(flags, ntl.int32), 0)
    return ntl.sum(ntl.reshape(columns, (config.blocks, TILE)), 1)


def _kinds(
    config: ClassifyConfig, mask: Tile, fill: Tile, lower: Tile, upper: Tile
) -> Iterator[tuple[Tile, Tile]]:
    """Each step along the keys, and the kinds of its blocks."""
    if config.finite:
        row_max = ntl.full((config.block_m,), -INFINITY, ntl.float32)
        for step in range(mask.shape[0]):
            row_max = ntl.maximum(
                row_max, ntl.max(_bias(config, mask, step, fill, lower, upper), 1)
            )
    for step in range(mask.shape[0]):
        bias = _bias(config, mask, step, fill, lower, upper)
        hidden = bias == -INFINITY
        if config.finite:
            hidden |= bias - row_max[:, None] < NEGLIGIBLE
        kind = ntl.where(_per_block(config, ~hidden) > 0, _PARTLY_VISIBLE, _HIDDEN)
        if config.block_m == TILE:
            kind = ntl.where(_per_block(config, bias == 0) == TILE * TILE, _PLAIN, kind)
        yield step, kind


def classify_application(config, kinds, mask, fill, lower, upper) -> None:
    for step, kind in _kinds(config, mask, fill, lower, upper):
        kinds[step] = kind


def few_arrangement(config: ClassifyConfig, tensors: Operands) -> Operands:
    return {
        "mask": looped(tiled(tensors["mask"], config.block_m, config.blocks * TILE), 3),
        "block_mask": as_pointer(tensors["block_mask"]),
    }


def few_application(config, mask, block_mask, fill, lower, upper) -> None:
    """For fewer queries than a tile, and a mask that all heads share. No block is full."""
    pdl_begin(config)
    length, places = block_mask.source.shape[3], ntl.arange(0, config.blocks)
    start = block_mask.source.data_ptr() + ntl.program_id(0) * block_mask.source.stride(0)
    for first in range(0, 4 * length, config.blocks):  # Two lines, of two lists each.
        ntl.store(start + first + places, 0, mask=first + places < 4 * length)
    ntl.debug_barrier()
    # The sole line is given twice.
    lists = start + PARTIAL * length + ntl.arange(0, 2)[:, None] * block_mask.source.stride(1)
    count = ntl.zeros((1, 1), ntl.int32)
    for step, kind in _kinds(config, mask, fill, lower, upper):
        slots = count + ntl.cumsum(kind, 0)[None, :]
        ntl.store(lists + slots, (step * config.blocks + places)[None, :], mask=kind[None, :] > 0)
        count += ntl.sum(kind, 0)
    ntl.store(lists, count)


@dataclass(frozen=True, kw_only=True)
class ListConfig(Config):
    blocks: int


def list_arrangement(config: ListConfig, tensors: Operands) -> Operands:
    return {
        "kinds": looped(tiled(tensors["kinds"], config.blocks), 2).squeeze((2, 3)),
        "block_mask": as_pointer(tensors["block_mask"]),
    }


def _write_list(config: ListConfig, start: Tile, chosen: Tile, length: Tile) -> None:
    indices = ntl.arange(0, config.blocks)
    flags = ntl.cast(chosen, ntl.int32)
    count = ntl.sum(flags, 0)
    so_far = ntl.cumsum(flags, 0)
    slots = ntl.where(chosen, so_far, count + indices + 1 - so_far)
    ntl.store(start, count)
    ntl.store(start + slots, indices * flags, mask=indices < length)


def list_application(config, kinds, block_mask) -> None:
    kind_sum = ntl.zeros((config.blocks,), ntl.int32)
    for head in range(kinds.shape[0]):
        kind_sum += ntl.cast(kinds[head], ntl.int32)
    full = kind_sum == _PLAIN * kinds.shape[0]
    length = kinds.source.shape[3]
    start = block_mask.source.data_ptr() + ntl.program_id(0) * 2 * (length + 1)
    _write_list(config, start + FULL * (length + 1), full, length)
    _write_list(config, start + PARTIAL * (length + 1), (kind_sum > 0) & ~full, length)


CLASSIFY_KERNEL = Kernel(
    "classify_block_mask",
    classify_arrangement,
    classify_application,
    kinds="batch heads down across",
    mask="batch heads queries keys",
)
FEW_KERNEL = Kernel(
    "step_block_mask",
    few_arrangement,
    few_application,
    mask="batch _ queries keys",
    block_mask="batch _ _ entries",
)
LIST_KERNEL = Kernel(
    "list_block_mask",
    list_arrangement,
    list_application,
    kinds="batch lines heads length",
    block_mask="entries",
)


@lowers(BlockMask)
def lower(gpu: DeviceInfo, call: BlockMask[Tensor], outputs: list[Tensor]) -> Candidates:
    mask = call.mask[:, :1] if call.mask.stride(1) == 0 else call.mask
    queries, keys = mask.shape[2:]
    down, across = triton.cdiv(queries, TILE), triton.cdiv(keys, TILE)
    kinds = mask.new_empty((*mask.shape[:2], down, across), dtype=torch.int8)
    rows = power_of_two(queries, most=TILE)
    additive = mask.is_floating_point()
    classify = ClassifyConfig(
        block_m=rows,
        blocks=64 if rows == 1 else 4 * TILE // max(rows, 8),
        additive=additive,
        finite=additive or call.fill is not None,
        num_warps=8,
    )
    operands = {"mask": mask, **masking_operands(call, queries, keys)}
    if queries < TILE and mask.shape[1] == 1 and not call.by_keys:
        yield [FEW_KERNEL(replace(classify, pdl=gpu.has_pdl), block_mask=outputs[0], **operands)]
    lines = kinds.permute(0, 3, 1, 2) if call.by_keys else kinds.permute(0, 2, 1, 3)
    lines = lines.expand(-1, outputs[0].shape[1], -1, -1)
    listing = ListConfig(blocks=power_of_two(lines.shape[3], least=128))
    yield [
        CLASSIFY_KERNEL(classify, kinds=kinds, **operands),
        LIST_KERNEL(listing, kinds=lines, block_mask=outputs[0].flatten()),
    ]
