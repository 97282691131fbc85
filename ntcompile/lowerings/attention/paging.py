"""Keys and values that lie in a pool of pages.

A kernel still arranges `key` and `value` by row, which tells it each tile's row, head and
positions. It loads the tile from the pool, through the row's page table.
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, looped, power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Attention
from ntcompile.ops.arithmetic import Tile
from ntcompile.runtime import Config, DeviceInfo, Kernel, Launch, Operands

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatherConfig(Config):
    block_n: int
    key_size: int
    value_size: int


def arrangement(config: GatherConfig, tensors: Operands) -> Operands:
    sizes = {"key": config.key_size, "value": config.value_size}
    return {
        name: looped(tiled(tensor, config.block_n, sizes[name]), 3)
        if name in sizes
        else as_pointer(tensor)
        for name, tensor in tensors.items()
    }


def application(config, key, value, key_pool, value_pool, page_table) -> None:
    pdl_begin(config)
    pages = pages_of(key, 0, key_pool, page_table)
    keys, values = load_pages(key, 0, key_pool, pages), load_pages(value, 0, value_pool, pages)
    key[0] = keys
    value[0] = values


KERNEL = Kernel(
    "gather_pages",
    arrangement,
    application,
    key="batch kv_heads keys K",
    value="batch kv_heads keys V",
    **SHAPES,
)


def gather(gpu: DeviceInfo, call: Call) -> tuple[Launch, Call]:
    """The launch that copies each row's keys and values out of the pools, and the call on those."""
    rows = by_row(call)
    key, value = (like.new_empty(like.shape) for like in (rows.key, rows.value))
    key_size, value_size = (power_of_two(copy.shape[3]) for copy in (key, value))
    config = GatherConfig(
        block_n=gpu.coarsened(32, 256), key_size=key_size, value_size=value_size, pdl=gpu.has_pdl
    )
    launch = KERNEL(config, key=key, value=value, **operands(call))
    return launch, dataclasses.replace(rows, key=key, value=value)
