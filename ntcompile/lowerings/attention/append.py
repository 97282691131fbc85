"""Prepare several new tokens and write them to the cache, in one launch before their attention."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, power_of_two, tiled
from ntcompile.lowerings.attention.new_token import (
    SHAPES,
    WEIGHT,
    NewTokenConfig,
    NewTokens,
    assert_inside,
    capacity,
    prepare,
    slot_of,
    table_row,
    write,
)
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import CachedAttention
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.runtime import DeviceInfo, Kernel, Launch, Operands

_ELEMENTS_PER_WARP = 512


@dataclass(frozen=True, kw_only=True)
class AppendConfig(NewTokenConfig):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    paged: bool


def arrangement(config: AppendConfig, tensors: Operands) -> Operands:
    """A program holds all heads of one token."""
    tiles = {
        **dict.fromkeys(("prepared", "query"), (config.heads, config.key_size)),
        "new_key": (config.kv_heads, config.key_size),
        "new_value": (config.kv_heads, config.value_size),
    }
    return {
        name: tiled(tensor, *tile).squeeze((2, 3))
        if (tile := tiles.get(name.removesuffix(WEIGHT)))
        else as_pointer(tensor)
        for name, tensor in tensors.items()
    }


def application(
    config, new_key, new_value, prepared, query, key, value, position, cos, sin
) -> None:
    pdl_begin(config)
    batch = query.offsets(0) if new_key is None else new_key.offsets(0)
    token = query.offsets(1) if new_key is None else new_key.offsets(1)
    cosines = table_row(config, cos, batch, token)
    sines = table_row(config, sin, batch, token)
    if query is not None:
        queries = prepare(config, query, query, config.query_norm, cosines, sines)
    if new_key is not None:
        slots = capacity(key, config.paged)
        slot = slot_of(config, position, batch, token, slots)
        heads = ntl.arange(0, config.kv_heads)[:, None]
        keys = prepare(config, new_key, new_key, config.key_norm, cosines, sines)
        values = prepare(config, new_value, None, config.value_norm, None, None)
        write(key, config.paged, batch, heads, slot, keys, config.key_size)
        write(value, config.paged, batch, heads, slot, values, config.value_size)
        assert_inside(position, slot, slots)
    if query is not None:
        prepared = queries


KERNEL = Kernel(
    "append_tokens",
    arrangement,
    application,
    new_key="batch queries KV_HEADS K",
    new_value="batch queries KV_HEADS V",
    **dict.fromkeys(("prepared", "query"), "batch queries HEADS K"),
    key="pages KV_HEADS keys K",
    value="pages KV_HEADS keys V",
    **SHAPES,
)


def append(gpu: DeviceInfo, call: FusedAttention[Tensor]) -> tuple[Launch, Tensor]:
    """The launch, and the queries to attend with."""
    new = NewTokens(call, KERNEL, lambda _, heads: heads.transpose(1, 2))
    batch, heads, tokens, size = call.query.shape
    operands, query = new.operands, call.query
    if call.prepares_query:
        operands["prepared"] = query.new_empty((batch, tokens, heads, size))
        query = operands["prepared"].transpose(1, 2)
    if isinstance(call, CachedAttention):
        operands |= {"key": call.key, "value": call.value}
    config = AppendConfig(
        **new.fields,
        heads=power_of_two(heads),
        kv_heads=power_of_two(call.key.shape[1]),
        key_size=power_of_two(size),
        value_size=power_of_two(call.value.shape[3]),
        paged=call.page_table is not None,
        num_warps=power_of_two(heads * size // _ELEMENTS_PER_WARP, most=16),
        pdl=gpu.has_pdl and batch * tokens <= gpu.num_sms,
    )
    return KERNEL(config, new.parts, **operands), query
