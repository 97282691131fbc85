"""Prepare several new tokens and write them to the cache, in one launch before their attention."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, broadcast, power_of_two, tiled
from ntcompile.lowerings.attention.new_token import (
    SHAPES,
    NewTokenConfig,
    assert_inside,
    capacity,
    new_token_arguments,
    prepare,
    slot_of,
    table_row,
    write,
)
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import CachedAttention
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
    arranged = {}
    for name, tensor in tensors.items():
        if name in tiles:
            arranged[name] = tiled(tensor, *tiles[name]).squeeze((2, 3))
        elif name.startswith("norm"):
            arranged[name] = broadcast(tiled(tensor, 1, config.key_size), arranged["new_key"].shape)
        else:
            arranged[name] = as_pointer(tensor)
    return arranged


def application(
    config, new_key, new_value, prepared, query, key, value, position, cos, sin
) -> None:
    pdl_begin(config)
    batch = new_key.offsets(0)
    token = new_key.offsets(1)
    slots = capacity(key, config.paged)
    slot = slot_of(config, position, batch, token, slots)
    cosines = table_row(config, cos, batch, token)
    sines = table_row(config, sin, batch, token)
    heads = ntl.arange(0, config.kv_heads)[:, None]
    keys = prepare(config, new_key, config.kv_heads, config.key_norm, cosines, sines)
    values = new_value
    write(key, config.paged, batch, heads, slot, keys, config.key_size)
    write(value, config.paged, batch, heads, slot, values, config.value_size)
    if query is not None:
        prepared = prepare(config, query, config.heads, config.query_norm, cosines, sines)
    assert_inside(position, slot, slots)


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


def append(gpu: DeviceInfo, call: CachedAttention[Tensor]) -> tuple[Launch, Tensor]:
    """The launch, and the queries to attend with."""
    operands, fields = new_token_arguments(binding := Binding(), call)
    batch, heads, tokens, size = call.query.shape
    query = call.query
    if call.cos is not None or call.query_norm is not None:
        query = query.new_empty((batch, tokens, heads, size)).transpose(1, 2)
        operands |= {"query": call.query, "prepared": query}
    for name in operands.keys() & {"prepared", "query", "new_key", "new_value"}:
        operands[name] = operands[name].transpose(1, 2)
    config = AppendConfig(
        **fields,
        heads=power_of_two(heads),
        kv_heads=power_of_two(call.key.shape[1]),
        key_size=power_of_two(size),
        value_size=power_of_two(call.value.shape[3]),
        paged=call.page_table is not None,
        num_warps=power_of_two(heads * size // _ELEMENTS_PER_WARP, most=16),
        pdl=gpu.has_pdl and batch * tokens <= gpu.num_sms,
    )
    return KERNEL(config, binding.tensors, **operands, key=call.key, value=call.value), query
