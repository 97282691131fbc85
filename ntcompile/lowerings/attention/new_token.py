"""What decode attention does to a new token first: norm, rotation and the cache write."""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, f32, rms_norm
from ntcompile.ops import Attention, CachedAttention
from ntcompile.runtime import Operands


def new_token_arguments(call: Attention[Tensor]) -> tuple[Operands, dict[str, Any]]:
    """The operands and the config fields of the step before the attention."""
    if not isinstance(call, CachedAttention):
        return {}, {}
    operands = {
        name: getattr(call, name) for name in ("new_key", "new_value", "query_eps", "key_eps")
    }
    operands["position"] = call.position.view(1)
    for name in ("query_weight", "key_weight"):
        if (weight := getattr(call, name)) is not None:
            operands[name] = weight[None]
    fields = {"norm_offset": call.norm_offset, "interleaved": call.interleaved}
    if call.cos is not None and call.sin is not None:
        for name, table in (("cos", call.cos), ("sin", call.sin)):
            operands[name] = table.expand(call.query.shape[0], 1, 1, -1)[:, 0, 0]
        fields["table_size"] = call.cos.shape[-1]
    return operands, fields


def table_row(config: Any, table: Tile, batch: Tile) -> Tile:
    """The entry of a RoPE table for each element of a head."""
    elements = ntl.arange(0, config.key_size)
    entries = elements
    if config.table_size != config.head_size:
        entries = elements // 2 if config.interleaved else elements % config.table_size
    row = table.source.data_ptr() + batch * table.source.stride(0)
    inside = elements < config.head_size
    return f32(ntl.load(row + entries * table.source.stride(1), mask=inside, other=0))[None, :]


def prepare(
    config: Any, heads: Tile, rows: int, weight: Tile, eps: Tile, cos: Tile, sin: Tile
) -> Tile:
    values = f32(heads)
    if eps is not None:
        values = rms_norm(values, config.head_size, eps, weight, config.norm_offset)
    if cos is None:
        return values
    elements = ntl.arange(0, config.key_size)[None, :]
    if config.interleaved:
        leads = elements % 2 == 0
        partners = elements ^ 1
    else:
        leads = elements < config.head_size // 2
        partners = (elements + config.head_size // 2) % config.head_size
    others = ntl.gather(values, ntl.broadcast_to(partners, (rows, config.key_size)), 1)
    return values * cos + ntl.where(leads, -others, others) * sin


def slot_of(position: Tile, length: Tile) -> Tile:
    index = ntl.load(position.source.data_ptr())
    return ntl.where(index < 0, index + length, index)


def write(cache: Tile, slot: Tile, row: Tile, size: int) -> None:
    elements = ntl.arange(0, size)[None, :]
    head = cache[0].offsets(0) * cache.source.stride(0)
    head += cache[0].offsets(1) * cache.source.stride(1)
    offsets = head + slot * cache.source.stride(2) + elements * cache.source.stride(3)
    inside = (slot >= 0) & (slot < cache.source.shape[2]) & (elements < cache.source.shape[3])
    ntl.store(cache.source.data_ptr() + offsets, row, mask=inside)
