"""One row of x times codes, where a whole row of the weight is one step.

Preparing x costs as much as decoding several rows of codes. So a program keeps x in registers, and
takes one tile of outputs in each of several rounds.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.binding import apply_epilogue
from ntcompile.lowerings.gemm.each_row import inputs_of, load_tiles, step_sums
from ntcompile.lowerings.gemm.scaled_sums import is_unsound, without_padding
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.gemm.streams import real_outputs
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops.arithmetic import Tile, f32


def _round(
    config: SkinnyConfig,
    stream: Any,
    row: Any,
    index: Tile,
    tile: Tile,
    inner_tile: Tile,
    x: Tile,
    factor: Tile,
    scaled: bool,
) -> tuple[Tile, Tile]:
    """Store a tile of outputs, and give the margins of the weight's sums and the inner one's."""
    for load in row.epilogue.loads:
        load.variable = f32(load.operand[index])
    acc, margins = step_sums(config, stream.weight, tile, 0, x, scaled)
    if stream.inner_weight is None:
        sums = ntl.sum(acc, 1)
        inner, inner_margins = sums, margins
    else:  # One exchange between the warps serves both.
        inner_acc, inner_margins = step_sums(config, stream.inner_weight, inner_tile, 0, x, scaled)
        sums, inner = ntl.split(ntl.sum(ntl.join(acc, inner_acc), 1))
    result = apply_epilogue(row.epilogue, sums[:, None] * factor, inner[:, None] * factor)
    row.output[index] = result
    return margins, inner_margins


def project_in_rounds(config: SkinnyConfig, stream: Any, row: Any) -> None:
    """Each round loads the next one's tiles. The first are loaded before the wait."""
    pdl_launch_dependents(config)
    next_tile, next_inner_tile = load_tiles(stream, 0)
    pdl_wait(config)
    if row.prologue is not None:
        row.statistics = row.prologue.statistics(config, row.x)
    x, terms = inputs_of(config, row, 0)
    factor = 1.0 if row.prologue is None else row.prologue.factor(config, terms)

    total = ntl.zeros((config.num_sums,), ntl.float32)
    inner_total = total
    for index in range(config.rounds):
        tile, inner_tile = next_tile, next_inner_tile
        if index + 1 < config.rounds:
            next_tile = stream.weight.load(index + 1)
            if stream.inner_weight is not None:
                next_inner_tile = stream.inner_weight.load(index + 1)
        own, inner = _round(config, stream, row, index, tile, inner_tile, x, factor, True)
        outputs = real_outputs(config, stream, index * config.block_n)
        total += ntl.sum(without_padding(config, own, outputs), 0)
        inner_total += ntl.sum(without_padding(config, inner, outputs), 0)

    if is_unsound(total, None if stream.inner_weight is None else inner_total):
        ntl.debug_barrier()  # The stores below replace those above.
        for again in range(config.rounds):
            # Step zero. If the compiler knew that, it would hold on to the first pass's x.
            same_x, _ = inputs_of(config, row, ntl.num_programs(1) - 1)
            codes, inner_codes = load_tiles(stream, again)
            _round(config, stream, row, again, codes, inner_codes, same_x, factor, False)
    if row.prologue is not None:
        row.prologue.store(config, row.x, row.statistics, factor)
