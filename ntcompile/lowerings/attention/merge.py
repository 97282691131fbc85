"""Merge the softmaxes that decode attention computed over separate parts of the keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import broadcast, power_of_two, tiled
from ntcompile.lowerings.attention.softmax import epilogue
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Attention
from ntcompile.ops.arithmetic import INFINITY, finite
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps


@dataclass(frozen=True, kw_only=True)
class MergeConfig(Config):
    block_m: int
    splits: int
    block_v: int
    empty_is_nan: bool
    softplus: bool


def arrangement(config: MergeConfig, tensors: Operands) -> Operands:
    """A program has some columns of some rows."""
    arranged: Operands = {}
    for name, tensor in tensors.items():
        rows = tensor.flatten(0, 3)
        if name == "split_acc":
            tiles = tiled(rows, config.block_m, config.splits, config.block_v).squeeze(1)
        elif name in ("output", "gate"):
            tiles = tiled(rows, config.block_m, config.block_v)
        elif name in ("split_max", "split_sum"):
            tiles = tiled(rows, config.block_m, config.splits).squeeze(1).unsqueeze(1)
        else:
            tiles = tiled(rows, config.block_m).unsqueeze(1)
        arranged[name] = broadcast(tiles, arranged["output"].shape) if arranged else tiles
    return arranged


def application(
    config, output, maxes, log_sums, split_acc, split_max, split_sum, sinks, gate
) -> None:
    pdl_begin(config)
    exists = ntl.arange(0, config.splits)[None, :] < split_max.source.shape[3]
    split_maxes = ntl.where(exists, split_max, -INFINITY)
    sums = split_sum
    values = split_acc
    row_max = ntl.max(split_maxes, 1)
    decay = ntl.exp(split_maxes - finite(row_max)[:, None])
    row_sum = ntl.sum(sums * decay, 1)
    acc = ntl.sum(values * decay[:, :, None], 1)
    epilogue(config, row_max, row_sum, acc, sinks, gate, output, maxes, log_sums)


_ROWS = "batch heads queries"
KERNEL = Kernel(
    "attention_merge",
    arrangement,
    application,
    **dict.fromkeys(("output", "gate"), f"{_ROWS} V"),
    **dict.fromkeys(("maxes", "log_sums", "sinks"), _ROWS),
    split_acc=f"{_ROWS} splits V",
    **dict.fromkeys(("split_max", "split_sum"), f"{_ROWS} splits"),
)


def epilogue_fields(call: Attention[Tensor]) -> dict[str, Any]:
    """The config fields that `epilogue` reads."""
    return {"empty_is_nan": call.empty_is_nan, "softplus": call.softplus}


def epilogue_operands(call: Attention[Tensor], outputs: list[Tensor]) -> Operands:
    """The operands of `epilogue`."""
    operands = {"output": outputs[0], "gate": call.gate}
    if call.keep_statistics:
        operands |= {"maxes": outputs[1][0], "log_sums": outputs[1][1]}
    if call.sinks is not None:
        operands["sinks"] = call.sinks[:, None].expand(call.query.shape[:3])
    return operands


def merge(
    gpu: DeviceInfo, call: Attention[Tensor], outputs: list[Tensor], parts: Operands
) -> Steps:
    splits, value_size = (power_of_two(size) for size in parts["split_acc"].shape[3:])
    splits = max(splits, 4)
    # Wide heads are few, so several programs share each.
    block_v = value_size if value_size <= 128 else min(4096 // splits, 128)
    config = MergeConfig(
        block_m=gpu.coarsened(max(512 // (splits * block_v), 1), 64),
        splits=splits,
        block_v=block_v,
        **epilogue_fields(call),
        num_warps=power_of_two(splits * block_v // 1024, most=8),
        pdl=gpu.has_pdl,
    )
    return [KERNEL(config, **epilogue_operands(call, outputs), **parts)]
