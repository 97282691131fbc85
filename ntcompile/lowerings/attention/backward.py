"""Attention's gradients. One kernel owns tiles of queries and one owns tiles of keys.

Each recomputes the weights from the forward's statistics and skips the tiles that it skipped.
Neither needs atomics, so the gradients are the same from run to run.
"""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arithmetic import INFINITY, LOG2_E, Tile, dot, f32, rounded
from ntcompile.lowerings.attention.config import (
    AttentionConfig,
    attention_fields,
    fitting_tile,
    shrinking,
)
from ntcompile.lowerings.attention.grid import (
    HEADS,
    arrange,
    attending_operands,
    by_group,
    per_batch,
)
from ntcompile.lowerings.attention.sweep import sweep, visible_blocks
from ntcompile.ops import AttentionBackward
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, Operands, lowers

_STATISTICS = ("peaks", "log_totals", "centres")


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(AttentionConfig):
    largest_tile: int
    masks_gradients: bool

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        tiles = tuple(tile for tile in (32, 64, 128) if tile <= self.largest_tile)
        return {"rows": tiles, "keys": tiles, "num_warps": (4, 8), "num_stages": (1, 2, 3, 4)}

    def query_tiles(self, *names: str) -> dict[str, tuple[int, ...]]:
        sizes = {"query": self.key_size, "query_grad": self.key_size}
        matrices = {name: (self.rows, sizes.get(name, self.value_size)) for name in names}
        return {**matrices, **dict.fromkeys(_STATISTICS, (self.rows,))}

    def key_tiles(self, *names: str) -> dict[str, tuple[int, ...]]:
        sizes = {"key": self.key_size, "key_grad": self.key_size}
        return {name: (self.keys, sizes.get(name, self.value_size)) for name in names}


class QueryGradConfig(BackwardConfig):
    pass


class KeyGradConfig(BackwardConfig):
    pass


def _weights(scores: Tile, peak: Tile, log_total: Tile) -> Tile:
    return ntl.exp2((scores - peak) * LOG2_E - log_total)


def query_arrangement(config: BackwardConfig, tensors: Operands) -> Operands:
    owned = config.query_tiles("query_grad", "query", "output", "output_grad")
    swept = config.key_tiles("key", "value")
    return arrange(tensors, owned, swept, (config.rows, config.keys), last_first=True)


def query_application(
    config, query_grad, centres, query, key, value, mask, lists, output, output_grad,
    peaks, log_totals, scale, fill, lower, upper,
) -> None:  # fmt: skip
    queries = query
    upstream = output_grad
    peak = ntl.expand_dims(peaks, 1)
    log_total = ntl.expand_dims(log_totals, 1)
    # The softmax subtracts each row's mean weight gradient, which is this product.
    centre = ntl.sum(f32(output) * f32(upstream), 1)
    centres = centre

    rows = query.offsets(3)
    blocks = visible_blocks(
        lists, query.offsets(0), ntl.min(rows), config.rows, config.keys, key.source.shape[3],
        lower, upper, mask is not None and lists is None,
    )  # fmt: skip
    gradient = ntl.zeros((config.rows, config.key_size), ntl.float32)
    for block, keys, scores, partial in sweep(
        config, blocks, config.keys, queries, rows, key, mask, lists,
        scale, None, fill, lower, upper,
    ):  # fmt: skip
        weight_grad = dot(upstream, ntl.trans(value[block]), None, config.tf32)
        score_grad = _weights(scores, peak, log_total) * (weight_grad - centre[:, None])
        if partial and config.masks_gradients:
            score_grad = ntl.where(scores == -INFINITY, 0.0, score_grad)
        gradient = dot(rounded(score_grad, key), keys, gradient, config.tf32)
    query_grad = gradient * scale


def key_arrangement(config: BackwardConfig, tensors: Operands) -> Operands:
    owned = config.key_tiles("key_grad", "value_grad", "key", "value")
    swept = config.query_tiles("query", "output_grad")
    return arrange(tensors, owned, swept, (config.keys, config.rows), last_first=False)


def key_application(
    config, key_grad, value_grad, query, key, value, mask, lists, output_grad,
    peaks, log_totals, centres, scale, fill, lower, upper,
) -> None:  # fmt: skip
    """The transpose of `query_application`: the mask and the band come transposed too."""
    keys = key
    values = value
    rows = key.offsets(3)
    blocks = visible_blocks(
        lists, key.offsets(0), ntl.min(rows), config.keys, config.rows, query.source.shape[3],
        lower, upper, mask is not None and lists is None,
    )  # fmt: skip
    key_sums = ntl.zeros((config.keys, config.key_size), ntl.float32)
    value_sums = ntl.zeros((config.keys, config.value_size), ntl.float32)
    for block, queries, scores, partial in sweep(
        config, blocks, config.rows, keys, rows, query, mask, lists,
        scale, None, fill, lower, upper,
    ):  # fmt: skip
        upstream = output_grad[block]
        weights = _weights(scores, peaks[block][None, :], log_totals[block][None, :])
        value_sums = dot(rounded(weights, key), upstream, value_sums, config.tf32)
        weight_grad = dot(values, ntl.trans(upstream), None, config.tf32)
        score_grad = weights * (weight_grad - centres[block][None, :])
        if partial and config.masks_gradients:
            score_grad = ntl.where(scores == -INFINITY, 0.0, score_grad)
        key_sums = dot(rounded(score_grad, key), queries, key_sums, config.tf32)
    key_grad = key_sums * scale
    value_grad = value_sums


_SHAPES = {
    **dict.fromkeys(("query", "query_grad"), f"{HEADS} queries K"),
    **dict.fromkeys(("key", "key_grad"), f"{HEADS} keys K"),
    **dict.fromkeys(("value", "value_grad"), f"{HEADS} keys V"),
    **dict.fromkeys(("output", "output_grad"), f"{HEADS} queries V"),
    **dict.fromkeys(_STATISTICS, f"{HEADS} queries"),
    "lists": "batch lines _ entries",
}
QUERY_KERNEL = Kernel(
    "attention_query_grad",
    query_arrangement,
    query_application,
    **_SHAPES,
    mask=f"{HEADS} queries keys",
)
KEY_KERNEL = Kernel(
    "attention_key_grad", key_arrangement, key_application, **_SHAPES, mask=f"{HEADS} keys queries"
)


@lowers(AttentionBackward)
def lower(gpu: DeviceInfo, call: AttentionBackward[Tensor], outputs: list[Tensor]) -> Candidates:
    query_grad, key_grad, value_grad = (by_group(call, output) for output in outputs)
    common = attending_operands(call) | {
        "output_grad": by_group(call, call.output_grad),
        "peaks": by_group(call, call.statistics[0]),
        "log_totals": by_group(call, call.statistics[1]),
        "centres": by_group(call, call.statistics.new_empty(call.statistics.shape[1:])),
    }
    mask, lower, upper = common["mask"], common["lower"], common["upper"]
    transposed = {
        "mask": None if mask is None else mask.mT,
        "lists": per_batch(call, call.block_mask_by_keys),
        "lower": None if upper is None else -upper,
        "upper": None if lower is None else -lower,
    }
    tile = fitting_tile(gpu, call, TILE, resident=5 if call.key.itemsize == 2 else 8)
    fields = attention_fields(gpu, call)
    fields |= {
        "rows": tile,
        "keys": tile,
        "num_stages": 3 if call.key.itemsize == 2 and fields["key_size"] <= 64 else 2,
        "num_warps": 8 if fields["key_size"] + fields["value_size"] > 256 else 4,
        "masks_gradients": call.masks_gradients,
        "largest_tile": 128 if call.mask is None else TILE,
    }
    for_queries = common | {"query_grad": query_grad, "output": by_group(call, call.output)}
    for_keys = common | transposed | {"key_grad": key_grad, "value_grad": value_grad}
    configs = zip(shrinking(QueryGradConfig(**fields)), shrinking(KeyGradConfig(**fields)))
    for query_config, key_config in configs:
        yield [
            QUERY_KERNEL(gpu.tuned(query_config), **for_queries),
            KEY_KERNEL(gpu.tuned(key_config), **for_keys),
        ]
