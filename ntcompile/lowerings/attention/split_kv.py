"""Choose the tiles of decode attention, and the number of splits of its keys."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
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
_SHORT_CACHE, _LONG_CACHE = 512, 8192
_MANY_ROW_TILES = 32
# Longer rows are split even on a full GPU, or the longest would keep it waiting.
_LONGEST_SWEEP, _MOST_PROGRAMS_PER_SM = 2048, 8


def lower_few_queries(
    gpu: DeviceInfo,
    call: Attention[Tensor],
    outputs: list[Tensor],
    value_query: Tensor | None = None,
) -> Candidates:
    """Any steps before the attention are for one token. See the kernel for `value_query`."""
    batch, _, _, head_size = call.query.shape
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
    _, kv_heads, _, value_size = call.value.shape
    operands |= attending_operands(call) | {"key": call.key, "value": call.value}
    # Programs that start early land unevenly, which costs more than it saves on a full GPU.
    pdl = gpu.has_pdl and batch * kv_heads < gpu.num_sms
    caches = operands.get("key_pool", call.key), operands.get("value_pool", call.value)
    if pdl and gpu.has_tma and all(map(has_aligned_rows, caches)):
        fields["key_prefetch"] = head_size * call.key.itemsize
        fields["value_prefetch"] = value_size * call.key.itemsize
    is_full_float32 = call.key.itemsize == 4 and not gpu.tf32
    config = DecodeConfig(
        **attention_fields(gpu, call),
        **fields,
        **(_wide_schedule if _has_wide_heads(call) else _schedule)(gpu, call),
        unscaled=stays_unscaled(call, call.keep_statistics),
        # A backward computes the scores again, and they must be those of the statistics.
        exact_scores=is_full_float32 and gpu.has_float64_mma and not call.keep_statistics,
        pdl=pdl,
    )
    for smaller in shrinking(config):
        tuned = gpu.tuned("decode", smaller)
        yield _split_and_merge(gpu, call, outputs, tuned, new.parts, operands)


def _has_wide_heads(call: Attention[Tensor]) -> bool:
    return max(call.key.shape[3], call.value.shape[3]) > MAX_HEAD_SIZE


def _rows(call: Attention[Tensor]) -> int:
    """The queries that share a KV head."""
    return call.query.shape[1] // call.key.shape[1] * call.query.shape[2]


def _is_light(call: Attention[Tensor]) -> bool:
    """Whether it is a usual decode step, with few rows and small heads of 16 bits."""
    size = max(call.key.shape[3], call.value.shape[3])
    return _rows(call) <= MIN_DOT and size <= 128 and call.key.itemsize == 2


def _schedule(gpu: DeviceInfo, call: Attention[Tensor]) -> dict[str, Any]:
    """Several small programs on an SM hide each other's loads better than more stages do."""
    (batch, kv_heads, keys, size), rows = call.key.shape, _rows(call)
    block_n = fitting_tile(gpu, call, TILE, resident=4)
    # A program for each block is worth a crowd, since it has then fetched all of its keys early.
    blocks = batch * kv_heads * triton.cdiv(keys, block_n)
    has_room = blocks <= 5 * gpu.num_sms
    num_warps = 4
    if rows <= MIN_DOT and size > 128 and blocks <= gpu.num_sms:
        num_warps = 8
    elif rows <= MIN_DOT and size <= 64 and batch * kv_heads > 4 * gpu.num_sms:
        num_warps = 2
    # The partial results of many rows are as large as their keys.
    programs_per_sm = 4 if has_room or keys >= _LONG_CACHE else 2 if rows < TILE else 1
    if _is_light(call):
        # As many as an SM holds, unless a second block for some costs less than a second program.
        resident, crowd = (5, 2) if size <= 64 else (3, 1.5)
        programs_per_sm = 1 if blocks <= crowd * gpu.num_sms else resident
    return {
        "block_m": MIN_DOT if rows <= MIN_DOT else block_n,
        "block_n": block_n,
        "num_warps": num_warps,
        # With stages, some of a crowd would wait for shared memory.
        "num_stages": 1 if has_room and blocks > 4 * gpu.num_sms else 2,
        "programs_per_sm": programs_per_sm,
    }


def _wide_schedule(gpu: DeviceInfo, call: Attention[Tensor]) -> dict[str, Any]:
    """Few rows get the programs that finish a block soonest, and many those that stream best."""
    block_n, rows = fitting_tile(gpu, call, TILE, resident=2), _rows(call)
    schedule = {"block_m": MIN_DOT, "block_n": block_n, "num_stages": 2, "programs_per_sm": 1}
    if math.prod(call.key.shape[:2]) * triton.cdiv(rows, MIN_DOT) < _MANY_ROW_TILES:
        return schedule | {"num_warps": 8}
    if gpu.has_wgmma and block_n == TILE:
        return schedule | {"block_m": power_of_two(rows, MIN_DOT, 32), "transposed": True}
    return schedule | {"programs_per_sm": 2}


def _count_splits(gpu: DeviceInfo, call: Attention[Tensor], config: DecodeConfig) -> int:
    batch, kv_heads, keys, _ = call.value.shape
    unsplit = batch * kv_heads * triton.cdiv(_rows(call), config.block_m)
    if unsplit >= gpu.num_sms and keys <= _SHORT_CACHE:
        return 1
    places = config.programs_per_sm * gpu.num_sms
    filling, most = triton.cdiv(places, unsplit), _MAX_SPLITS * (1 + _has_wide_heads(call))
    if _has_wide_heads(call) or _is_light(call):  # One program too many would wait for another.
        filling = places // unsplit
    affordable = triton.cdiv(_MOST_PROGRAMS_PER_SM * gpu.num_sms, unsplit)
    wanted = max(filling, min(triton.cdiv(keys, _LONGEST_SWEEP), affordable))
    return max(min(wanted, triton.cdiv(keys, config.block_n), most), 1)


def _split_and_merge(
    gpu: DeviceInfo,
    call: Attention[Tensor],
    outputs: list[Tensor],
    config: DecodeConfig,
    norms: dict[Symbol, Any],
    operands: Operands,
) -> Steps:
    batch, heads, queries, _ = call.query.shape
    _, kv_heads, _, value_size = call.value.shape
    if (splits := _count_splits(gpu, call, config)) == 1:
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
        KERNEL(config, norms, **parts(batch, kv_heads, _rows(call)), **operands),
        *merge(gpu, call, outputs, parts(batch, heads, queries)),
    ]
