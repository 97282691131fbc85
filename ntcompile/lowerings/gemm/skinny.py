"""Products for few rows. A program owns a few rows of one weight, and streams them once.

A tile holds `chunks` neighbouring runs of `depth` elements from each of `columns` rows of the
weight. One row of `x` multiplies it element by element, and each warp keeps
to its own columns. More rows use the tensor cores, and each warp keeps to its own chunk.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, activated, apply_norm_weight, dot, f32
from ntcompile.lowerings.arranging import Arranged, after, evict_first, looped, tiled
from ntcompile.lowerings.gemm.skinny_tiles import LinearConfig, choose_config
from ntcompile.lowerings.norm import norm_steps
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops import Linear, RmsNorm
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, Operands, Steps, lowers


def _in_chunks(config: LinearConfig, matrix: Arranged, rows: int, is_weight: bool) -> Arranged:
    if config.rows > 1 and config.chunks == 1:  # Hopper's large products take only matrices.
        return looped(tiled(matrix, rows, config.depth), 1).squeeze(1)
    runs = matrix.tile((rows, config.depth)).ravel()
    tiles = tiled(runs, config.chunks, rows, config.depth)
    if config.rows == 1:  # Triton deals warps out along the first dimension.
        tiles.dtype = tiles.dtype.permute((1, 0, 2)) if is_weight else tiles.dtype.squeeze(1)
    return looped(tiles, 1).squeeze((1, 2, 3))


def arrangement(config: LinearConfig, tensors: Operands) -> Operands:
    """The grid is the first output's column tiles, then the second's, then the third's."""
    starts = {"2": config.second_start, "3": config.third_start}
    outputs = [tensor for name, tensor in tensors.items() if name.startswith("output")]
    programs = sum(triton.cdiv(output.shape[0], config.columns) for output in outputs)
    arranged = {}
    for name, tensor in tensors.items():
        if name in ("x", "norm_weight"):
            tiles = _in_chunks(config, tensor, config.rows, False)[:1].expand((programs,))
        elif "weight" in name:
            tiles = _in_chunks(config, evict_first(tensor), config.columns, True)
        else:
            tiles = tiled(tensor, config.columns, 1 if "bias" in name else config.rows).squeeze(1)
        arranged[name] = after(tiles, starts[name[-1]]) if name[-1] in starts else tiles
    first = arranged["output1"]
    return arranged | {"output1": first.pad(((0, programs - first.shape[0]),))}


def _add_step(
    config: LinearConfig, step: Tile, tile: Tile, up_tile: Tile, x: Tile, norm_weight: Tile,
    eps: Tile, sums: Tile, up_sums: Tile, squares: Tile,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    values = f32(x[step])
    if eps is not None:
        squares += values * values
    if norm_weight is not None:
        values = apply_norm_weight(values, norm_weight[step], config.norm_offset)
    sums += ntl.sum(f32(tile) * values[None, :, :], 1)
    if up_tile is not None:
        up_sums += ntl.sum(f32(up_tile) * values[None, :, :], 1)
    return sums, up_sums, squares


def _times_one_row(
    config: LinearConfig, weight: Tile, up_weight: Tile, tile: Tile, up_tile: Tile, x: Tile,
    norm_weight: Tile, eps: Tile,
) -> tuple[Tile, Tile]:  # fmt: skip
    """`tile` and `up_tile` are the weights' first tiles. Each step loads those of the next."""
    sums = ntl.zeros((config.columns, config.depth), ntl.float32)
    up_sums = sums
    squares = ntl.zeros((config.chunks, config.depth), ntl.float32)
    for step in ntl.range(0, config.steps - 1, loop_unroll_factor=config.unroll):
        next_tile = weight[step + 1]
        next_up_tile = None if up_weight is None else up_weight[step + 1]
        sums, up_sums, squares = _add_step(
            config, step, tile, up_tile, x, norm_weight, eps, sums, up_sums, squares
        )
        tile = next_tile
        if up_weight is not None:
            up_tile = next_up_tile
    sums, up_sums, squares = _add_step(
        config, config.steps - 1, tile, up_tile, x, norm_weight, eps, sums, up_sums, squares
    )
    # The norm's factor is one number, so it can follow the product.
    factor = 1.0 if eps is None else ntl.rsqrt(ntl.sum(squares) / config.width + eps)
    return ntl.sum(sums, 1)[:, None] * factor, ntl.sum(up_sums, 1)[:, None] * factor


def _times_rows(config: LinearConfig, weight: Tile, up_weight: Tile, x: Tile) -> tuple[Tile, Tile]:
    if config.chunks == 1:
        sums = ntl.zeros((config.columns, config.rows), ntl.float32)
    else:
        sums = ntl.zeros((config.chunks, config.columns, config.rows), ntl.float32)
    up_sums = sums
    for step in range(config.steps):
        rows = ntl.trans(x[step]) if config.chunks == 1 else ntl.trans(x[step], 0, 2, 1)
        sums = dot(weight[step], rows, sums, config.tf32)
        if up_weight is not None:
            up_sums = dot(up_weight[step], rows, up_sums, config.tf32)
    if config.chunks == 1:
        return sums, up_sums
    return ntl.sum(sums, 0), ntl.sum(up_sums, 0)


def _project(
    config: LinearConfig, start: int, output: Tile, weight: Tile, bias: Tile, up_weight: Tile,
    up_bias: Tile, residual: Tile, x: Tile, norm_weight: Tile, eps: Tile,
) -> None:  # fmt: skip
    # One row overlaps only if its weights are settled, so that no running kernel writes to them.
    if config.rows == 1:
        pdl_launch_dependents(config)
        tile = weight[0]
        up_tile = None if up_weight is None else up_weight[0]
        pdl_wait(config)
    else:  # Programs that waited for longer would hold shared memory that running ones need.
        pdl_wait(config)
        pdl_launch_dependents(config)

    # These load first, so that the epilogue does not wait for them.
    shift = 0.0 if bias is None else f32(bias)
    up_shift = 0.0 if up_bias is None else f32(up_bias)
    addend = 0.0 if residual is None else f32(residual)
    if config.rows == 1 and (bias is not None or residual is not None):
        ntl.debug_barrier()  # Or the assembler moves them down to their use.
    if config.rows == 1:
        result, up = _times_one_row(config, weight, up_weight, tile, up_tile, x, norm_weight, eps)
    else:
        result, up = _times_rows(config, weight, up_weight, x)
    result += shift
    if config.gate is not None:
        result = activated(result, config.gate, 1.0) * (up + up_shift)
    output = result + addend


def application(
    config,
    output1, weight1, bias1,
    output2, weight2, bias2,
    output3, weight3, bias3,
    up_weight, up_bias, residual, x, norm_weight, eps,
) -> None:  # fmt: skip
    if output2 is None or ntl.program_id(0) < config.second_start:
        _project(
            config, 0, output1, weight1, bias1, up_weight, up_bias, residual, x, norm_weight, eps
        )
    elif output3 is None or ntl.program_id(0) < config.third_start:
        start = config.second_start
        _project(config, start, output2, weight2, bias2, None, None, None, x, norm_weight, eps)
    else:
        start = config.third_start
        _project(config, start, output3, weight3, bias3, None, None, None, x, norm_weight, eps)


KERNEL = Kernel(
    "linear",
    arrangement,
    application,
    **{f"output{i}": f"N{i} rows" for i in "123"},
    **{f"weight{i}": f"N{i} K" for i in "123"},
    **{f"bias{i}": f"N{i} _" for i in "123"},
    up_weight="N1 K",
    up_bias="N1 _",
    residual="N1 rows",
    x="rows K",
    norm_weight="_ K",
)


def _normalise_first(
    gpu: DeviceInfo, call: Linear[Tensor], eps: float
) -> tuple[Steps, Linear[Tensor]]:
    """With several rows, a norm in every program would cost more than its share of the weight."""
    norm = RmsNorm(
        x=call.x,
        weight=call.norm_weight,
        eps=eps,
        offset=call.norm_offset,
        dtype=call.weights[0].dtype,
        order=[0, 1],
    )
    normed = norm.allocate()
    return norm_steps(gpu, norm, normed), replace(call, x=normed[0], eps=None, norm_weight=None)


@lowers(Linear)
def lower(gpu: DeviceInfo, call: Linear[Tensor], outputs: list[Tensor]) -> Candidates:
    steps: Steps = []
    if call.eps is not None and call.x.shape[0] > 1:
        steps, call = _normalise_first(gpu, call, call.eps)
    config = choose_config(gpu, call)
    ends = itertools.accumulate(triton.cdiv(output.shape[1], config.columns) for output in outputs)
    second_start, third_start, *_ = *ends, 0
    config = replace(config, second_start=second_start, third_start=third_start)

    operands: Operands = {"x": call.x, "eps": call.eps}
    biases = [None if bias is None else bias[:, None] for bias in call.biases]
    for i, (output, weight, bias) in enumerate(zip(outputs, call.weights, biases), 1):
        operands |= {f"output{i}": output.T, f"weight{i}": weight, f"bias{i}": bias}
    if call.gate:
        operands |= {"up_weight": call.weights[1], "up_bias": biases[1]}
    if call.residual is not None:
        operands["residual"] = call.residual.T
    if call.norm_weight is not None:
        operands["norm_weight"] = call.norm_weight[None]
    yield [*steps, KERNEL(config, **operands)]
