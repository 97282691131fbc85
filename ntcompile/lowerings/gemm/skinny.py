"""Products for few rows. A program owns a few rows of one weight, and streams them once.

A tile holds `chunks` neighbouring runs of `block_k` elements from each of `block_n` rows of the
weight. One row of x multiplies it element by element, and each warp keeps to its own outputs. More
rows use the tensor cores, and each warp keeps to its own chunk. Results are computed transposed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, dot, f32, rounded
from ntcompile.lowerings.arranging import Arranged, after, evict_first, looped, tiled
from ntcompile.lowerings.gemm.binding import Binding, BoundEpilogue, apply_epilogue, load_operands
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops import Gemm
from ntcompile.ops.gemm import Projection, Weight
from ntcompile.runtime import Kernel, Launch, Operands, Symbol


@dataclass(frozen=True)
class Stream:
    """A projection, and the programs from `start` to `end` that compute it."""

    start: int
    end: int
    output: Symbol
    weight: Weight[Symbol]
    inner_weight: Weight[Symbol] | None
    epilogue: BoundEpilogue
    following: Stream | None

    def __iter__(self) -> Iterator[Stream]:
        return itertools.chain([self], self.following or ())


def _in_chunks(config: SkinnyConfig, matrix: Arranged, rows: int, is_weight: bool) -> Arranged:
    block_k = config.block_k * matrix.shape[1] // config.width  # Packed weights are narrower.
    if config.block_m > 1 and config.chunks == 1:  # wgmma takes only matrices.
        return looped(tiled(matrix, rows, block_k), 1).squeeze(1)
    runs = matrix.tile((rows, block_k)).ravel()
    tiles = tiled(runs, config.chunks, rows, block_k)
    if config.block_m == 1:  # Triton deals warps out along the first dimension.
        tiles.dtype = tiles.dtype.permute((1, 0, 2)) if is_weight else tiles.dtype.squeeze(1)
    return looped(tiles, 1).squeeze((1, 2, 3))


def arrangement(config: SkinnyConfig, tensors: Operands) -> Operands:
    """The grid is the first projection's column tiles, then the second's, and so on."""
    arranged: Operands = {}
    for stream in config.streams:
        heights = {load.operand.name: load.has_rows for load in stream.epilogue.loads}
        own = {
            name: tiled(tensors[name], config.block_n, config.block_m if has_rows else 1).squeeze(1)
            for name, has_rows in (heights | {stream.output.name: True}).items()
        }
        for weight in filter(None, (stream.weight, stream.inner_weight)):
            for name in (operand.name for operand in weight.operands):
                own[name] = _in_chunks(config, evict_first(tensors[name]), config.block_n, True)
        arranged |= {k: after(v, stream.start) if stream.start else v for k, v in own.items()}
    for name in tensors.keys() - arranged.keys():  # Every program reads x and the prologue's.
        tiles = _in_chunks(config, tensors[name], config.block_m, False)
        arranged[name] = tiles[:1].expand((stream.end,))
    return arranged


def _add_step(
    config: SkinnyConfig, stream: Any, step: Tile, tile: Tile, inner_tile: Tile, x: Tile,
    acc: Tile, inner_acc: Tile, squares: Tile,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    values = f32(x[step])
    if config.prologue is not None:
        squares += values * values
        values = config.prologue.apply(values, step)
    acc += ntl.sum(f32(stream.weight.decode(tile, step)) * values[None, :, :], 1)
    if inner_tile is not None:
        inner = f32(stream.inner_weight.decode(inner_tile, step))
        inner_acc += ntl.sum(inner * values[None, :, :], 1)
    return acc, inner_acc, squares


def _load_tiles(stream: Any, step: Tile) -> tuple[Tile, Tile]:
    tile = stream.weight.load(step)
    return tile, None if stream.inner_weight is None else stream.inner_weight.load(step)


def _times_one_row(
    config: SkinnyConfig, stream: Any, tile: Tile, inner_tile: Tile, x: Tile
) -> tuple[Tile, Tile]:
    """`tile` and `inner_tile` are the weights' first tiles. Each step loads those of the next."""
    acc = ntl.zeros((config.block_n, config.block_k), ntl.float32)
    inner_acc = acc
    squares = ntl.zeros((config.chunks, config.block_k), ntl.float32)
    for step in ntl.range(0, config.steps - 1, loop_unroll_factor=config.unroll):
        next_tile, next_inner_tile = _load_tiles(stream, step + 1)
        acc, inner_acc, squares = _add_step(
            config, stream, step, tile, inner_tile, x, acc, inner_acc, squares
        )
        tile = next_tile
        if inner_tile is not None:
            inner_tile = next_inner_tile
    acc, inner_acc, squares = _add_step(
        config, stream, config.steps - 1, tile, inner_tile, x, acc, inner_acc, squares
    )
    factor = 1.0 if config.prologue is None else config.prologue.factor(squares, config.width)
    return ntl.sum(acc, 1)[:, None] * factor, ntl.sum(inner_acc, 1)[:, None] * factor


def _add_dot(config: SkinnyConfig, weight: Any, step: Tile, rows: Tile, x: Tile, acc: Tile) -> Tile:
    return dot(rounded(weight.decode(weight.load(step), step), x), rows, acc, config.tf32)


def _times_rows(config: SkinnyConfig, stream: Any, x: Tile) -> tuple[Tile, Tile]:
    if config.chunks == 1:
        acc = ntl.zeros((config.block_n, config.block_m), ntl.float32)
    else:
        acc = ntl.zeros((config.chunks, config.block_n, config.block_m), ntl.float32)
    inner_acc = acc
    for step in range(config.steps):
        rows = ntl.trans(x[step]) if config.chunks == 1 else ntl.trans(x[step], 0, 2, 1)
        acc = _add_dot(config, stream.weight, step, rows, x, acc)
        if stream.inner_weight is not None:
            inner_acc = _add_dot(config, stream.inner_weight, step, rows, x, inner_acc)
    if config.chunks == 1:
        return acc, inner_acc
    return ntl.sum(acc, 0), ntl.sum(inner_acc, 0)


def _project(config: SkinnyConfig, stream: Any, x: Tile) -> None:
    if config.block_m == 1:
        pdl_launch_dependents(config)
        tile, inner_tile = _load_tiles(stream, 0)
        pdl_wait(config)
    else:  # Programs that waited for longer would hold shared memory that running ones need.
        pdl_wait(config)
        pdl_launch_dependents(config)

    load_operands(stream.epilogue)  # First, so that the epilogue does not wait for them.
    if config.block_m == 1:
        if stream.epilogue.loads:
            ntl.debug_barrier()  # Or the assembler moves them down to their use.
        result, inner = _times_one_row(config, stream, tile, inner_tile, x)
    else:
        result, inner = _times_rows(config, stream, x)
    stream.output = apply_epilogue(stream.epilogue, result, inner)


def _project_own(config: SkinnyConfig, stream: Any, x: Tile) -> None:
    if stream.following is None or ntl.program_id(0) < stream.end:
        _project(config, stream, x)
    else:
        _project_own(config, stream.following, x)


def application(config, x) -> None:
    _project_own(config, config.streams, x)


KERNEL = Kernel("gemm", arrangement, application, x="m K")


def launch(config: SkinnyConfig, call: Gemm[Tensor], outputs: list[Tensor]) -> Launch:
    binding = Binding()

    def stream(start: int, pairs: list[tuple[Projection[Tensor], Tensor]]) -> Stream:
        (projection, output), *rest = pairs
        columns, width = f"N{len(rest)}", output.shape[1]

        def bind(operand: Tensor) -> Symbol:
            is_packed = operand.shape[1] < config.width and not config.width % operand.shape[1]
            return binding.operand(operand, f"{columns} {'_' if is_packed else 'K'}", "weight")

        end = start + triton.cdiv(width, config.block_n)
        return Stream(
            start,
            end,
            binding.operand(output.T, f"{columns} m", "output"),
            projection.weight.map(bind),
            None if projection.inner is None else projection.inner.weight.map(bind),
            binding.epilogue(projection.epilogue, width, f"m {columns}", transposed=True),
            stream(end, rest) if rest else None,
        )

    streams = stream(0, list(zip(call.projections, outputs)))
    prologue = call.prologue and call.prologue.map(
        lambda operand: binding.operand(operand[None], "_ K", "prologue")
    )
    return KERNEL(replace(config, streams=streams, prologue=prologue), binding.tensors, x=call.x)
