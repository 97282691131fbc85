"""Attention for few queries, split over the keys so that it fills the GPU.

The queries of all heads that share a KV head are the rows of one matmul. The splits take the
visible blocks in turns, so they share the filled part of a cache evenly, whatever its size.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.arranging import as_pointer, broadcast, looped, tiled
from ntcompile.lowerings.attention import paging
from ntcompile.lowerings.attention.config import AttentionConfig
from ntcompile.lowerings.attention.grid import HEADS
from ntcompile.lowerings.attention.new_token import (
    SHAPES,
    NewTokenConfig,
    assert_inside,
    capacity,
    prepare,
    slot_of,
    table_row,
    write,
)
from ntcompile.lowerings.attention.paging import look_up, row_address
from ntcompile.lowerings.attention.softmax import accumulate, start
from ntcompile.lowerings.attention.sweep import sweep, visible_blocks
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait, prefetch_rows
from ntcompile.ops.arithmetic import Tile, rounded
from ntcompile.ops.attention.masking import PARTIAL, TILE
from ntcompile.runtime import Kernel, Operands


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(AttentionConfig, NewTokenConfig):
    programs_per_sm: int
    # The bytes of a key and of a value, if they are fetched while the previous kernel runs.
    key_prefetch: int = 0
    value_prefetch: int = 0

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        schedule = {"num_warps": (2, 4, 8), "num_stages": (1, 2, 3, 4)}
        return {"block_n": (32, 64), "programs_per_sm": (1, 2, 4, 8), **schedule}


def arrangement(config: DecodeConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, kv_heads, row tiles, splits]`."""

    def of_split(name: str, *tile: int) -> Any:
        tiles = tensors[name].tile((1, 1, config.block_m, 1, *tile))
        tiles.dtype = tiles.dtype.squeeze((0, 1, 3))
        return tiles.squeeze(4) if tile else tiles

    arranged = {
        "split_acc": of_split("split_acc", config.value_size),
        "split_max": of_split("split_max"),
        "split_sum": of_split("split_sum"),
    }
    grid = arranged["split_max"].shape
    for name in tensors.keys() - arranged.keys():
        tensor, size = tensors[name], config.value_size if "value" in name else config.key_size
        if name == "query":
            tiles = tiled(tensor.flatten(2, 4), config.block_m, size)
        elif name in ("key", "value"):
            tiles = looped(tiled(tensor, config.block_n, size), 2)
        elif name == "mask":
            tiles = looped(tiled(tensor.flatten(2, 4), config.block_m, config.block_n), 3)
        else:
            tiles = tiled(tensor, 1, size) if name.startswith(("new_", "norm")) else None
        arranged[name] = as_pointer(tensor) if tiles is None else broadcast(tiles, grid)
    return arranged


def _prefetch(
    config: DecodeConfig, key: Tile, value: Tile, page: Tile, head: Tile, slots: Tile, wanted: Tile
) -> None:
    prefetch_rows(row_address(key, page, head, slots), wanted, config.key_prefetch)
    prefetch_rows(row_address(value, page, head, slots), wanted, config.value_prefetch)


def _write(
    config: DecodeConfig, key: Tile, value: Tile, paged: bool, position: Tile,
    batch: Tile, head: Tile, new_key: Tile, new_value: Tile,
) -> tuple[Tile, Tile]:  # fmt: skip
    """The slot that was written, and how many there are."""
    slots = capacity(key, paged)
    slot = slot_of(config, position, batch, 0, slots)
    write(key, paged, batch, head, slot, new_key, config.key_size)
    write(value, paged, batch, head, slot, new_value, config.value_size)
    return slot, slots


def application(
    config, split_max, split_sum, split_acc, query, key, value, mask, block_mask,
    new_key, new_value, position, cos, sin,
    scale, softcap, fill, lower, upper, key_pool, value_pool, page_table,
) -> None:  # fmt: skip
    batch = split_max.offsets(0)
    head = split_max.offsets(1)
    split = split_max.offsets(3)
    length = key.source.shape[2]
    pdl_launch_dependents(config)
    if config.key_prefetch:
        filled = length
        if block_mask is not None:  # A guess, which may be stale: it only bounds what L2 fetches.
            line = block_mask.source.data_ptr() + batch * block_mask.source.stride(0)
            listed = ntl.load(line + PARTIAL * block_mask.source.stride(2), volatile=True)
            filled = ntl.minimum(ntl.maximum(listed, 0), ntl.cdiv(length, TILE)) * TILE
        threads = ntl.arange(0, 32 * config.num_warps)
        early = split * config.block_n + threads
        wanted = (threads < config.block_n) & (early < ntl.minimum(filled, length))
        if page_table is None:
            _prefetch(config, key, value, batch, head, early, wanted)
        else:
            pages, places = look_up(key_pool, page_table, batch, early, wanted, volatile=True)
            wanted &= (pages >= 0) & (pages < key_pool.source.shape[0])
            _prefetch(config, key_pool, value_pool, pages, head, places, wanted)
    pdl_wait(config)

    queries = query
    blocks = visible_blocks(
        block_mask, batch, 0, query.source.shape[3], config.block_n, length, lower, upper, True
    )
    if new_key is not None:
        values = new_value
        cosines = table_row(config, cos, batch, 0)
        sines = table_row(config, sin, batch, 0)
        keys = prepare(config, new_key, 1, config.key_norm, cosines, sines)
        prepared = prepare(config, queries, config.block_m, config.query_norm, cosines, sines)
        queries = rounded(prepared, key)
        # Each program of a head writes the same bits before it reads, so none waits for another.
        if page_table is None:
            slot, slots = _write(config, key, value, False, position, batch, head, keys, values)
        else:
            slot, slots = _write(
                config, key_pool, value_pool, True, position, batch, head, keys, values
            )
        ntl.debug_barrier()

    rows = query.offsets(3)
    row_max, row_sum, acc = start(config)
    for block, _keys, scores, _unmasked in sweep(
        config, blocks, config.block_n, queries, rows, key, mask, block_mask,
        scale, softcap, fill, lower, upper, split, split_max.source.shape[3],
        pool=key_pool, page_table=page_table,
    ):  # fmt: skip
        row_max, row_sum, acc = accumulate(
            config, scores, value, block, scale, row_max, row_sum, acc,
            pool=value_pool, page_table=page_table,
        )  # fmt: skip

    split_max = row_max * scale if config.unscaled else row_max
    split_sum = row_sum
    split_acc = acc
    if new_key is not None:
        assert_inside(position, slot, slots)


KERNEL = Kernel(
    "decode_attention",
    arrangement,
    application,
    **dict.fromkeys(("split_max", "split_sum"), "batch kv_heads rows splits"),
    split_acc="batch kv_heads rows splits V",
    query=f"{HEADS} queries K",
    key="batch kv_heads keys K",
    value="batch kv_heads keys V",
    mask=f"{HEADS} queries keys",
    block_mask="batch lines _ entries",
    new_key="batch kv_heads _ K",
    new_value="batch kv_heads _ V",
    **SHAPES,
    **paging.SHAPES,
)
