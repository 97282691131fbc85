"""Attention over long sweeps, which keeps no running maximum.

A softmax is the same for any shift of its scores. So a program takes each row's shift from its
first block and its partial ones, where the greatest scores usually are, and only adds up the rest.
If a sum then leaves its safe range, the program starts again with the online softmax. In bfloat16
that is rare: in SmolLM2-135M on 8,192 tokens of text, no score was over 15 above the shift. A
float16 weight overflows at 11 above it.
"""

from __future__ import annotations

import math

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.attention import paging
from ntcompile.lowerings.attention.config import attention_fields, stays_unscaled
from ntcompile.lowerings.attention.grid import SHAPES, arrangement, head_descriptor, load_block
from ntcompile.lowerings.attention.merge import epilogue_fields
from ntcompile.lowerings.attention.prefill import ForwardConfig, grouped_operands
from ntcompile.lowerings.attention.softmax import accumulate, epilogue, exponentials, start
from ntcompile.lowerings.attention.sweep import as_partial, blocks_of_tile, sweep
from ntcompile.lowerings.attention.tall_blocks import HEIGHT, pair_lines, tall_blocks
from ntcompile.ops import Attention
from ntcompile.ops.arithmetic import INFINITY, Tile, dot, finite, rounded
from ntcompile.ops.attention.attention import MAX_HEAD_SIZE
from ntcompile.ops.attention.masking import FULL, PARTIAL, TILE
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, Steps, has_aligned_rows

# The row's own shift adds 1 to its sum. With less, no score that set the shift was finite.
_LEAST_SUM = 0.5
# This leaves room for the reciprocal, and for the decay by a sink.
_GREATEST_SUM = 2.0**96
# Over a shorter sweep, the descriptors and the extra loop cost as much as they save.
_BREAK_EVEN_KEYS = 2048


def _online_softmax(
    config: ForwardConfig, blocks: Tile, queries: Tile, rows: Tile,
    key: Tile, value: Tile, keys: Tile, values: Tile, mask: Tile, paired: Tile,
    scale: Tile, softcap: Tile, fill: Tile, lower: Tile, upper: Tile,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Of the partial ones among `blocks`."""
    row_max, row_sum, acc = start(config)
    for block, _keys, scores, _unmasked in sweep(
        config, blocks, config.block_n, queries, rows, key, mask, paired,
        scale, softcap, fill, lower, upper, descriptor=keys, only=PARTIAL,
    ):  # fmt: skip
        row_max, row_sum, acc = accumulate(
            config, scores, value, block, scale, row_max, row_sum, acc, descriptor=values
        )
    return row_max, row_sum, acc


def _is_out_of_range(row_sum: Tile, acc: Tile) -> Tile:
    safe = (row_sum >= _LEAST_SUM) & (row_sum <= _GREATEST_SUM)
    safe &= ntl.abs(ntl.sum(acc, 1)) < INFINITY
    return ntl.min(ntl.cast(safe, ntl.int32)) == 0


def application(
    config, output, query, key, value, mask, paired, sinks, gate, scale, softcap, fill, lower, upper
) -> None:
    """`paired` is the mask's blocks, from `pair_lines`."""
    queries = query
    rows = query.offsets(3)
    keys = head_descriptor(key, query, config.block_n, config.key_size)
    values = head_descriptor(value, query, config.block_n, config.value_size)
    if paired is None:
        visible = blocks_of_tile(
            query, rows, config.block_m, key, config.block_n, None, None, lower, upper
        )
        blocks = as_partial(visible, 1)
    else:
        blocks = tall_blocks(paired, query.offsets(0), ntl.min(rows), config.block_n)
    row_max, row_sum, acc = _online_softmax(
        config, blocks, queries, rows, key, value, keys, values, mask, paired,
        scale, softcap, fill, lower, upper,
    )  # fmt: skip

    row_max = finite(row_max)
    for block, _keys, scores, _unmasked in sweep(
        config, blocks, config.block_n, queries, rows, key, mask, paired,
        scale, softcap, fill, lower, upper, descriptor=keys, only=FULL,
    ):  # fmt: skip
        probs = exponentials(config, scores, row_max, scale)
        row_sum += ntl.sum(probs, 1)
        weights = rounded(probs, value)
        acc = dot(weights, load_block(value, values, block, config.block_n), acc, tf32=False)

    full, full_count, partial, partial_count = blocks
    if (full_count > 0) & _is_out_of_range(row_sum, acc):
        every_block = full, 0, partial, partial_count + full_count
        row_max, row_sum, acc = _online_softmax(
            config, every_block, queries, rows, key, value, keys, values, mask, paired,
            scale, softcap, fill, lower, upper,
        )  # fmt: skip
    if config.unscaled:
        row_max *= scale
    epilogue(config, row_max, row_sum, acc, sinks, gate, output, None, None)


KERNEL = Kernel("long_attention", arrangement, application, **SHAPES, paired="batch pairs entries")


def _can_run(gpu: DeviceInfo, call: Attention[Tensor]) -> bool:
    # The backward would see that a row's greatest weight is rounded, where online it is exactly 1.
    is_inference = not (call.keep_statistics or call.dropout)
    return (
        gpu.has_wgmma
        and call.key.itemsize == 2
        and is_inference
        and (call.mask is None or call.block_mask is not None)
        and max(call.key.shape[3], call.value.shape[3]) <= MAX_HEAD_SIZE
        and all(has_aligned_rows(t) and t.stride(2) >= t.shape[3] for t in (call.key, call.value))
    )


def _is_long(gpu: DeviceInfo, call: Attention[Tensor]) -> bool:
    queries, keys = call.query.shape[2], call.num_keys
    lower, upper = call.band(queries, keys)
    fills_the_gpu = math.prod(call.query.shape[:3]) >= gpu.num_sms * HEIGHT
    return min(keys, upper - lower) > _BREAK_EVEN_KEYS and queries >= HEIGHT and fills_the_gpu


def lower_long_sweeps(
    gpu: DeviceInfo, call: Attention[Tensor], outputs: list[Tensor]
) -> Candidates:
    if not _is_long(gpu, call):
        return
    steps: Steps = []
    if call.page_table is not None:  # TMA needs neighbouring keys, and saves more than the copy.
        launch, call = paging.gather(gpu, call)
        steps.append(launch)
    if not _can_run(gpu, call):
        return
    operands = grouped_operands(call, outputs)
    if is_listed := "block_mask" in operands:
        launch, operands["paired"] = pair_lines(
            gpu, operands.pop("block_mask"), call.query.shape[2]
        )
        steps.append(launch)
    fields = attention_fields(gpu, call)
    size = max(fields["key_size"], fields["value_size"])
    # Up to heads of 128, two programs share an SM, and one's matmuls hide the other's softmax.
    config = ForwardConfig(
        **fields,
        block_m=HEIGHT,
        block_n=32 if size == 128 and not is_listed else 64,
        num_warps=8,
        num_stages=3 if size <= 128 and not is_listed else 2,
        registers=128 if size <= 128 else None,
        unscaled=stays_unscaled(call, keeps_statistics=False),
        **epilogue_fields(call),
        # A listed block is no wider than a tile of the mask, and a program no taller than a pair.
        largest_block=TILE if is_listed else HEIGHT,
    )
    yield [*steps, KERNEL(gpu.tuned("long_attention", config), **operands)]
