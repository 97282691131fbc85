"""Merge the softmaxes that decode attention computed over separate parts of the keys."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import power_of_two, tiled
from ntcompile.lowerings.attention.softmax import epilogue
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Attention
from ntcompile.ops.arithmetic import INFINITY, finite
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps


@dataclass(frozen=True, kw_only=True)
class MergeConfig(Config):
    block_m: int
    splits: int
    value_size: int
    empty_is_nan: bool


def arrangement(config: MergeConfig, tensors: Operands) -> Operands:
    tiles = {
        "output": (config.value_size,),
        "split_acc": (config.splits, config.value_size),
        "split_max": (config.splits,),
        "split_sum": (config.splits,),
    }
    arranged = {}
    for name, tensor in tensors.items():
        rows = tiled(tensor.flatten(0, 3), config.block_m, *tiles.get(name, ()))
        arranged[name] = rows.squeeze(tuple(range(1, rows.ndim)))
    return arranged


def application(config, output, maxes, log_sums, split_acc, split_max, split_sum, sinks) -> None:
    pdl_begin(config)
    exists = ntl.arange(0, config.splits)[None, :] < split_max.source.shape[3]
    split_maxes = ntl.where(exists, split_max, -INFINITY)
    sums = split_sum
    values = split_acc
    row_max = ntl.max(split_maxes, 1)
    decay = ntl.exp(split_maxes - finite(row_max)[:, None])
    row_sum = ntl.sum(sums * decay, 1)
    acc = ntl.sum(values * decay[:, :, None], 1)
    epilogue(config, row_max, row_sum, acc, sinks, output, maxes, log_sums)


_ROWS = "batch heads queries"
KERNEL = Kernel(
    "attention_merge",
    arrangement,
    application,
    output=f"{_ROWS} V",
    **dict.fromkeys(("maxes", "log_sums", "sinks"), _ROWS),
    split_acc=f"{_ROWS} splits V",
    **dict.fromkeys(("split_max", "split_sum"), f"{_ROWS} splits"),
)


def epilogue_operands(call: Attention[Tensor], outputs: list[Tensor]) -> Operands:
    """The operands of `epilogue`."""
    operands = {"output": outputs[0]}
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
    config = MergeConfig(
        block_m=gpu.coarsened(max(512 // (splits * value_size), 1), 64),
        splits=splits,
        value_size=value_size,
        empty_is_nan=call.empty_is_nan,
        num_warps=power_of_two(splits * value_size // 1024, most=8),
        pdl=gpu.has_pdl,
    )
    return [KERNEL(config, **epilogue_operands(call, outputs), **parts)]
