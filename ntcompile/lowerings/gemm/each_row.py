"""One or two rows of x multiply a weight element by element. Each warp keeps to its own outputs."""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.binding import apply_epilogue
from ntcompile.lowerings.gemm.scaled_sums import is_unsound, row_sums, without_padding
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.gemm.streams import load_epilogue, real_outputs
from ntcompile.lowerings.gemm.weight_tiles import partial_sums
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops.arithmetic import Tile, f32


def inputs_of(config: SkinnyConfig, row: Any, step: Tile) -> tuple[Tile, Tile]:
    """What one step's weights multiply, and the prologue's terms."""
    values, terms = f32(row.x[step]), 0.0
    if row.prologue is not None:
        values, terms = row.prologue.apply(values, step, row.statistics)
    if config.masks_x and config.width % (config.chunks * config.block_k):
        # In three dimensions, Triton would go on to sum x across threads.
        values = ntl.where(config.columns_by_chunk(step) < config.width, values, 0.0)
    return values[None, :, :], terms


def step_sums(
    config: SkinnyConfig, weight: Any, tile: Tile, step: Tile, x: Tile, scaled: bool
) -> tuple[Tile, Tile]:
    """The sums, and their margins if they are `scaled`."""
    if scaled:
        return row_sums(config, weight, tile, x)
    return partial_sums(config, weight, f32(weight.decode(tile, step, config)) * x), 0.0


def _add_step(config: SkinnyConfig, stream: Any, step: Tile, tile: Tile, inner_tile: Tile) -> None:
    scaled = config.scales_sums
    for row in stream.rows:
        x, terms = inputs_of(config, row, step)
        if row.prologue is not None:
            row.terms = row.terms + terms
        sums, margins = step_sums(config, stream.weight, tile, step, x, scaled)
        row.acc = row.acc + sums
        row.margins = row.margins + margins
        if inner_tile is not None:
            sums, margins = step_sums(config, stream.inner_weight, inner_tile, step, x, scaled)
            row.inner_acc = row.inner_acc + sums
            row.inner_margins = row.inner_margins + margins


def _margins(config: SkinnyConfig, stream: Any, weight: Any, acc: Tile, margins: Tile) -> Tile:
    if weight is None:
        return None
    # Where nothing can cancel, the steps' own margins are left unused, and so cost nothing.
    total = margins if weight.may_cancel else ntl.abs(acc)
    return without_padding(config, total, real_outputs(config, stream))


def _must_sum_again(config: SkinnyConfig, stream: Any, row: Any) -> Tile:
    own = _margins(config, stream, stream.weight, row.acc, row.margins)
    inner = _margins(config, stream, stream.inner_weight, row.inner_acc, row.inner_margins)
    return is_unsound(own, inner)


def _sum_again(config: SkinnyConfig, weight: Any, row: Any) -> Tile:
    acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
    # Times one. If the compiler knew the step, it would hold on to the first pass's registers.
    for step in range(config.steps * ntl.num_programs(1)):
        x, _ = inputs_of(config, row, step)
        sums, _ = step_sums(config, weight, weight.load(step), step, x, False)
        acc += sums
    return ntl.sum(acc, 1)


def load_tiles(stream: Any, step: Tile) -> tuple[Tile, Tile]:
    tile = stream.weight.load(step)
    return tile, None if stream.inner_weight is None else stream.inner_weight.load(step)


def project_each_row(config: SkinnyConfig, stream: Any) -> None:
    """Each step loads the weights' tiles for the next, and the first are loaded before the wait."""
    pdl_launch_dependents(config)
    tile, inner_tile = load_tiles(stream, 0)
    pdl_wait(config)
    for row in stream.rows:
        load_epilogue(config, row)
    if stream.has_operands:
        ntl.debug_barrier()  # Or the assembler moves their loads down to their use.

    for row in stream.rows:
        row.acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
        row.inner_acc, row.margins, row.inner_margins = row.acc, row.acc, row.acc
        if row.prologue is not None:
            row.terms = ntl.zeros((config.chunks, config.block_k), ntl.float32)
            row.statistics = row.prologue.statistics(config, row.x)
    for step in ntl.range(0, config.steps - 1, loop_unroll_factor=config.unroll):
        next_tile, next_inner_tile = load_tiles(stream, step + 1)
        _add_step(config, stream, step, tile, inner_tile)
        tile = next_tile
        if inner_tile is not None:
            inner_tile = next_inner_tile
    _add_step(config, stream, config.steps - 1, tile, inner_tile)

    for row in stream.rows:
        factor = 1.0 if row.prologue is None else row.prologue.factor(config, row.terms)
        inner = ntl.sum(row.inner_acc, 1)
        sums = ntl.sum(row.acc, 1)
        if config.scales_sums and _must_sum_again(config, stream, row):
            sums = _sum_again(config, stream.weight, row)
            if inner_tile is not None:
                inner = _sum_again(config, stream.inner_weight, row)
        row.output = apply_epilogue(row.epilogue, sums[:, None] * factor, inner[:, None] * factor)
        if row.prologue is not None:
            row.prologue.store(config, row.x, row.statistics, factor)
