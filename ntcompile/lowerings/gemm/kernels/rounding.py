"""Round a matmul's input to 8 bits. It is stored as it was, or as fp8 codes and their scales."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import broadcast, power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops.arithmetic import f32
from ntcompile.ops.gemm.rounding import Round, Rounding
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Launch, Operands, lowers

_COLUMNS = 512


@dataclass(frozen=True, kw_only=True)
class RoundConfig(Config):
    block_m: int
    block_n: int
    # The columns of a tile that share a scale.
    group: int
    rounding: Any


def arrangement(config: RoundConfig, tensors: Operands) -> Operands:
    tile = dict.fromkeys(("scale", "zero"), (config.block_m, 1))
    tile["scales"] = (config.block_m, config.block_n // config.group)
    if "scale" in tensors:
        tensors["scale"].other = 1
    arranged = {
        name: tiled(tensor, *tile.get(name, (config.block_m, config.block_n)))
        for name, tensor in tensors.items()
    }
    stored = arranged.keys() & {"scale", "zero"}
    return arranged | {name: broadcast(arranged[name], arranged["x"].shape) for name in stored}


def application(config, x, y, scales, scale, zero) -> None:
    pdl_begin(config)
    groups = ntl.reshape(f32(x), (config.block_m * config.block_n // config.group, config.group))
    codes, step = config.rounding.quantise(groups, scale, zero, True)
    if scales is None:
        y = ntl.reshape(codes * step, (config.block_m, config.block_n))
    else:
        stored = ntl.cast(ntl.cast(codes, ntl.float8e4nv), ntl.uint8, bitcast=True)
        y = ntl.reshape(stored, (config.block_m, config.block_n))
        each = step * ntl.full((groups.shape[0], 1), 1.0, ntl.float32)
        scales = ntl.reshape(each, (config.block_m, config.block_n // config.group))


KERNEL = Kernel(
    "round", arrangement, application, x="m N", y="m N", scales="m _", scale="m _", zero="m _"
)


def launch(
    gpu: DeviceInfo, rounding: Rounding[Tensor], x: Tensor, y: Tensor, scales: Tensor | None = None
) -> Launch:
    """With `scales`, which has a column for each group, `y` gets the codes."""
    block_n = power_of_two(x.shape[1], least=rounding.group)
    if rounding.group or (rounding.scale is not None and scales is None):
        block_n = min(block_n, max(_COLUMNS, rounding.group))
    config = RoundConfig(
        **row_tile(gpu, len(x), block_n),
        block_n=block_n,
        group=rounding.group or block_n,
        rounding=replace(rounding, scale=None, zero=None),
    )
    by_row = rounding.map(lambda stored: stored.expand(len(x), 1))
    return KERNEL(config, x=x, y=y, scales=scales, scale=by_row.scale, zero=by_row.zero)


@lowers(Round)
def lower(gpu: DeviceInfo, call: Round[Tensor], outputs: list[Tensor]) -> Candidates:
    yield [launch(gpu, call.rounding, call.x, outputs[0])]
