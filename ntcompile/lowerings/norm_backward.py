"""Both gradients of an RMSNorm in one pass. Inductor reads the rows again for the weight's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import as_rows, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_wait
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops import RmsNormBackward
from ntcompile.ops.arithmetic import f32
from ntcompile.ops.norm import MAX_BACKWARD_ROW
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

_BY_ROW = ("x_grad", "x", "residual_grad", "grad", "second_grad", "third_grad")
_PROGRAMS_PER_SM = 2


@dataclass(frozen=True, kw_only=True)
class NormBackwardConfig(Config):
    block_m: int
    block_n: int
    # The tiles that a program takes in turn.
    steps: int


def arrangement(config: NormBackwardConfig, tensors: Operands) -> Operands:
    arranged = {"partials": tiled(tensors.pop("partials"), 1, config.block_n)}
    weight = tiled(tensors.pop("weight"), 1, config.block_n)
    for name, tensor in tensors.items():
        tiles = tiled(tensor.flatten(0, tensor.ndim - 1), config.block_m, config.block_n)
        arranged[name] = tiled(tiles, config.steps, 1)
    return arranged | {"weight": broadcast(weight, arranged["partials"].shape)}


def application(
    config, partials, x_grad, x, residual_grad, grad, second_grad, third_grad, weight, eps, rows
) -> None:
    width, weights = x.source.shape[-1], f32(weight)
    acc = ntl.zeros((config.block_m, config.block_n), ntl.float32)
    for turn in ntl.range(0, config.steps, num_stages=config.num_stages):
        values, upstream = f32(x[turn, 0]), f32(grad[turn, 0])
        for more in (second_grad, third_grad):
            if more is not None:
                upstream += f32(more[turn, 0])
        passed = 0.0 if residual_grad is None else f32(residual_grad[turn, 0])
        factor = ntl.rsqrt(ntl.sum(values * values, 1) / width + eps)[:, None]
        scaled = upstream * weights
        mean = ntl.sum(scaled * values, 1)[:, None] * factor / width
        normed = values * factor
        x_grad[turn, 0] = passed + factor * (scaled - normed * mean)
        first = (ntl.program_id(0) * config.steps + turn) * config.block_m
        inside = ntl.arange(0, config.block_m)[:, None] < rows - first
        acc += ntl.where(inside, upstream * normed, 0.0)  # Without an eps, the padding is NaN.
    partials = ntl.sum(acc, 0)[None, :]


KERNEL = Kernel(
    "rms_norm_backward",
    arrangement,
    application,
    partials="programs WIDTH",
    **dict.fromkeys(_BY_ROW, "*rows WIDTH"),
    weight="_ WIDTH",
)


@dataclass(frozen=True, kw_only=True)
class ColumnSumConfig(Config):
    block_m: int = 256
    block_n: int = 16


def arrange_sum(config: ColumnSumConfig, tensors: Operands) -> Operands:
    partials = looped(tiled(tensors["partials"], config.block_m, config.block_n), 0)
    return {"total": tiled(tensors["total"], config.block_n), "partials": partials.squeeze(0)}


def apply_sum(config, total, partials) -> None:
    """In a fixed order, where atomics would give other bits in each run."""
    pdl_wait(config)
    acc = ntl.zeros((config.block_m, config.block_n), ntl.float32)
    for block in range(partials.shape[0]):
        acc += partials[block]
    total = ntl.sum(acc, 0)


SUM = Kernel("column_sum", arrange_sum, apply_sum, total="WIDTH", partials="programs WIDTH")


@lowers(RmsNormBackward)
def lower(gpu: DeviceInfo, call: RmsNormBackward[Tensor], outputs: list[Tensor]) -> Candidates:
    if (width := call.x.shape[-1]) > MAX_BACKWARD_ROW:
        return
    rows, block_n = call.x.numel() // width, power_of_two(width)
    tile: Any = row_tile(gpu, rows, block_n) | {"block_n": block_n, "pdl": False}
    tiles = triton.cdiv(rows, tile["block_m"])
    steps = power_of_two(triton.cdiv(tiles, _PROGRAMS_PER_SM * gpu.num_sms))
    partials = call.x.new_empty((triton.cdiv(tiles, steps), width), dtype=torch.float32)

    by_row = as_rows([outputs[0], call.x, call.residual_grad, *call.output_grads], call.order)
    operands = dict(zip(_BY_ROW, by_row), weight=call.weight[None], eps=call.eps, rows=rows)
    config = NormBackwardConfig(**tile, steps=steps)
    total = SUM(ColumnSumConfig(pdl=gpu.has_pdl), total=outputs[1], partials=partials)
    for num_stages in (3, 1):
        yield [KERNEL(replace(config, num_stages=num_stages), partials=partials, **operands), total]
