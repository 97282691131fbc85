"""Products for few rows. A program owns a few rows of one weight, and streams them once."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from .._ops import Linear
from .._runtime import Card, Config, Kernel, Operands, Steps, has_aligned_rows, lowers
from .arithmetic import Tile, activated, f32, gained, inverse_rms, product, rounded
from .arranging import MIN_DOT, after, looped, power_of_two, tiled
from .overlap import await_previous, prefetch_rows, release_next


@dataclass(frozen=True, kw_only=True)
class LinearConfig(Config):
    # One row multiplies element by element; more use the tensor cores.
    rows: int
    columns: int
    depth: int
    unroll: int = 1
    # How many bytes of each weight row to fetch while the previous kernel runs.
    prefetch: int = 0
    width: int
    gate: str | None
    norm_offset: float
    # float16 has too little range to hold a row before its norm's factor is applied.
    normalise_first: bool
    tf32: bool
    second_start: int = 0
    third_start: int = 0

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        if self.rows == 1:
            tiles = {"columns": (1, 2, 4, 8, 16), "depth": (256, 512, 1024, 2048, 4096)}
            return {**tiles, "warps": (1, 2, 4, 8), "unroll": (1, 2, 4)}
        tiles = {"columns": (16, 32, 64, 128), "depth": (64, 128, 256, 512)}
        return {**tiles, "warps": (2, 4, 8), "stages": (2, 3, 4, 5, 6)}


def arrangement(config: LinearConfig, tensors: Operands) -> Operands:
    """The grid is the first output's column tiles, then the second's, then the third's."""
    starts = {"2": config.second_start, "3": config.third_start}
    outputs = [tensor for name, tensor in tensors.items() if name.startswith("output")]
    programs = sum(triton.cdiv(output.shape[1], config.columns) for output in outputs)
    arranged = {}
    for name, tensor in tensors.items():
        if name in ("x", "norm_weight"):
            rows = config.rows if name == "x" else 1
            tiles = looped(tiled(tensor, rows, config.depth), 1)[:1].squeeze(0).expand((programs,))
        elif "weight" in name:
            tiles = looped(tiled(tensor, config.columns, config.depth), 1).squeeze(1)
        else:
            tiles = tiled(tensor, 1 if "bias" in name else config.rows, config.columns).squeeze(0)
        arranged[name] = after(tiles, starts[name[-1]]) if name[-1] in starts else tiles
    first = arranged["output1"]
    return arranged | {"output1": first.pad(((0, programs - first.shape[0]),))}


def _prefetch(config: LinearConfig, weight: Tile, start: int) -> None:
    if weight is not None and config.prefetch:
        first = (ntl.program_id(0) - start) * config.columns
        rows = ntl.minimum(weight.source.shape[0] - first, config.columns)
        stride = weight.source.stride(0)
        first_row = weight.source.data_ptr() + first * stride
        prefetch_rows(config, first_row, stride, rows, config.prefetch)


def _zeros(config: LinearConfig) -> Tile:
    if config.rows == 1:
        return ntl.zeros((config.columns, config.depth), ntl.float32)
    return ntl.zeros((config.rows, config.columns), ntl.float32)


def _accumulate(config: LinearConfig, sums: Tile, values: Tile, weight: Tile, step: Tile) -> Tile:
    if config.rows == 1:
        return sums + f32(weight[step]) * f32(values)
    return product(rounded(values, weight), ntl.trans(weight[step]), sums, config.tf32)


def _finish(config: LinearConfig, sums: Tile, factor: Tile, bias: Tile) -> Tile:
    result = ntl.sum(sums, 1)[None, :] if config.rows == 1 else sums
    if factor is not None:
        result *= factor
    return result if bias is None else result + f32(bias)


def _project(
    config: LinearConfig,
    start: int,
    output: Tile,
    weight: Tile,
    bias: Tile,
    up_weight: Tile,
    up_bias: Tile,
    residual: Tile,
    x: Tile,
    norm_weight: Tile,
    eps: Tile,
) -> None:
    _prefetch(config, weight, start)
    _prefetch(config, up_weight, start)
    await_previous(config)

    if eps is not None:
        squares = ntl.zeros((config.rows, config.depth), ntl.float32)
    if config.normalise_first:
        for step in range(x.shape[0]):
            wide = f32(x[step])
            squares += wide * wide
        factor = inverse_rms(squares, config.width, eps)

    sums = _zeros(config)
    if up_weight is not None:
        up_sums = _zeros(config)
    for step in ntl.range(0, x.shape[0], loop_unroll_factor=config.unroll):
        values = x[step] if eps is None else f32(x[step])
        if config.normalise_first:
            values *= factor
        elif eps is not None:
            squares += values * values
        if norm_weight is not None:
            values = gained(values, norm_weight[step], config.norm_offset)
        sums = _accumulate(config, sums, values, weight, step)
        if up_weight is not None:
            up_sums = _accumulate(config, up_sums, values, up_weight, step)

    # The norm's factor is one number a row, so it can follow the product.
    deferred = eps is not None and not config.normalise_first
    late_factor = inverse_rms(squares, config.width, eps) if deferred else None
    result = _finish(config, sums, late_factor, bias)
    if up_weight is not None:
        up = _finish(config, up_sums, late_factor, up_bias)
        result = activated(result, config.gate, 1.0) * up
    output = result if residual is None else result + f32(residual)


def application(
    config,
    output1, weight1, bias1,
    output2, weight2, bias2,
    output3, weight3, bias3,
    up_weight, up_bias, residual, x, norm_weight, eps,
) -> None:  # fmt: skip
    release_next(config)
    if output2 is None or ntl.program_id(0) < config.second_start:
        _project(
            config, 0, output1, weight1, bias1, up_weight, up_bias, residual, x, norm_weight, eps
        )
    elif output3 is None or ntl.program_id(0) < config.third_start:
        _project(
            config,
            config.second_start,
            output2,
            weight2,
            bias2,
            None,
            None,
            None,
            x,
            norm_weight,
            eps,
        )
    else:
        _project(
            config,
            config.third_start,
            output3,
            weight3,
            bias3,
            None,
            None,
            None,
            x,
            norm_weight,
            eps,
        )


KERNEL = Kernel(
    "linear",
    arrangement,
    application,
    **{f"output{i}": f"rows N{i}" for i in "123"},
    **{f"weight{i}": f"N{i} K" for i in "123"},
    **{f"bias{i}": f"_ N{i}" for i in "123"},
    up_weight="N1 K",
    up_bias="_ N1",
    residual="rows N1",
    x="rows K",
    norm_weight="_ K",
)


def _tiles(card: Card, call: Linear[Tensor], columns: int) -> dict[str, int]:
    rows, width = call.x.shape
    tile_rows = 1 if rows == 1 else power_of_two(rows, least=MIN_DOT)
    if card.interpreted:
        depth = power_of_two(width, least=MIN_DOT, most=256)
        tile_columns = power_of_two(columns, least=MIN_DOT, most=2048)
        return {"rows": tile_rows, "columns": tile_columns, "depth": depth}
    if rows == 1:
        depth = power_of_two(width, least=256, most=1024)
        return {"rows": 1, "columns": 2 if call.gate else 4, "depth": depth, "warps": depth // 256}
    tile_columns = power_of_two(columns // (2 * card.processors), least=MIN_DOT, most=64)
    depth = power_of_two(width, least=MIN_DOT, most=8192 // tile_columns // call.x.itemsize * 2)
    depth = min(depth, 256 if not call.gate else 128)
    return {"rows": tile_rows, "columns": tile_columns, "depth": depth, "warps": 4, "stages": 4}


@lowers(Linear)
def lower(card: Card, call: Linear[Tensor], outputs: list[Tensor]) -> Steps:
    rows, width = call.x.shape
    dtype = outputs[0].dtype
    prefetches = card.hopper and all(map(has_aligned_rows, call.weights))
    config = card.tuned(
        LinearConfig(
            **_tiles(card, call, sum(output.shape[1] for output in outputs)),  # type: ignore[arg-type]
            overlap=card.hopper,
            prefetch=width * dtype.itemsize if prefetches else 0,
            width=width,
            gate=call.gate,
            norm_offset=call.norm_offset,
            normalise_first=call.eps is not None and rows > 1 and dtype == torch.float16,
            tf32=card.tf32 and dtype == torch.float32,
        )
    )
    ends = itertools.accumulate(triton.cdiv(output.shape[1], config.columns) for output in outputs)
    config = replace(config, **dict(zip(("second_start", "third_start"), ends)))  # type: ignore[arg-type]

    def as_row(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector[None]

    operands: Operands = {"x": call.x, "residual": call.residual, "eps": call.eps}
    for index, (output, weight, bias) in enumerate(zip(outputs, call.weights, call.biases), 1):
        operands |= {
            f"output{index}": output,
            f"weight{index}": weight,
            f"bias{index}": as_row(bias),
        }
    if call.gate:
        operands |= {"up_weight": call.weights[1], "up_bias": as_row(call.biases[1])}
    return [KERNEL(config, **operands, norm_weight=as_row(call.norm_weight))]
