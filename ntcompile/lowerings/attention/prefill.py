"""Attention for many queries: a program owns a tile of them, and sweeps the keys that it sees."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ntcompile.lowerings.attention import paging
from ntcompile.lowerings.attention.config import (
    AttentionConfig,
    attention_fields,
    fitting_tile,
    shrinking,
    stays_unscaled,
)
from ntcompile.lowerings.attention.dropout import kept_in_block
from ntcompile.lowerings.attention.grid import SHAPES, arrangement, attending_operands, by_group
from ntcompile.lowerings.attention.merge import epilogue_fields, epilogue_operands
from ntcompile.lowerings.attention.softmax import accumulate, epilogue, start
from ntcompile.lowerings.attention.sweep import blocks_of_tile, sweep
from ntcompile.ops import Attention
from ntcompile.ops.attention.attention import MAX_HEAD_SIZE
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, Operands

_LONG_SWEEP = 4096


@dataclass(frozen=True, kw_only=True)
class ForwardConfig(AttentionConfig):
    empty_is_nan: bool
    softplus: bool = False


def application(
    config, output, maxes, log_sums, query, key, value, mask, block_mask, sinks, gate,
    scale, softcap, fill, lower, upper, query_noise, key_noise, least_kept, rescale,
    key_pool, value_pool, page_table,
) -> None:  # fmt: skip
    queries = query
    words = query_noise
    rows = query.offsets(3)
    blocks = blocks_of_tile(
        query, rows, config.block_m, key, config.block_n, mask, block_mask, lower, upper
    )
    row_max, row_sum, acc = start(config)
    for block, _keys, scores, _unmasked in sweep(
        config, blocks, config.block_n, queries, rows, key, mask, block_mask,
        scale, softcap, fill, lower, upper, pool=key_pool, page_table=page_table,
    ):  # fmt: skip
        kept = kept_in_block(words, key_noise, block, least_kept)
        row_max, row_sum, acc = accumulate(
            config, scores, value, block, scale, row_max, row_sum, acc, kept,
            pool=value_pool, page_table=page_table,
        )  # fmt: skip

    if config.unscaled:
        row_max *= scale
    if rescale is not None:
        acc *= rescale
    epilogue(config, row_max, row_sum, acc, sinks, gate, output, maxes, log_sums)


KERNEL = Kernel("attention", arrangement, application, **SHAPES, **paging.SHAPES)


def grouped_operands(call: Attention[Tensor], outputs: list[Tensor]) -> Operands:
    """All those of a kernel for many queries."""
    results = {name: by_group(call, t) for name, t in epilogue_operands(call, outputs).items()}
    given = results | attending_operands(paging.by_row(call)) | paging.operands(call)
    return {name: operand for name, operand in given.items() if operand is not None}


def _for_long_sweeps(
    gpu: DeviceInfo, call: Attention[Tensor], config: ForwardConfig
) -> ForwardConfig:
    """They are bound by L2, so twice the queries share each tile of keys."""
    length = min(call.query.shape[2], call.num_keys)
    size, tall = max(config.key_size, config.value_size), replace(config, block_m=128, num_warps=8)
    if size > 128:
        fills_the_gpu = math.prod(call.query.shape[:3]) >= 4 * gpu.num_sms * tall.block_m
        return replace(tall, block_n=64, num_stages=2) if size == 256 and fills_the_gpu else config
    if length < _LONG_SWEEP:
        return config
    return replace(tall, num_stages=2 if size > 64 else 3, registers=128)


def _by_columns(call: Attention[Tensor], outputs: list[Tensor]) -> Iterator[Any]:
    """The calls and their outputs. The sums of wide values would not fit a program's registers."""
    for first in range(0, call.value.shape[3], MAX_HEAD_SIZE):
        columns = ..., slice(first, first + MAX_HEAD_SIZE)
        gate = None if call.gate is None else call.gate[columns]
        part = replace(call, value=call.value[columns], gate=gate)
        yield part, [outputs[0][columns], *outputs[1:]]


def lower_many_queries(
    gpu: DeviceInfo, call: Attention[Tensor], outputs: list[Tensor]
) -> Candidates:
    launches = list(_by_columns(call, outputs))
    call = launches[0][0]
    keys = fitting_tile(gpu, call, TILE, resident=4)
    fields = attention_fields(gpu, call)
    config = ForwardConfig(
        **fields,
        block_m=TILE if call.key.itemsize == 2 else keys,
        block_n=keys,
        num_stages=3 if call.key.itemsize == 2 else 2,
        num_warps=8 if call.key.itemsize == 4 and keys == TILE else 4,
        unscaled=stays_unscaled(call, call.keep_statistics),
        **epilogue_fields(call),
        largest_block=128 if call.block_mask is None else TILE,
    )
    if gpu.has_async_mma and call.mask is None and call.lower is None and call.key.itemsize == 2:
        config = _for_long_sweeps(gpu, call, config)
    for smaller in shrinking(config):
        tuned = gpu.tuned("attention", smaller)
        yield [KERNEL(tuned, **grouped_operands(*launch)) for launch in launches]
