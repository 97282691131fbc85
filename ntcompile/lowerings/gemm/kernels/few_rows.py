"""The matmul for few rows. A program owns a few rows of one weight, and streams them once.

One or two rows of x multiply the weight element by element, and each warp keeps to its own outputs.
More rows go to the tensor cores, and each warp keeps to its own chunk. Either way the results are
computed transposed. With `scales_sums`, a program whose sums are unsound makes them again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, Arranged, after, looped, power_of_two, tiled
from ntcompile.lowerings.binding import Binding, apply_epilogue
from ntcompile.lowerings.gemm.kernels.gathered import (
    arrange_update,
    gathered_update,
    preload_updates,
)
from ntcompile.lowerings.gemm.kernels.slices import FewRowsConfig, ProjectionSlice, bind_slices
from ntcompile.lowerings.gemm.weight_tiles import add_dot, partial_sums
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops import Gemm
from ntcompile.ops.arithmetic import INFINITY, Tile, cast_to, dot, f32
from ntcompile.runtime import Kernel, Launch, Operands


def _in_rounds(config: FewRowsConfig, tiles: Arranged) -> Arranged:
    return tiles.tile((config.rounds,)) if config.rounds > 1 else tiles


def _in_chunks(
    config: FewRowsConfig, matrix: Arranged, rows: int, block_k: int, is_weight: bool
) -> Arranged:
    if config.block_m > 1 and config.chunks == 1:  # wgmma takes only matrices.
        return looped(tiled(matrix, rows, block_k), 1).squeeze(1)
    pieces = matrix.tile((rows, block_k)).ravel()
    tiles = tiled(pieces, config.chunks, rows, block_k)
    if config.block_m == 1:  # Triton deals warps out along the first dimension.
        tiles.dtype = tiles.dtype.permute((1, 0, 2)) if is_weight else tiles.dtype.squeeze(1)
    elif not config.is_batched:
        tiles.dtype = tiles.dtype.flatten(0, 2)
    if is_weight and config.rounds > 1:
        return _in_rounds(config, tiles.squeeze((1, 2, 3)))
    return looped(tiles, 1).squeeze((1, 2, 3))


def _arrange_projection(
    config: FewRowsConfig, projection: ProjectionSlice, tensors: Operands
) -> Operands:
    own: Operands = {}
    shared: Operands = {}
    for rows in projection.rows:
        own[rows.output.name] = tiled(tensors[rows.output.name], config.block_n, config.block_m)
        for load in rows.epilogue.loads:
            name, width = load.operand.name, config.block_m if load.has_rows else 1
            if load.ids is not None:
                shared |= arrange_update(config, projection, load, tensors)
                continue
            if load.left is not None:
                width = power_of_two(tensors[name].shape[1], least=MIN_DOT)
                left = tiled(tensors[load.left.name], config.block_m, width).squeeze(1)
                shared[load.left.name] = left[:1].expand((projection.end,))
            own[name] = tiled(tensors[name], config.block_n, width)
    own = {name: _in_rounds(config, tiles.squeeze(1)) for name, tiles in own.items()}
    for weight in filter(None, (projection.weight, projection.inner_weight)):
        for matrix in weight.operands:
            tile = config.block_n, config.block_k // matrix.columns
            own[matrix.name] = _in_chunks(config, matrix.arranged(tensors), *tile, True)
    return shared | {
        k: after(v, projection.start) if projection.start else v for k, v in own.items()
    }


def arrangement(config: FewRowsConfig, tensors: Operands) -> Operands:
    """The grid is the first projection's column tiles, then the second's, and so on."""
    arranged: Operands = {}
    for projection in config.slices:
        arranged |= _arrange_projection(config, projection, tensors)
    for name in tensors.keys() - arranged.keys():  # Every program reads x and the prologue's.
        rows = 1 if tensors[name].shape[0] == 1 else config.block_m
        tiles = _in_chunks(config, tensors[name], rows, config.block_k, False)
        arranged[name] = tiles[:1].expand((projection.end,))
    return arranged


def application(config) -> None:
    # With `else` between them, Triton would not let the slices share their shared memory.
    for projection in config.slices:
        if config.has_one_slice or projection.has_this_program():
            _project(config, projection)


def _project(config: FewRowsConfig, projection: Any) -> None:
    if config.rounds > 1:
        for row in projection.rows:
            _project_in_rounds(config, projection, row)
    elif config.block_m == 1:
        _project_each_row(config, projection)
    else:
        for rows in projection.rows:
            _project_rows(config, projection, rows)


def _project_each_row(config: FewRowsConfig, projection: Any) -> None:
    """Each step loads the weights' tiles for the next, and the first are loaded before the wait."""
    pdl_launch_dependents(config)
    tile, inner_tile = _load_tiles(projection, 0)
    for row in projection.rows:
        preload_updates(config, projection, row)
    pdl_wait(config)
    for row in projection.rows:
        _load_epilogue(config, projection, row)
    if projection.has_operands:
        ntl.debug_barrier()  # Or the assembler moves their loads down to their use.

    for row in projection.rows:
        row.acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
        row.inner_acc, row.margins, row.inner_margins = row.acc, row.acc, row.acc
        if row.prologue is not None:
            row.terms = ntl.zeros((config.chunks, config.block_k), ntl.float32)
            row.statistics = row.prologue.statistics(config, row.x)
    for step in ntl.range(0, config.steps - 1, loop_unroll_factor=config.unroll):
        next_tile, next_inner_tile = _load_tiles(projection, step + 1)
        _add_step(config, projection, step, tile, inner_tile)
        tile = next_tile
        if inner_tile is not None:
            inner_tile = next_inner_tile
    _add_step(config, projection, config.steps - 1, tile, inner_tile)

    for row in projection.rows:
        factor = 1.0 if row.prologue is None else row.prologue.factor(config, row.terms)
        inner = ntl.sum(row.inner_acc, 1)
        sums = ntl.sum(row.acc, 1)
        if config.scales_sums and _must_sum_again(config, projection, row):
            sums = _sum_again(config, projection.weight, row)
            if inner_tile is not None:
                inner = _sum_again(config, projection.inner_weight, row)
        row.output = apply_epilogue(row.epilogue, sums[:, None] * factor, inner[:, None] * factor)
        if row.prologue is not None:
            row.prologue.store(config, row.x, row.statistics, factor)


def _load_tiles(projection: Any, step: Tile) -> tuple[Tile, Tile]:
    tile = projection.weight.load(step)
    return tile, None if projection.inner_weight is None else projection.inner_weight.load(step)


def _load_epilogue(config: FewRowsConfig, projection: Any, rows: Any) -> None:
    """Before the sums, so that the epilogue does not wait for them."""
    for load in rows.epilogue.loads:
        if load.left is None:
            load.variable = f32(load.operand)
        elif load.ids is not None:
            load.variable = gathered_update(config, projection, load)
        elif config.block_m == 1:
            load.variable = ntl.sum(f32(load.operand) * f32(load.left), 1)[:, None] * load.scale
        else:
            load.variable = (
                dot(f32(load.operand), ntl.trans(f32(load.left)), None, False) * load.scale
            )


def _add_step(
    config: FewRowsConfig, projection: Any, step: Tile, tile: Tile, inner_tile: Tile
) -> None:
    scaled = config.scales_sums
    for row in projection.rows:
        x, terms = _inputs_of(config, row, step)
        if row.prologue is not None:
            row.terms = row.terms + terms
        sums, margins = _step_sums(config, projection.weight, tile, step, x, scaled)
        row.acc = row.acc + sums
        row.margins = row.margins + margins
        if inner_tile is not None:
            sums, margins = _step_sums(config, projection.inner_weight, inner_tile, step, x, scaled)
            row.inner_acc = row.inner_acc + sums
            row.inner_margins = row.inner_margins + margins


def _inputs_of(config: FewRowsConfig, row: Any, step: Tile) -> tuple[Tile, Tile]:
    """What one step's weights multiply, and the prologue's terms."""
    values, terms = f32(row.x[step]), 0.0
    if row.prologue is not None:
        values, terms = row.prologue.apply(values, step, row.statistics)
    if config.masks_x and config.width % (config.chunks * config.block_k):
        # In three dimensions, Triton would go on to sum x across threads.
        values = ntl.where(config.columns_by_chunk(step) < config.width, values, 0.0)
    return config.rounded(values)[None, :, :], terms


def _step_sums(
    config: FewRowsConfig, weight: Any, tile: Tile, step: Tile, x: Tile, scaled: bool
) -> tuple[Tile, Tile]:
    """The sums, and their margins if they are `scaled`."""
    if scaled:
        return weight.row_sums(tile, config, x)
    return partial_sums(config, weight, tile, step, x), 0.0


def _without_padding(
    config: FewRowsConfig, projection: Any, by_output: Tile, first: Tile = 0
) -> Tile:
    """The codes past a weight's last row are zeros, which need not stand for weights of zero."""
    if not projection.remainder:
        return by_output
    is_last = ntl.program_id(0) == projection.end - 1
    outputs = ntl.where(is_last, projection.remainder, config.block_n * config.rounds) - first
    return ntl.where(ntl.arange(0, config.block_n)[:, None] < outputs, by_output, 0.0)


def _must_sum_again(config: FewRowsConfig, projection: Any, row: Any) -> Tile:
    margins = _without_padding(
        config, projection, projection.weight.row_margins(row.acc, row.margins)
    )
    if projection.inner_weight is None:
        return _is_unsound(margins, None)
    inner = projection.inner_weight.row_margins(row.inner_acc, row.inner_margins)
    return _is_unsound(margins, _without_padding(config, projection, inner))


def _is_unsound(margins: Tile, inner_margins: Tile) -> Tile:
    """Whether one row's sums are not finite, or have lost too much."""
    if inner_margins is None:
        totals = ntl.sum(ntl.reshape(margins, (margins.numel, 1)), 0)
    else:
        totals = ntl.sum(ntl.reshape(ntl.join(margins, inner_margins), (margins.numel, 2)), 0)
    return ntl.min(ntl.cast((totals >= 0) & (totals < INFINITY), ntl.int32)) == 0


def _sum_again(config: FewRowsConfig, weight: Any, row: Any) -> Tile:
    acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
    # Times one. If the compiler knew the step, it would hold on to the first pass's registers.
    for step in range(config.steps * ntl.num_programs(1)):
        x, _ = _inputs_of(config, row, step)
        acc += partial_sums(config, weight, weight.load(step), step, x)
    return ntl.sum(acc, 1)


def _project_in_rounds(config: FewRowsConfig, projection: Any, row: Any) -> None:
    """Each round loads the next one's tiles. The first are loaded before the wait.

    Preparing x costs as much as decoding several rows of codes. So a program keeps x in registers,
    and takes one tile of outputs in each of several rounds. Without them, a 4-bit model of 8
    billion weights takes about 15% longer on an H200.
    """
    pdl_launch_dependents(config)
    next_tile, next_inner_tile = _load_tiles(projection, 0)
    pdl_wait(config)
    if row.prologue is not None:
        row.statistics = row.prologue.statistics(config, row.x)
    x, terms = _inputs_of(config, row, 0)
    factor = 1.0 if row.prologue is None else row.prologue.factor(config, terms)

    total = ntl.zeros((config.num_sums,), ntl.float32)
    inner_total = total
    for index in range(config.rounds):
        tile, inner_tile = next_tile, next_inner_tile
        if index + 1 < config.rounds:
            next_tile = projection.weight.load(index + 1)
            if projection.inner_weight is not None:
                next_inner_tile = projection.inner_weight.load(index + 1)
        own, inner = _round(config, projection, row, index, tile, inner_tile, x, factor, True)
        total += ntl.sum(_without_padding(config, projection, own, index * config.block_n), 0)
        inner_total += ntl.sum(
            _without_padding(config, projection, inner, index * config.block_n), 0
        )

    if _is_unsound(total, None if projection.inner_weight is None else inner_total):
        ntl.debug_barrier()  # The stores below replace those above.
        for again in range(config.rounds):
            # Step zero. If the compiler knew that, it would hold on to the first pass's x.
            same_x, _ = _inputs_of(config, row, ntl.num_programs(1) - 1)
            codes, inner_codes = _load_tiles(projection, again)
            _round(config, projection, row, again, codes, inner_codes, same_x, factor, False)
    if row.prologue is not None:
        row.prologue.store(config, row.x, row.statistics, factor)


def _round(
    config: FewRowsConfig,
    projection: Any,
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
    acc, margins = _step_sums(config, projection.weight, tile, 0, x, scaled)
    if projection.inner_weight is None:
        sums = ntl.sum(acc, 1)
        inner, inner_margins = sums, margins
    else:  # One exchange between the warps serves both.
        inner_acc, inner_margins = _step_sums(
            config, projection.inner_weight, inner_tile, 0, x, scaled
        )
        sums, inner = ntl.split(ntl.sum(ntl.join(acc, inner_acc), 1))
    result = apply_epilogue(row.epilogue, sums[:, None] * factor, inner[:, None] * factor)
    row.output[index] = result
    return margins, inner_margins


def _project_rows(config: FewRowsConfig, projection: Any, rows: Any) -> None:
    """A weight of one step is loaded before the wait."""
    tile, inner_tile = _load_tiles(projection, 0) if config.steps == 1 else (None, None)
    preload_updates(config, projection, rows)
    pdl_wait(config)  # Programs that waited for longer would hold shared memory that others need.
    if not config.signals_late:
        pdl_launch_dependents(config)
    _load_epilogue(config, projection, rows)
    sums, inner_sums, again = _dots(config, projection, rows, config.scales_sums, tile, inner_tile)
    if config.signals_late:
        pdl_launch_dependents(config)
    if config.scales_sums and again:
        sums, inner_sums, _ = _dots(config, projection, rows, False, tile, inner_tile)
    rows.output = apply_epilogue(rows.epilogue, sums, inner_sums)


def _dots(
    config: FewRowsConfig, projection: Any, rows: Any, scaled: bool, sole: Tile, inner_sole: Tile
) -> tuple[Tile, ...]:
    """The sums of the projection's weight and of its inner one, and whether to make them again.

    `sole` is the tile of a weight that has one step. A prologue is an RMSNorm, whose weight goes
    on x and whose factor goes on the sums.
    """
    if config.is_batched:
        acc = ntl.zeros((config.chunks, config.block_n, config.block_m), ntl.float32)
    else:
        acc = ntl.zeros((config.tile_rows, config.chunks * config.block_m), ntl.float32)
    terms = ntl.zeros((config.tile_rows // 16, 8, 4), ntl.float32) if scaled else None
    inner_acc, inner_terms = acc, terms
    weight, inner = projection.weight, projection.inner_weight
    norm = None if rows.prologue is None else rows.prologue.norm
    # Narrow operands come one step ahead. With two, Triton would not pipeline the loop.
    ahead = weight.load_ahead(0)
    inner_ahead = 0 if inner is None else inner.load_ahead(0)
    if norm is not None:
        norm_ahead, squares = norm.weight[0], ntl.zeros(config.x_shape, ntl.float32)
    for step in range(config.steps):
        following = ntl.minimum(step + 1, config.steps - 1)
        x = rows.x[step]
        if norm is not None:
            squares += f32(x) * f32(x)
            x = norm.weighted_by(f32(x), norm_ahead)
            norm_ahead = norm.weight[following]
        x = cast_to(x, config.dot_dtype)
        x = ntl.trans(x, 0, 2, 1) if config.is_batched else ntl.trans(x)
        tile = weight.load_rest(step, ahead) if sole is None else sole
        ahead = weight.load_ahead(following)
        acc, terms = _add_dot(config, weight, tile, step, x, acc, terms)
        if inner is not None:
            inner_tile = inner.load_rest(step, inner_ahead) if sole is None else inner_sole
            inner_ahead = inner.load_ahead(following)
            inner_acc, inner_terms = _add_dot(
                config, inner, inner_tile, step, x, inner_acc, inner_terms
            )
    sums = _over_chunks(config, acc)
    inner_sums = sums if inner is None else _over_chunks(config, inner_acc)
    if norm is not None:
        by_chunk = ntl.sum(squares, 2) if config.is_batched else ntl.trans(squares)
        factors = norm.factor(by_chunk, config.width, 0)[None, :]
        sums, inner_sums = sums * factors, inner_sums * factors
    if not scaled:
        return sums, inner_sums, 0
    again = weight.is_dot_unsound(config, _without_padding(config, projection, sums), terms)
    if inner is not None:
        again |= inner.is_dot_unsound(
            config, _without_padding(config, projection, inner_sums), inner_terms
        )
    return sums, inner_sums, again


def _add_dot(
    config: FewRowsConfig, weight: Any, tile: Tile, step: Tile, x: Tile, acc: Tile, terms: Tile
) -> tuple[Tile, Tile]:
    if config.sums_steps_apart:  # Subtracting, because Triton folds an addition back into the dot.
        return acc - (0.0 - add_dot(config, weight, tile, step, x, None)), None
    if terms is None:
        return add_dot(config, weight, tile, step, x, acc), None
    return weight.add_scaled_dot(tile, config, x, acc, terms)


def _over_chunks(config: FewRowsConfig, acc: Tile) -> Tile:
    """With `scales_sums`, every chunk of the weight met every chunk of x, and the blocks on the
    diagonal are kept. That costs less than the layouts of a batched matmul.
    """
    if config.chunks == 1:
        return acc
    if not config.scales_sums:
        return ntl.sum(acc, 0)
    blocks = ntl.reshape(acc, (config.chunks, config.block_n, config.chunks, config.block_m))
    chunks = ntl.arange(0, config.chunks)
    on_diagonal = chunks[:, None, None, None] == chunks[None, None, :, None]
    return ntl.sum(ntl.sum(ntl.where(on_diagonal, blocks, 0.0), 2), 0)


KERNEL = Kernel("gemm", arrangement, application)


def launch(config: FewRowsConfig, call: Gemm[Tensor], outputs: list[Tensor]) -> Launch:
    slices = bind_slices(binding := Binding(), config, call, outputs)
    return KERNEL(replace(config, slices=slices), binding.tensors)
