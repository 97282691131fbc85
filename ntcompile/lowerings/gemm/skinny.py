"""Products for few rows. A program owns a few rows of one weight, and streams them once.

A tile holds `chunks` neighbouring runs of `block_k` elements from each of `block_n` rows of the
weight. Results are computed transposed.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import (
    MIN_DOT,
    Arranged,
    after,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.gemm.each_row import project_each_row
from ntcompile.lowerings.gemm.rounds import project_in_rounds
from ntcompile.lowerings.gemm.several_rows import project_rows
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.gemm.streams import Stream, bind_streams
from ntcompile.ops import Gemm
from ntcompile.runtime import Kernel, Launch, Operands


def _in_rounds(config: SkinnyConfig, tiles: Arranged) -> Arranged:
    return tiles.tile((config.rounds,)) if config.rounds > 1 else tiles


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
    if is_weight and config.rounds > 1:
        return _in_rounds(config, tiles.squeeze((1, 2, 3)))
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
    own = {name: _in_rounds(config, tiles.squeeze(1)) for name, tiles in own.items()}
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


def _project(config: SkinnyConfig, stream: Any) -> None:
    """Run the stream that this program belongs to: `stream`, or one of those that follow it."""
    if stream.following is None or ntl.program_id(0) < stream.end:
        if config.rounds > 1:
            for row in stream.rows:
                project_in_rounds(config, stream, row)
        elif config.block_m == 1:
            project_each_row(config, stream)
        else:
            for rows in stream.rows:
                project_rows(config, stream, rows)
    else:
        _project(config, stream.following)


def application(config) -> None:
    _project(config, config.streams)


KERNEL = Kernel("gemm", arrangement, application)


def launch(config: SkinnyConfig, call: Gemm[Tensor], outputs: list[Tensor]) -> Launch:
    return KERNEL(*bind_streams(config, call, outputs))
