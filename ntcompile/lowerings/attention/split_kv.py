"""Choose the tiles of decode attention, and the number of splits of its keys."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT
from ntcompile.lowerings.attention import paging
from ntcompile.lowerings.attention.config import (
    attention_fields,
    fitting_tile,
    shrinking,
    stays_unscaled,
)
from ntcompile.lowerings.attention.decode import KERNEL, DecodeConfig
from ntcompile.lowerings.attention.grid import attending_operands, by_group
from ntcompile.lowerings.attention.merge import epilogue_fields, epilogue_operands, merge
from ntcompile.lowerings.attention.new_token import NewTokens
from ntcompile.ops import Attention
from ntcompile.ops.attention.attention import MAX_HEAD_SIZE
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import Candidates, DeviceInfo, Operands, Steps, Symbol, has_aligned_rows

_MAX_SPLITS = 64
_LONG_CACHE = 8192
# From here on, rows differ enough in length that more splits even the programs out.
_UNEVEN_CACHE = 1024


def lower_few_queries(
    gpu: DeviceInfo,
    call: Attention[Tensor],
    outputs: list[Tensor],
    value_query: Tensor | None = None,
) -> Candidates:
    """Any steps before the attention are for one token. See the kernel for `value_query`."""
    batch, heads, queries, head_size = call.query.shape
    new = NewTokens(call, KERNEL, lambda name, t: by_group(call, t) if name == "query" else t)
    operands, fields = new.operands | paging.operands(call), new.fields
    for name, norm, source in (
        ("all_queries", "query_norm", "query"),
        ("all_keys", "key_norm", "new_key"),
    ):
        if fields.get(norm) and fields[norm].is_joint:
            operands[name] = getattr(call, source).transpose(1, 2)
    if value_query is not None:
        operands["value_query"] = by_group(call, value_query)
        fields["has_wide_query"] = value_query.dtype != call.value.dtype
    call = paging.by_row(call)
    _, kv_heads, keys, value_size = call.value.shape
    operands |= attending_operands(call) | {"key": call.key, "value": call.value}
    # Programs that start early land unevenly, which costs more than it saves on a full GPU.
    pdl = gpu.has_pdl and batch * kv_heads < gpu.num_sms
    caches = operands.get("key_pool", call.key), operands.get("value_pool", call.value)
    if pdl and gpu.has_tma and all(map(has_aligned_rows, caches)):
        fields["key_prefetch"] = head_size * call.key.itemsize
        fields["value_prefetch"] = value_size * call.key.itemsize
    tile = fitting_tile(gpu, call, TILE, resident=4)
    # A program for each block is worth a crowd, since it has then fetched all of its keys early.
    blocks = batch * kv_heads * triton.cdiv(keys, tile)
    has_room = blocks <= 5 * gpu.num_sms
    num_stages = 3 if call.key.itemsize == 2 and head_size <= 128 else 2
    if has_room and blocks > 4 * gpu.num_sms:  # With stages, some would wait for shared memory.
        num_stages = 1
    is_full_float32 = call.key.itemsize == 4 and not gpu.tf32
    config = DecodeConfig(
        **attention_fields(gpu, call),
        **fields,
        block_m=MIN_DOT if heads // kv_heads * queries <= MIN_DOT else max(tile, MIN_DOT),
        block_n=tile,
        unscaled=stays_unscaled(call, call.keep_statistics),
        # A backward computes the scores again, and they must be those of the statistics.
        exact_scores=is_full_float32 and gpu.has_float64_mma and not call.keep_statistics,
        num_stages=num_stages,
        programs_per_sm=4 if has_room or keys >= _LONG_CACHE else 2,
        pdl=pdl,
    )
    if "page_table" in operands and not has_room and num_stages == 3:
        config = _for_many_paged_rows(config, keys)
    if value_query is not None and gpu.has_wgmma and call.key.itemsize == 2:
        rows = MIN_DOT if heads * queries <= MIN_DOT else 2 * MIN_DOT
        config = replace(
            config,
            block_m=rows,
            block_n=TILE,
            transposed=True,
            programs_per_sm=1,
            num_stages=2,
            num_warps=4,
        )
    elif max(head_size, value_size) > MAX_HEAD_SIZE:
        config = replace(config, block_m=MIN_DOT)
    for smaller in shrinking(config):
        tuned = gpu.tuned("decode", smaller)
        yield _split_and_merge(gpu, call, outputs, tuned, new.parts, operands)


def _for_many_paged_rows(config: DecodeConfig, keys: int) -> DecodeConfig:
    """A tile's address takes a load of its own, so fetching as far ahead takes more stages."""
    if config.block_m > MIN_DOT:
        return config
    if keys < _UNEVEN_CACHE:
        return replace(config, num_warps=2)
    return replace(config, num_warps=2, num_stages=5, programs_per_sm=8)


def _split_and_merge(
    gpu: DeviceInfo,
    call: Attention[Tensor],
    outputs: list[Tensor],
    config: DecodeConfig,
    norms: dict[Symbol, Any],
    operands: Operands,
) -> Steps:
    batch, heads, queries, _ = call.query.shape
    _, kv_heads, keys, value_size = call.value.shape
    rows = heads // kv_heads * queries
    unsplit = batch * kv_heads * triton.cdiv(rows, config.block_m)
    wanted = triton.cdiv(config.programs_per_sm * gpu.num_sms, unsplit)
    splits = max(min(wanted, triton.cdiv(keys, config.block_n), _MAX_SPLITS), 1)
    if splits == 1:
        results = {name: by_group(call, t) for name, t in epilogue_operands(call, outputs).items()}
        return [KERNEL(replace(config, **epilogue_fields(call)), norms, **results, **operands)]

    # One allocation holds the three partial results.
    count = batch * heads * queries * splits
    scratch = call.query.new_empty(count * (value_size + 2), dtype=torch.float32)
    acc, maxes, sums = scratch.split([count * value_size, count, count])

    def parts(*shape: int) -> Operands:
        return {
            "split_acc": acc.view(*shape, splits, value_size),
            "split_max": maxes.view(*shape, splits),
            "split_sum": sums.view(*shape, splits),
        }

    return [
        KERNEL(config, norms, **parts(batch, kv_heads, rows), **operands),
        *merge(gpu, call, outputs, parts(batch, heads, queries)),
    ]
