from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import (
    as_pointer,
    as_rows,
    broadcast,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops import LayerNorm, RmsNorm, RmsNormDynamicEps, RmsNormWithRstd, SandwichNorm
from ntcompile.ops.arithmetic import (
    Tile,
    apply_norm_weight,
    f32,
    inverse_rms,
    mean_and_factor,
    rms_norm,
    rounded,
)
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

_PARAMETERS = ("weight", "bias", "first_weight")


@dataclass(frozen=True, kw_only=True)
class RmsNormConfig(Config):
    block_m: int
    block_n: int
    one_chunk: bool
    offset: float
    first_offset: float = 0.0
    centred: bool = False

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_m": (1, 2, 4, 8, 16, 32), "num_warps": (1, 2, 4, 8, 16)}


def arrangement(config: RmsNormConfig, tensors: Operands) -> Operands:
    rows = {name: tensors.pop(name) for name in _PARAMETERS if name in tensors}
    eps, rstd = tensors.pop("dynamic_eps", None), tensors.pop("rstd", None)
    arranged = {
        name: looped(tiled(tensor.flatten(0, tensor.ndim - 1), config.block_m, config.block_n), 1)
        for name, tensor in tensors.items()
    }
    for name, row in rows.items():
        tiles = tiled(row, 1, config.block_n)
        chunks = tiles if config.one_chunk else looped(tiles, 1)
        arranged[name] = broadcast(chunks, arranged["x"].shape)
    if rstd is not None:
        arranged["rstd"] = tiled(rstd.flatten(0, rstd.ndim - 1), config.block_m, 1)
    return arranged if eps is None else arranged | {"dynamic_eps": as_pointer(eps)}


def _summed(x: Tile, residual: Tile, total: Tile, chunk: Tile, store: bool) -> Tile:
    if residual is None:
        return f32(x[chunk])
    summed = rounded(f32(x[chunk]) + f32(residual[chunk]), total)
    if store:
        total[chunk] = summed
    return f32(summed)


def application(
    config, output, total, rstd, x, residual, weight, bias, first_weight,
    eps, first_eps, dynamic_eps,
) -> None:  # fmt: skip
    pdl_launch_dependents(config)
    pdl_wait(config)
    width = x.source.shape[-1]
    epsilon = eps if dynamic_eps is None else ntl.load(dynamic_eps.source.data_ptr())
    if config.one_chunk:
        if first_eps is None:
            values = _summed(x, residual, total, 0, True)
        else:
            first = rms_norm(f32(x[0]), width, first_eps, first_weight, config.first_offset)
            summed = rounded(first + f32(residual[0]), total)
            total[0] = summed
            values = f32(summed)
        if config.centred:
            inside = ntl.arange(0, config.block_n)[None, :] < width
            rough_mean = ntl.sum(values, 1)[:, None] / width
            offsets = ntl.where(inside, values - rough_mean, 0.0)
            totals = ntl.sum(ntl.join(offsets, offsets * offsets), 1, keep_dims=True)
            mean, factor = mean_and_factor(rough_mean, totals, width, epsilon)
            values -= mean
        else:
            factor = inverse_rms(values * values, width, epsilon)
        normed = apply_norm_weight(values * factor, weight, config.offset)
        output[0] = normed if bias is None else normed + f32(bias)
    else:  # The row does not fit in registers, so it is read twice.
        squares = ntl.zeros((config.block_m, config.block_n), ntl.float32)
        for chunk in range(x.shape[0]):
            values = _summed(x, residual, total, chunk, True)
            squares += values * values
        factor = inverse_rms(squares, width, epsilon)
        for chunk in range(x.shape[0]):
            normed = _summed(x, residual, total, chunk, False) * factor
            weights = None if weight is None else weight[chunk]
            output[chunk] = apply_norm_weight(normed, weights, config.offset)
    if rstd is not None:
        rstd = factor


KERNEL = Kernel(
    "rms_norm",
    arrangement,
    application,
    **dict.fromkeys(("output", "total", "x", "residual"), "*rows WIDTH"),
    rstd="*rows _",
    **dict.fromkeys(_PARAMETERS, "_ WIDTH"),
    dynamic_eps="_",
)


@lowers(RmsNorm)
@lowers(RmsNormDynamicEps)
@lowers(RmsNormWithRstd)
@lowers(LayerNorm)
@lowers(SandwichNorm)
def lower(gpu: DeviceInfo, call: RmsNorm[Tensor], outputs: list[Tensor]) -> Candidates:
    width = call.x.shape[-1]
    if width > MAX_WHOLE_ROW and isinstance(call, (LayerNorm, SandwichNorm)):
        return
    total = None if call.residual is None else outputs[1]
    rstd = outputs[-1] if isinstance(call, RmsNormWithRstd) else None
    by_row = as_rows([outputs[0], total, rstd, call.x, call.residual], call.order)
    block_n = power_of_two(width) if width <= MAX_WHOLE_ROW else 4096
    tile = row_tile(gpu, call.x.numel() // width, block_n)
    config = RmsNormConfig(
        **tile,
        block_n=block_n,
        one_chunk=width <= block_n,
        offset=call.offset,
        first_offset=getattr(call, "first_offset", 0.0),
        centred=isinstance(call, LayerNorm),
    )
    operands = dict(zip(("output", "total", "rstd", "x", "residual"), by_row))
    operands |= {name: getattr(call, name, None) for name in ("eps", "first_eps", "dynamic_eps")}
    for name in _PARAMETERS:
        if (row := getattr(call, name, None)) is not None:
            operands[name] = row[None]
    yield [KERNEL(gpu.tuned(config), **operands)]
