"""Attention's gradients. One kernel owns tiles of queries and one owns tiles of keys.

Each recomputes the weights from the forward's statistics and skips the blocks that it skipped.
Neither needs atomics, so the gradients are the same from run to run.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.attention.config import (
    AttentionConfig,
    attention_fields,
    fitting_tile,
    shrinking,
    stays_unscaled,
)
from ntcompile.lowerings.attention.dropout import dropped, kept_in_block
from ntcompile.lowerings.attention.grid import (
    HEADS,
    SHAPES,
    arrangement,
    attending_operands,
    by_group,
    per_batch,
)
from ntcompile.lowerings.attention.sweep import blocks_of_tile, sweep
from ntcompile.ops import AttentionBackward
from ntcompile.ops.arithmetic import INFINITY, LOG2_E, Tile, dot, f32, rounded
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, lowers


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(AttentionConfig):
    masks_gradients: bool
    # Take each row's sums again, from the very weights and gradients that they are used with. Where
    # one weight is near one their roundings then cancel as in eager, which shows in full float32.
    refines_delta: bool


def _weights(scores: Tile, row_max: Tile, log_sum: Tile) -> Tile:
    return ntl.exp2((scores - row_max) * LOG2_E - log_sum)


def _weights_of_unscaled(scores: Tile, scale: Tile, shift: Tile) -> Tile:
    """One fused multiply-add, where `_weights` and the scale take three instructions."""
    return ntl.exp2(scores * (scale * LOG2_E) - shift)


def _score_grad(
    config: BackwardConfig, logit_grad: Tile, scores: Tile, unmasked: Tile, softcap: Tile
) -> Tile:
    """Back through the softcap and the mask."""
    grad = logit_grad
    if softcap is not None:
        bounded = (scores if unmasked is None else unmasked) * (1 / softcap)
        grad *= 1 - bounded * bounded
    if unmasked is not None and config.masks_gradients:
        grad = ntl.where(scores == -INFINITY, 0.0, grad)
    return grad


def query_application(
    config, query_grad, deltas, shifts, query, key, value, mask, block_mask, output, output_grad,
    maxes, log_sums, scale, softcap, fill, lower, upper, sinks, sink_grad,
    query_noise, key_noise, least_kept, rescale,
) -> None:  # fmt: skip
    queries = query
    words = query_noise
    upstream = output_grad
    row_max = ntl.expand_dims(maxes, 1)
    log_sum = ntl.expand_dims(log_sums, 1)
    rows = query.offsets(3)
    blocks = blocks_of_tile(
        query, rows, config.block_m, key, config.block_n, mask, block_mask, lower, upper
    )
    # The softmax subtracts each row's mean weight gradient, which is this dot product.
    delta = ntl.sum(f32(output) * f32(upstream), 1)
    if config.refines_delta:
        estimate = delta
        total = ntl.zeros((config.block_m,), ntl.float32)
        if sinks is not None:
            total = _weights(f32(sinks), maxes, log_sums)
            delta -= total * estimate
        for block, _keys, scores, _unmasked in sweep(
            config, blocks, config.block_n, queries, rows, key, mask, block_mask,
            scale, softcap, fill, lower, upper,
        ):  # fmt: skip
            kept = kept_in_block(words, key_noise, block, least_kept)
            weight_grad = dot(upstream, ntl.trans(value[block]), None, False)
            excess = dropped(weight_grad, kept, rescale) - estimate[:, None]
            weights = _weights(scores, row_max, log_sum)
            delta += ntl.sum(ntl.where(scores == -INFINITY, 0.0, weights * excess), 1)
            total += ntl.sum(weights, 1)
        log_sum += ntl.log2(ntl.where(total > 0, total, 1.0))[:, None]
    deltas = delta
    if config.unscaled:
        shift = maxes * LOG2_E + log_sums
        shifts = shift
    if sinks is not None:
        sink_grad = -delta * ntl.sum(_weights(f32(sinks)[:, None], row_max, log_sum), 1)

    acc = ntl.zeros((config.block_m, config.key_size), ntl.float32)
    for block, keys, scores, unmasked in sweep(
        config, blocks, config.block_n, queries, rows, key, mask, block_mask,
        scale, softcap, fill, lower, upper,
    ):  # fmt: skip
        kept = kept_in_block(words, key_noise, block, least_kept)
        weight_grad = dot(upstream, ntl.trans(value[block]), None, config.tf32)
        centred = dropped(weight_grad, kept, rescale) - delta[:, None]
        if config.unscaled:
            weights = _weights_of_unscaled(scores, scale, shift[:, None])
        else:
            weights = _weights(scores, row_max, log_sum)
        score_grad = _score_grad(config, weights * centred, scores, unmasked, softcap)
        acc = dot(rounded(score_grad, key), keys, acc, config.tf32)
    query_grad = acc * scale


def key_application(
    config, key_grad, value_grad, query, key, value, mask, block_mask, output_grad,
    maxes, log_sums, shifts, deltas, scale, softcap, fill, lower, upper,
    query_noise, key_noise, least_kept, rescale,
) -> None:  # fmt: skip
    """The transpose of `query_application`: the mask and the band come transposed too."""
    keys = key
    values = value
    words = key_noise
    rows = key.offsets(3)
    blocks = blocks_of_tile(
        key, rows, config.block_n, query, config.block_m, mask, block_mask, lower, upper
    )
    key_acc = ntl.zeros((config.block_n, config.key_size), ntl.float32)
    value_acc = ntl.zeros((config.block_n, config.value_size), ntl.float32)
    for block, queries, scores, unmasked in sweep(
        config, blocks, config.block_m, keys, rows, query, mask, block_mask,
        scale, softcap, fill, lower, upper,
    ):  # fmt: skip
        upstream = output_grad[block]
        if config.unscaled:
            weights = _weights_of_unscaled(scores, scale, shifts[block][None, :])
        else:
            weights = _weights(scores, maxes[block][None, :], log_sums[block][None, :])
        kept = kept_in_block(words, query_noise, block, least_kept)
        applied = rounded(dropped(weights, kept, rescale), key)
        value_acc = dot(applied, upstream, value_acc, config.tf32)
        weight_grad = dot(values, ntl.trans(upstream), None, config.tf32)
        logit_grad = weights * (dropped(weight_grad, kept, rescale) - deltas[block][None, :])
        score_grad = _score_grad(config, logit_grad, scores, unmasked, softcap)
        key_acc = dot(rounded(score_grad, key), queries, key_acc, config.tf32)
    key_grad = key_acc * scale
    value_grad = value_acc


QUERY_KERNEL = Kernel("attention_query_grad", arrangement, query_application, **SHAPES)
KEY_KERNEL = Kernel(
    "attention_key_grad",
    partial(arrangement, by_keys=True),
    key_application,
    **SHAPES | {"mask": f"{HEADS} keys queries"},
)


def _for_small_heads(
    call: AttentionBackward[Tensor], queries: BackwardConfig, keys: BackwardConfig
) -> tuple[BackwardConfig, BackwardConfig]:
    """Their exponentials take as long as their matmuls. One more program on an SM overlaps them."""
    if call.dropout or call.mask is not None:
        queries = replace(queries, block_n=32, registers=128)
    keys = replace(keys, block_m=32) if call.dropout else replace(keys, num_stages=2)
    return queries, replace(keys, registers=168)


def _for_wide_heads(
    queries: BackwardConfig, keys: BackwardConfig
) -> tuple[BackwardConfig, BackwardConfig]:
    """A warp group's matmul needs 64 rows. That is worth giving a program a whole SM."""
    rows = queries.largest_block
    queries = replace(queries, block_m=rows, block_n=32, num_warps=rows // 16)
    return queries, replace(keys, block_m=TILE, block_n=TILE)


@lowers(AttentionBackward)
def lower(gpu: DeviceInfo, call: AttentionBackward[Tensor], outputs: list[Tensor]) -> Candidates:
    query_grad, key_grad, value_grad = (by_group(call, output) for output in outputs[:3])
    common = attending_operands(call) | {
        "output_grad": by_group(call, call.output_grad),
        "maxes": by_group(call, call.statistics[0]),
        "log_sums": by_group(call, call.statistics[1]),
        "deltas": by_group(call, call.statistics.new_empty(call.statistics.shape[1:])),
    }
    if unscaled := stays_unscaled(call, keeps_statistics=True):
        common["shifts"] = by_group(call, call.statistics.new_empty(call.statistics.shape[1:]))
    mask, lower, upper = common["mask"], common["lower"], common["upper"]
    transposed = {
        "mask": None if mask is None else mask.mT,
        "block_mask": per_batch(call, call.block_mask_by_keys),
        "lower": None if upper is None else -upper,
        "upper": None if lower is None else -lower,
    }
    tile = fitting_tile(gpu, call, TILE, resident=5 if call.key.itemsize == 2 else 8)
    fields = attention_fields(gpu, call)
    fields |= {
        "block_m": tile,
        "block_n": tile,
        "num_stages": 3 if call.key.itemsize == 2 and fields["key_size"] <= 64 else 2,
        "num_warps": 8 if fields["key_size"] + fields["value_size"] > 256 else 4,
        "unscaled": unscaled,
        "masks_gradients": call.masks_gradients,
        "refines_delta": call.key.itemsize == 4 and not fields["tf32"],
        "largest_block": 128 if call.mask is None else TILE,
    }
    for_queries = common | {"query_grad": query_grad, "output": by_group(call, call.output)}
    if call.sinks is not None:
        sinks = call.sinks[:, None].expand(call.query.shape[:3])
        for_queries |= {"sinks": by_group(call, sinks), "sink_grad": by_group(call, outputs[3])}
    for_keys = common | transposed | {"key_grad": key_grad, "value_grad": value_grad}
    configs = (BackwardConfig(**fields),) * 2
    size = max(fields["key_size"], fields["value_size"])
    if gpu.has_async_mma and unscaled and size <= 64:
        configs = _for_small_heads(call, *configs)
    if gpu.has_async_mma and call.key.itemsize == 2 and size > 128:
        configs = _for_wide_heads(*configs)
    for query_config, key_config in zip(*map(shrinking, configs)):
        yield [
            QUERY_KERNEL(gpu.tuned("queries", query_config), **for_queries),
            KEY_KERNEL(gpu.tuned("keys", key_config), **for_keys),
        ]
