"""Attention for few queries, split over the keys so that it fills the GPU.

The queries of all heads that share a KV head are the rows of one matmul. The splits take the
visible blocks in turns, so they share the filled part of a cache evenly, whatever its size. With
one split there is nothing to merge, and the kernel writes the output itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.arranging import as_pointer, broadcast, looped, tiled
from ntcompile.lowerings.attention import grid, new_token, paging
from ntcompile.lowerings.attention.config import AttentionConfig
from ntcompile.lowerings.attention.new_token import (
    WEIGHT,
    NewTokenConfig,
    assert_inside,
    capacity,
    prepare,
    slot_of,
    table_row,
    write,
)
from ntcompile.lowerings.attention.paging import load_pages, look_up, pages_of, row_address
from ntcompile.lowerings.attention.softmax import advance, epilogue, matmul, start
from ntcompile.lowerings.attention.sweep import (
    as_scores,
    block_at,
    masked,
    products,
    visible_blocks,
)
from ntcompile.lowerings.attention.two_terms import add_terms, as_terms
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait, prefetch_rows
from ntcompile.ops.arithmetic import Tile, rounded
from ntcompile.ops.attention.masking import PARTIAL, TILE
from ntcompile.runtime import Kernel, Operands

# A row of zeros is scaled by this.
_TINY = 1e-30
_SHAPES = {
    **grid.SHAPES,
    **dict.fromkeys(("split_max", "split_sum"), "batch kv_heads rows splits"),
    "split_acc": "batch kv_heads rows splits V",
    "value_query": f"{grid.HEADS} queries V",
    "key": "batch kv_heads keys K",
    "value": "batch kv_heads keys V",
    "new_key": "batch kv_heads _ K",
    "new_value": "batch kv_heads _ V",
    **dict.fromkeys(("all_queries", "all_keys"), "batch _ _ K"),
    **new_token.SHAPES,
    **paging.SHAPES,
}


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(AttentionConfig, NewTokenConfig):
    programs_per_sm: int
    # The bytes of a key and of a value, if they are fetched while the previous kernel runs.
    key_prefetch: int = 0
    value_prefetch: int = 0
    # Whether `value_query` is float32, and the values are not.
    has_wide_query: bool = False
    empty_is_nan: bool = False
    softplus: bool = False

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        schedule = {"num_warps": (2, 4, 8), "num_stages": (1, 2, 3, 4)}
        return {"block_n": (32, 64), "programs_per_sm": (1, 2, 4, 8), **schedule}


def arrangement(config: DecodeConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, kv_heads, row tiles, splits]`."""

    def arrange(name: str, tensor: Any) -> Any:
        dims = _SHAPES[name].split()
        columns = {"K": [config.key_size], "V": [config.value_size]}.get(dims[-1], [])
        if "splits" in dims:
            tiles = tensor.tile((1, 1, config.block_m, 1, *columns))
            tiles.dtype = tiles.dtype.squeeze((0, 1, 3))
            return tiles.squeeze(4) if columns else tiles
        if name == "mask":
            return looped(tiled(tensor.flatten(2, 4), config.block_m, config.block_n), 3)
        if "GROUP" in dims:
            tiles = tiled(tensor.flatten(2, 4), config.block_m, *columns)
            return tiles if columns else tiles.unsqueeze(3)
        if name in ("key", "value"):
            return looped(tiled(tensor, config.block_n, *columns), 2)
        return tiled(tensor, -1, *columns) if name.startswith(("new_", "all_")) else None

    arranged = {name: arrange(name.removesuffix(WEIGHT), t) for name, t in tensors.items()}
    programs = next(iter(arranged.values())).shape
    return {
        name: as_pointer(tensors[name]) if tiles is None else broadcast(tiles, programs)
        for name, tiles in arranged.items()
    }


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


def _locate(
    config: DecodeConfig, index: Tile, first: Tile,
    key: Tile, block_mask: Tile, pool: Tile, page_table: Tile,
) -> tuple[Tile, Tile]:  # fmt: skip
    """The visible block at `index`, and its pages. Past the last one, any that can be looked up."""
    last = ntl.cdiv(key.source.shape[2], TILE) * (TILE // config.block_n) - 1
    block = block_at(block_mask, ntl.minimum(index, last), config.block_n, True, 0, 0, first)
    return block, pages_of(key, block, pool, page_table)


def application(
    config, split_max, split_sum, split_acc, output, maxes, log_sums, sinks, gate,
    query, value_query, key, value, mask, block_mask,
    new_key, new_value, all_queries, all_keys, position, cos, sin,
    scale, softcap, fill, lower, upper, key_pool, value_pool, page_table,
) -> None:  # fmt: skip
    """A `value_query` adds its products with the values to the scores."""
    batch = query.offsets(0)
    head = query.offsets(1)
    split = 0 if split_max is None else split_max.offsets(3)
    splits = 1 if split_max is None else split_max.source.shape[3]
    length = key.source.shape[2]
    if config.key_prefetch:
        filled = length
        if block_mask is not None:  # A guess, which may be stale: it only bounds what L2 fetches.
            line = block_mask.source.data_ptr() + batch * block_mask.source.stride(0)
            listed = ntl.load(line + PARTIAL * block_mask.source.stride(2), volatile=True)
            filled = ntl.minimum(ntl.maximum(listed, 0), ntl.cdiv(length, TILE)) * TILE
        threads = ntl.arange(0, 32 * config.num_warps)
        early = (split + threads // config.block_n * splits) * config.block_n
        early += threads % config.block_n
        wanted = early < ntl.minimum(filled, length)
        if page_table is None:
            _prefetch(config, key, value, batch, head, early, wanted)
        else:
            guesses = look_up(key_pool, page_table, batch, early, wanted, volatile=True)
            wanted &= (guesses >= 0) & (guesses < key_pool.source.shape[0])
            places = early % key_pool.source.shape[2]
            _prefetch(config, key_pool, value_pool, guesses, head, places, wanted)
    pdl_wait(config)
    pdl_launch_dependents(config)  # Any sooner, the next matmul's loads would delay the last one's.

    # Few queries have no full blocks.
    _, _, first, count = visible_blocks(
        block_mask, batch, 0, query.source.shape[3], config.block_n, length, lower, upper, True
    )
    block, pages = _locate(config, split, first, key, block_mask, key_pool, page_table)
    queries = query
    cosines = table_row(config, cos, batch, 0)
    sines = table_row(config, sin, batch, 0)
    if cos is not None or config.query_norm is not None:
        prepared = prepare(config, queries, all_queries, config.query_norm, cosines, sines)
        queries = rounded(prepared, key)
    value_queries = value_query
    if config.has_wide_query:  # It may not have float16's range either.
        peaks = ntl.maximum(ntl.max(ntl.abs(value_queries), 1), _TINY)[:, None]
        terms = as_terms(value_queries * (1 / peaks), value)
    if new_key is not None:
        new_keys = prepare(config, new_key, all_keys, config.key_norm, cosines, sines)
        new_values = prepare(config, new_value, None, config.value_norm, None, None)
        # Each program of a head writes the same bits before it reads, so none waits for another.
        if page_table is None:
            slot, slots = _write(
                config, key, value, False, position, batch, head, new_keys, new_values
            )
        else:
            slot, slots = _write(
                config, key_pool, value_pool, True, position, batch, head, new_keys, new_values
            )
        ntl.debug_barrier()

    rows = query.offsets(3)
    row_max, row_sum, acc = start(config)
    for index in range(split, count, splits):
        keys = load_pages(key, block, key_pool, pages)
        values = load_pages(value, block, value_pool, pages)
        sums = products(config, queries, keys)
        if config.has_wide_query:
            sums += add_terms(products(config, terms, values)) * peaks
        elif value_query is not None:
            sums += products(config, value_queries, values)
        scores = as_scores(config, sums, scale, softcap)
        scores = masked(config, scores, rows, key, block, mask, fill, lower, upper)
        # A step ahead, or Triton would spend its stages on these small loads.
        block, pages = _locate(config, index + splits, first, key, block_mask, key_pool, page_table)
        row_max, row_sum, acc, probs = advance(config, scores, scale, row_max, row_sum, acc)
        acc = matmul(config, rounded(probs, value), values, acc)

    if config.unscaled:
        row_max *= scale
    if split_max is None:
        epilogue(config, row_max, row_sum, acc, sinks, gate, output, maxes, log_sums)
    else:
        split_max = row_max
        split_sum = row_sum
        split_acc = acc
    if new_key is not None:
        assert_inside(position, slot, slots)


KERNEL = Kernel("decode_attention", arrangement, application, **_SHAPES)
