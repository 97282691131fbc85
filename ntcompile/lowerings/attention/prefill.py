"""Attention for many queries: a program owns a tile of them, and sweeps the keys that it sees."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.attention.config import (
    AttentionConfig,
    attention_fields,
    fitting_tile,
    shrinking,
    stays_unscaled,
)
from ntcompile.lowerings.attention.grid import (
    HEADS,
    arrange,
    attending_operands,
    by_group,
)
from ntcompile.lowerings.attention.merge import epilogue_operands
from ntcompile.lowerings.attention.softmax import accumulate, epilogue, start
from ntcompile.lowerings.attention.sweep import sweep, visible_blocks
from ntcompile.ops import Attention
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, Operands

_LONG_SWEEP = 4096


@dataclass(frozen=True, kw_only=True)
class ForwardConfig(AttentionConfig):
    empty_is_nan: bool
    largest_tile: int

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        tiles = tuple(tile for tile in (32, 64, 128) if tile <= self.largest_tile)
        return {"rows": tiles, "keys": tiles, "num_warps": (4, 8), "num_stages": (1, 2, 3, 4)}


def arrangement(config: ForwardConfig, tensors: Operands) -> Operands:
    owned = {
        "output": (config.rows, config.value_size),
        "query": (config.rows, config.key_size),
        **dict.fromkeys(("peaks", "log_totals", "sinks"), (config.rows,)),
    }
    swept = {"key": (config.keys, config.key_size), "value": (config.keys, config.value_size)}
    return arrange(tensors, owned, swept, (config.rows, config.keys), last_first=True)


def application(
    config, output, peaks, log_totals, query, key, value, mask, lists, sinks,
    scale, softcap, fill, lower, upper,
) -> None:  # fmt: skip
    queries = query
    rows = query.offsets(3)
    blocks = visible_blocks(
        lists, query.offsets(0), ntl.min(rows), config.rows, config.keys, key.source.shape[3],
        lower, upper, mask is not None and lists is None,
    )  # fmt: skip
    peak, total, weighted = start(config)
    for block, _, scores, _partial in sweep(
        config, blocks, config.keys, queries, rows, key, mask, lists,
        scale, softcap, fill, lower, upper,
    ):  # fmt: skip
        peak, total, weighted = accumulate(
            config, scores, value, block, scale, peak, total, weighted
        )

    if config.unscaled:
        peak *= scale
    epilogue(config, peak, total, weighted, sinks, output, peaks, log_totals)


KERNEL = Kernel(
    "attention",
    arrangement,
    application,
    output=f"{HEADS} queries V",
    **dict.fromkeys(("peaks", "log_totals", "sinks"), f"{HEADS} queries"),
    query=f"{HEADS} queries K",
    key=f"{HEADS} keys K",
    value=f"{HEADS} keys V",
    mask=f"{HEADS} queries keys",
    lists="batch lines _ entries",
)


def lower_many_queries(
    gpu: DeviceInfo, call: Attention[Tensor], outputs: list[Tensor]
) -> Candidates:
    keys = fitting_tile(gpu, call, TILE, resident=4)
    fields = attention_fields(gpu, call)
    config = ForwardConfig(
        **fields,
        rows=TILE if call.key.itemsize == 2 else keys,
        keys=keys,
        num_stages=3 if call.key.itemsize == 2 else 2,
        num_warps=8 if call.key.itemsize == 4 and keys == TILE else 4,
        unscaled=stays_unscaled(call),
        empty_is_nan=call.empty_is_nan,
        largest_tile=128 if call.block_mask is None else TILE,
    )
    # Long sweeps are bound by L2, so twice the queries share each tile of keys.
    sweeps_far = min(call.query.shape[2], call.key.shape[2]) >= _LONG_SWEEP and call.lower is None
    size = max(config.key_size, config.value_size)
    if (
        sweeps_far
        and gpu.has_async_mma
        and call.mask is None
        and call.key.itemsize == 2
        and size <= 128
    ):
        config = replace(
            config, rows=128, num_warps=8, registers=128, num_stages=2 if size > 64 else 3
        )
    results = {name: by_group(call, t) for name, t in epilogue_operands(call, outputs).items()}
    operands = results | attending_operands(call) | {"softcap": call.softcap}
    for smaller in shrinking(config):
        yield [KERNEL(gpu.tuned(smaller), **operands)]
