"""Products for few rows. A program owns a few rows of one weight, and streams them once.

A tile holds `chunks` neighbouring runs of `block_k` elements from each of `block_n` rows of the
weight. The fewest rows of x each multiply it element by element, and each warp keeps to its own
outputs. More rows use the tensor cores, and each warp keeps to its own chunk. Results are computed
transposed.

With `scales_sums`, one product takes every chunk of the weight times every chunk of x, and the
blocks on its diagonal are kept. That costs less than the layouts of a batched product.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, dot, f32
from ntcompile.lowerings.arranging import (
    MIN_DOT,
    Arranged,
    after,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.gemm.binding import apply_epilogue
from ntcompile.lowerings.gemm.scaled_sums import add_scaled_dot, is_not_finite, row_sums
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.gemm.streams import Stream, bind_streams
from ntcompile.lowerings.gemm.weight_tiles import add_dot, for_dot, partial_sums
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops import Gemm
from ntcompile.runtime import Kernel, Launch, Operands


def _in_chunks(
    config: SkinnyConfig, matrix: Arranged, rows: int, block_k: int, is_weight: bool
) -> Arranged:
    if config.block_m > 1 and config.chunks == 1:  # wgmma takes only matrices.
        return looped(tiled(matrix, rows, block_k), 1).squeeze(1)
    runs = matrix.tile((rows, block_k)).ravel()
    tiles = tiled(runs, config.chunks, rows, block_k)
    if config.block_m == 1:  # Triton deals warps out along the first dimension.
        tiles.dtype = tiles.dtype.permute((1, 0, 2)) if is_weight else tiles.dtype.squeeze(1)
    elif not config.is_batched:
        tiles.dtype = tiles.dtype.flatten(0, 2)
    return looped(tiles, 1).squeeze((1, 2, 3))


def _arrange_stream(config: SkinnyConfig, stream: Stream, tensors: Operands) -> Operands:
    own, shared = {}, {}
    for rows in stream.rows:
        own[rows.output.name] = tiled(tensors[rows.output.name], config.block_n, config.block_m)
        for load in rows.epilogue.loads:
            name, width = load.operand.name, config.block_m if load.has_rows else 1
            if load.left is not None:
                width = power_of_two(tensors[name].shape[1], least=MIN_DOT)
                left = tiled(tensors[load.left.name], config.block_m, width).squeeze(1)
                shared[load.left.name] = left[:1].expand((stream.end,))
            own[name] = tiled(tensors[name], config.block_n, width)
    own = {name: tiles.squeeze(1) for name, tiles in own.items()}
    for weight in filter(None, (stream.weight, stream.inner_weight)):
        for matrix in weight.operands:
            tile = config.block_n, config.block_k // matrix.columns
            own[matrix.name] = _in_chunks(config, matrix.arranged(tensors), *tile, True)
    return shared | {k: after(v, stream.start) if stream.start else v for k, v in own.items()}


def arrangement(config: SkinnyConfig, tensors: Operands) -> Operands:
    """The grid is the first projection's column tiles, then the second's, and so on."""
    arranged: Operands = {}
    for stream in config.streams:
        arranged |= _arrange_stream(config, stream, tensors)
    for name in tensors.keys() - arranged.keys():  # Every program reads x and the prologue's.
        tiles = _in_chunks(config, tensors[name], config.block_m, config.block_k, False)
        arranged[name] = tiles[:1].expand((stream.end,))
    return arranged


def _inputs(config: SkinnyConfig, row: Any, step: Tile) -> tuple[Tile, Tile]:
    """What one step's weights multiply, and the prologue's terms."""
    values, terms = f32(row.x[step]), 0.0
    if row.prologue is not None:
        values, terms = row.prologue.apply(values, step, row.statistics)
    values = values[None, :, :]
    if config.masks_x and config.width % (config.chunks * config.block_k):
        values = ntl.where(config.columns(step) < config.width, values, 0.0)
    return values, terms


def _sums(config: SkinnyConfig, weight: Any, tile: Tile, step: Tile, x: Tile, scaled: bool) -> Tile:
    if scaled:
        return row_sums(config, weight, tile, x)
    return partial_sums(config, weight, f32(weight.decode(tile, step, config)) * x)


def _add_step(config: SkinnyConfig, stream: Any, step: Tile, tile: Tile, inner_tile: Tile) -> None:
    for row in stream.rows:
        x, terms = _inputs(config, row, step)
        if row.prologue is not None:
            row.terms = row.terms + terms
        row.acc = row.acc + _sums(config, stream.weight, tile, step, x, config.scales_sums)
        if inner_tile is not None:
            sums = _sums(config, stream.inner_weight, inner_tile, step, x, config.scales_sums)
            row.inner_acc = row.inner_acc + sums


def _sum_again(config: SkinnyConfig, weight: Any, row: Any) -> Tile:
    acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
    # Times one. If the compiler knew the step, it would hold on to the first pass's registers.
    for step in range(config.steps * ntl.num_programs(1)):
        x, _ = _inputs(config, row, step)
        acc += _sums(config, weight, weight.load(step), step, x, False)
    return ntl.sum(acc, 1)


def _load_tiles(stream: Any, step: Tile) -> tuple[Tile, Tile]:
    tile = stream.weight.load(step)
    return tile, None if stream.inner_weight is None else stream.inner_weight.load(step)


def _load_operands(config: SkinnyConfig, rows: Any) -> None:
    """Before the sums, so that the epilogue does not wait for them."""
    for load in rows.epilogue.loads:
        if load.left is None:
            load.variable = f32(load.operand)
        elif config.block_m == 1:
            load.variable = ntl.sum(f32(load.operand) * f32(load.left), 1)[:, None] * load.scale
        else:
            load.variable = (
                dot(f32(load.operand), ntl.trans(f32(load.left)), None, False) * load.scale
            )


def _project_each_row(config: SkinnyConfig, stream: Any) -> None:
    """Each step loads the weights' tiles for the next, and the first are loaded before the wait."""
    pdl_launch_dependents(config)
    tile, inner_tile = _load_tiles(stream, 0)
    pdl_wait(config)
    for row in stream.rows:
        _load_operands(config, row)
    if stream.has_operands:
        ntl.debug_barrier()  # Or the assembler moves their loads down to their use.

    for row in stream.rows:
        row.acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
        row.inner_acc = row.acc
        if row.prologue is not None:
            row.terms = ntl.zeros((config.chunks, config.block_k), ntl.float32)
            row.statistics = row.prologue.statistics(config, row.x)
    for step in ntl.range(0, config.steps - 1, loop_unroll_factor=config.unroll):
        next_tile, next_inner_tile = _load_tiles(stream, step + 1)
        _add_step(config, stream, step, tile, inner_tile)
        tile = next_tile
        if inner_tile is not None:
            inner_tile = next_inner_tile
    _add_step(config, stream, config.steps - 1, tile, inner_tile)

    for row in stream.rows:
        factor = 1.0 if row.prologue is None else row.prologue.factor(config, row.terms)
        inner = ntl.sum(row.inner_acc, 1)
        sums = ntl.sum(row.acc, 1)
        if config.scales_sums and is_not_finite(sums if inner_tile is None else sums + inner):
            sums = _sum_again(config, stream.weight, row)
            if inner_tile is not None:
                inner = _sum_again(config, stream.inner_weight, row)
        row.output = apply_epilogue(row.epilogue, sums[:, None] * factor, inner[:, None] * factor)
        if row.prologue is not None:
            row.prologue.store(config, row.x, row.statistics, factor)


def _over_chunks(config: SkinnyConfig, acc: Tile) -> Tile:
    if config.chunks == 1:
        return acc
    if not config.scales_sums:
        return ntl.sum(acc, 0)
    blocks = ntl.reshape(acc, (config.chunks, config.block_n, config.chunks, config.block_m))
    chunks = ntl.arange(0, config.chunks)
    on_diagonal = chunks[:, None, None, None] == chunks[None, None, :, None]
    return ntl.sum(ntl.sum(ntl.where(on_diagonal, blocks, 0.0), 2), 0)


def _add_dot(
    config: SkinnyConfig, weight: Any, tile: Tile, step: Tile, x: Tile, acc: Tile, scaled: bool
) -> Tile:
    if scaled:
        return add_scaled_dot(config, weight, tile, x, acc)
    return add_dot(config, weight, tile, step, x, acc)


def _dots(config: SkinnyConfig, stream: Any, rows: Any, scaled: bool) -> tuple[Tile, Tile]:
    """The products of the stream's weight, and of its inner one."""
    if config.is_batched:
        acc = ntl.zeros((config.chunks, config.block_n, config.block_m), ntl.float32)
    else:
        acc = ntl.zeros((config.tile_rows, config.chunks * config.block_m), ntl.float32)
    inner_acc = acc
    weight, inner = stream.weight, stream.inner_weight
    # A group's scales come one step ahead. With two, Triton would not pipeline the loop.
    ahead = weight.load_ahead(0)
    inner_ahead = 0 if inner is None else inner.load_ahead(0)
    for step in range(config.steps):
        following = ntl.minimum(step + 1, config.steps - 1)
        x = for_dot(config, rows.x[step])
        x = ntl.trans(x, 0, 2, 1) if config.is_batched else ntl.trans(x)
        tile = weight.load_rest(step, ahead)
        ahead = weight.load_ahead(following)
        acc = _add_dot(config, weight, tile, step, x, acc, scaled)
        if inner is not None:
            inner_tile = inner.load_rest(step, inner_ahead)
            inner_ahead = inner.load_ahead(following)
            inner_acc = _add_dot(config, inner, inner_tile, step, x, inner_acc, scaled)
    sums = _over_chunks(config, acc)
    return sums, sums if inner is None else _over_chunks(config, inner_acc)


def _project_rows(config: SkinnyConfig, stream: Any, rows: Any) -> None:
    pdl_wait(config)  # Programs that waited for longer would hold shared memory that others need.
    pdl_launch_dependents(config)
    _load_operands(config, rows)
    sums, inner_sums = _dots(config, stream, rows, config.scales_sums)
    if config.scales_sums and is_not_finite(sums + inner_sums):
        sums, inner_sums = _dots(config, stream, rows, False)
    rows.output = apply_epilogue(rows.epilogue, sums, inner_sums)


def _project(config: SkinnyConfig, stream: Any) -> None:
    """Run the stream that this program belongs to: `stream`, or one of those that follow it."""
    if stream.following is None or ntl.program_id(0) < stream.end:
        if config.block_m == 1:
            _project_each_row(config, stream)
        else:
            for rows in stream.rows:
                _project_rows(config, stream, rows)
    else:
        _project(config, stream.following)


def application(config) -> None:
    _project(config, config.streams)


KERNEL = Kernel("gemm", arrangement, application)


def launch(config: SkinnyConfig, call: Gemm[Tensor], outputs: list[Tensor]) -> Launch:
    return KERNEL(*bind_streams(config, call, outputs))
