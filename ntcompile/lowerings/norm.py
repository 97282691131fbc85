from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_rows, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops import Normalize
from ntcompile.ops.arithmetic import Tile, f32, rounded
from ntcompile.ops.norm import MAX_WHOLE_ROW, Scale, StoredNorm, scaled_tile
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

_BY_ROW = ("output", "total", "x", "residual", "addend")


@dataclass(frozen=True, kw_only=True)
class NormConfig(Config):
    block_m: int
    block_n: int
    one_chunk: bool
    norm: Any
    first: Any = None
    residual_norm: Any = None
    scale: Any = None
    last_scale: Any = None
    siblings: tuple[StoredNorm[Any], ...] = ()

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_m": (1, 2, 4, 8, 16, 32), "num_warps": (1, 2, 4, 8, 16)}


def arrangement(config: NormConfig, tensors: Operands) -> Operands:
    rstd = tensors.pop("rstd", None)
    by_row = {*_BY_ROW, *(sibling.output.name for sibling in config.siblings)}
    rows = {name: tensors.pop(name) for name in tensors.keys() - by_row}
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
    return arranged


def _term(norm: Any, rows: Tile, chunk: Tile) -> Tile:
    values = f32(rows[chunk])
    if norm is not None:
        values, _ = norm.apply(values, rows.source.shape[-1])
    return values


def _summed(
    config: NormConfig, x: Tile, residual: Tile, total: Tile, chunk: Tile, store: bool
) -> Tile:
    values = _term(config.first, x, chunk)
    if residual is None:
        return values
    values += _term(config.residual_norm, residual, chunk)
    summed = rounded(scaled_tile(values, config.scale), total)
    if store:
        total[chunk] = summed
    return f32(summed)


def application(config, output, total, rstd, x, residual, addend) -> None:
    pdl_begin(config)
    width = x.source.shape[-1]
    if config.one_chunk:
        values = _summed(config, x, residual, total, 0, True)
        normed, factor = config.norm.apply(values, width)
        normed = normed if addend is None else normed + f32(addend[0])
        output[0] = scaled_tile(normed, config.last_scale)
        for sibling in config.siblings:
            sibling.output[0] = sibling.norm.weighted(values * factor)
    else:  # The row does not fit in registers, so it is read twice.
        squares = ntl.zeros((config.block_m, config.block_n), ntl.float32)
        for chunk in range(x.shape[0]):
            values = _summed(config, x, residual, total, chunk, True)
            squares += values * values
        factor = config.norm.factor(squares, width, 1)[:, None]
        for chunk in range(x.shape[0]):
            values = _summed(config, x, residual, total, chunk, False)
            output[chunk] = config.norm.weighted(values * factor, chunk)
    if rstd is not None:
        rstd = factor


KERNEL = Kernel(
    "rms_norm",
    arrangement,
    application,
    **dict.fromkeys(_BY_ROW, "*rows WIDTH"),
    rstd="*rows _",
)


def _bind_scale(binding: Binding, scale: Scale[Tensor] | None) -> Any:
    return scale and scale.map(lambda element: binding.operand(element[None], "_ _", "scale"))


@lowers(Normalize)
def lower(gpu: DeviceInfo, call: Normalize[Tensor], outputs: list[Tensor]) -> Candidates:
    width, binding = call.x.shape[-1], Binding()
    if width > MAX_WHOLE_ROW and not call.is_one_rms_norm:
        return
    total = None if call.residual is None else outputs[1]
    rstd = outputs[-1] if call.keep_rstd else None
    own = [outputs[0], total, call.x, call.residual, call.addend]
    rstd, *by_row = as_rows([rstd, *own, *outputs[2:][: len(call.siblings)]], call.order)
    siblings = (
        StoredNorm(binding.norm(norm), binding.operand(rows, "*rows WIDTH", "sibling"))
        for norm, rows in zip(call.siblings, by_row[len(own) :])
    )
    block_n = power_of_two(width) if width <= MAX_WHOLE_ROW else 4096
    config = NormConfig(
        **row_tile(gpu, call.x.numel() // width, block_n),
        block_n=block_n,
        one_chunk=width <= block_n,
        norm=binding.norm(call.norm),
        first=binding.norm(call.first),
        residual_norm=binding.norm(call.residual_norm),
        scale=_bind_scale(binding, call.scale),
        last_scale=_bind_scale(binding, call.last_scale),
        siblings=tuple(siblings),
    )
    operands = dict(zip(_BY_ROW, by_row), rstd=rstd)
    yield [KERNEL(gpu.tuned("norm", config), binding.tensors, **operands)]
