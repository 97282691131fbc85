"""What an attention does to its new tokens first: norm, rotation and the cache write."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.attention.paging import row_address
from ntcompile.lowerings.binding import Binding
from ntcompile.ops import Attention, CachedAttention
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.runtime import Config, Operands

SHAPES = {"position": "batch queries", **dict.fromkeys(("cos", "sin"), "batch queries TABLE")}


@dataclass(frozen=True, kw_only=True)
class NewTokenConfig(Config):
    head_size: int
    # How many elements of a head are rotated, and how many entries a table has for them.
    rotated: int = 0
    table_size: int = 0
    interleaved: bool = False
    query_norm: Any = None
    key_norm: Any = None
    consecutive: bool = False


def new_token_arguments(
    binding: Binding, call: Attention[Tensor]
) -> tuple[Operands, dict[str, Any]]:
    """The operands and the config fields of the step before the attention."""
    batch, _, tokens, head_size = call.query.shape
    fields: dict[str, Any] = {"head_size": head_size}
    if not isinstance(call, CachedAttention):
        return {}, fields
    operands = {"new_key": call.new_key, "new_value": call.new_value}
    if call.position is not None:
        operands["position"] = call.position.expand(batch, tokens)
    fields |= {"query_norm": binding.norm(call.query_norm), "key_norm": binding.norm(call.key_norm)}
    fields["consecutive"] = call.consecutive and tokens > 1
    if call.cos is not None and call.sin is not None:
        for name, table in (("cos", call.cos), ("sin", call.sin)):
            operands[name] = table.expand(batch, 1, tokens, -1)[:, 0]
        fields |= {"table_size": call.cos.shape[-1], "interleaved": call.interleaved}
        fields["rotated"] = call.rotated or head_size
    return operands, fields


def table_row(config: Any, table: Tile, batch: Tile, token: Tile) -> Tile:
    """The entry of a RoPE table for each element of a head."""
    if table is None:
        return None
    elements = ntl.arange(0, config.key_size)
    entries = elements
    if config.table_size != config.rotated:
        entries = elements // 2 if config.interleaved else elements % config.table_size
    row = table.source.data_ptr() + batch * table.source.stride(0) + token * table.source.stride(1)
    inside = elements < config.rotated
    return f32(ntl.load(row + entries * table.source.stride(2), mask=inside, other=0))[None, :]


def prepare(config: Any, heads: Tile, rows: int, norm: Any, cos: Tile, sin: Tile) -> Tile:
    values = f32(heads)
    if norm is not None:
        values, _ = norm.apply(values, config.head_size)
    if cos is None:
        return values
    elements = ntl.arange(0, config.key_size)[None, :]
    if config.interleaved:
        leads = elements % 2 == 0
        partners = elements ^ 1
    else:
        leads = elements < config.rotated // 2
        partners = (elements + config.rotated // 2) % config.rotated
    others = ntl.gather(values, ntl.broadcast_to(partners, (rows, config.key_size)), 1)
    turned = values * cos + ntl.where(leads, -others, others) * sin
    if config.rotated == config.key_size:
        return turned
    return ntl.where(elements < config.rotated, turned, values)


def capacity(cache: Tile, paged: bool) -> Tile:
    """How many slots a position can name."""
    return cache.source.shape[0] * cache.source.shape[2] if paged else cache.source.shape[2]


def slot_of(config: Any, position: Tile, batch: Tile, token: Tile, length: Tile) -> Tile:
    if position is None:
        return length - 1
    row = position.source.data_ptr() + batch * position.source.stride(0)
    index = ntl.load(row + token * position.source.stride(1))
    if config.consecutive:
        index += token
    return ntl.where(index < 0, index + length, index)


def write(
    cache: Tile, paged: bool, batch: Tile, heads: Tile, slot: Tile, rows: Tile, size: int
) -> None:
    """`heads` is one head, or a column of them."""
    elements = ntl.arange(0, size)[None, :]
    page = slot // cache.source.shape[2] if paged else batch
    start = row_address(cache, page, heads, slot % cache.source.shape[2] if paged else slot)
    inside = (slot >= 0) & (slot < capacity(cache, paged)) & (elements < cache.source.shape[3])
    inside &= heads < cache.source.shape[1]
    ntl.store(start + elements * cache.source.stride(3), rows, mask=inside)


def assert_inside(position: Tile, slot: Tile, length: Tile) -> None:
    if position is not None:
        inside = (slot >= 0) & (slot < length)
        ntl.device_assert(inside, "index out of bounds: the KV cache is full")
