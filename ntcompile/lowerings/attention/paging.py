"""Keys and values that lie in a pool of pages.

A kernel still arranges `key` and `value` by row, which tells it each tile's row, head and
positions. It loads the tile from the pool, through the row's page table.
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.ops import Attention
from ntcompile.ops.arithmetic import Tile
from ntcompile.runtime import Operands

Call = TypeVar("Call", bound=Attention[Tensor])

SHAPES = {
    "key_pool": "key_pages kv_heads PAGE K",
    "value_pool": "value_pages kv_heads PAGE V",
    "page_table": "batch listed",
}


def operands(call: Attention[Tensor]) -> Operands:
    if call.page_table is None:
        return {}
    return {"key_pool": call.key, "value_pool": call.value, "page_table": call.page_table}


def by_row(call: Call) -> Call:
    """`call`, with views in the shape that each row's keys and values would have if gathered."""
    if call.page_table is None:
        return call
    sizes = len(call.query), -1, call.num_keys, -1
    key, value = (pool[:1, :, :1].expand(sizes) for pool in (call.key, call.value))
    return dataclasses.replace(call, key=key, value=value, page_table=None)


def row_address(cache: Tile, page: Tile, head: Tile, place: Tile) -> Tile:
    """Where a key or a value starts. In a cache without pages, `page` is the row of the batch."""
    offset = page * cache.source.stride(0) + head * cache.source.stride(1)
    return cache.source.data_ptr() + (offset + place * cache.source.stride(2))


def look_up(
    pool: Tile, page_table: Tile, batch: Tile, keys: Tile, inside: Tile, volatile: bool = False
) -> Tile:
    """The page of each of a row's `keys`."""
    row = page_table.source.data_ptr() + batch * page_table.source.stride(0)
    entries = row + keys // pool.source.shape[2] * page_table.source.stride(1)
    return ntl.load(entries, mask=inside, other=0, volatile=volatile)


def pages_of(swept: Tile, block: Tile, pool: Tile, page_table: Tile) -> Tile:
    """The page of each key of a block, or None if there are no pages."""
    if page_table is None:
        return None
    keys = swept[block].offsets(-2)
    return look_up(pool, page_table, swept[block].offsets(0), keys, keys < swept.source.shape[-2])


def load_pages(swept: Tile, block: Tile, pool: Tile, pages: Tile) -> Tile:
    """What `swept[block]` would be if any pages were gathered."""
    if pages is None:
        return swept[block]
    keys = swept[block].offsets(-2)
    elements = swept[block].offsets(-1)[None, :]
    rows = row_address(pool, pages, swept[block].offsets(1), keys % pool.source.shape[2])[:, None]
    wanted = (keys < swept.source.shape[-2])[:, None] & (elements < pool.source.shape[3])
    return ntl.load(rows + elements * pool.source.stride(3), mask=wanted, other=0)
