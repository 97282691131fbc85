"""A few rows of x multiply a weight on the tensor cores. Each warp keeps to its own chunk.

With `scales_sums`, one product takes every chunk of the weight times every chunk of x, and the
blocks on its diagonal are kept. That costs less than the layouts of a batched product.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.binding import apply_epilogue
from ntcompile.lowerings.gemm.scaled_sums import (
    add_scaled_dot,
    is_dot_unsound,
    no_terms,
    without_padding,
)
from ntcompile.lowerings.gemm.skinny_tiles import SkinnyConfig
from ntcompile.lowerings.gemm.streams import load_epilogue, real_outputs
from ntcompile.lowerings.gemm.weight_tiles import add_dot, for_dot
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops.arithmetic import Tile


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
    config: SkinnyConfig, weight: Any, tile: Tile, step: Tile, x: Tile, acc: Tile, terms: Tile
) -> tuple[Tile, Tile]:
    if terms is None:
        return add_dot(config, weight, tile, step, x, acc), None
    return add_scaled_dot(config, weight, tile, x, acc, terms)


def _dots(config: SkinnyConfig, stream: Any, rows: Any, scaled: bool) -> tuple[Tile, ...]:
    """The products of the stream's weight and of its inner one, and whether to make them again."""
    if config.is_batched:
        acc = ntl.zeros((config.chunks, config.block_n, config.block_m), ntl.float32)
    else:
        acc = ntl.zeros((config.tile_rows, config.chunks * config.block_m), ntl.float32)
    terms = no_terms(config) if scaled else None
    inner_acc, inner_terms = acc, terms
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
        acc, terms = _add_dot(config, weight, tile, step, x, acc, terms)
        if inner is not None:
            inner_tile = inner.load_rest(step, inner_ahead)
            inner_ahead = inner.load_ahead(following)
            inner_acc, inner_terms = _add_dot(
                config, inner, inner_tile, step, x, inner_acc, inner_terms
            )
    sums = _over_chunks(config, acc)
    inner_sums = sums if inner is None else _over_chunks(config, inner_acc)
    if not scaled:
        return sums, inner_sums, 0
    outputs = real_outputs(config, stream)
    again = is_dot_unsound(config, weight, without_padding(config, sums, outputs), terms)
    if inner is not None:
        real_sums = without_padding(config, inner_sums, outputs)
        again |= is_dot_unsound(config, inner, real_sums, inner_terms)
    return sums, inner_sums, again


def project_rows(config: SkinnyConfig, stream: Any, rows: Any) -> None:
    pdl_wait(config)  # Programs that waited for longer would hold shared memory that others need.
    pdl_launch_dependents(config)
    load_epilogue(config, rows)
    sums, inner_sums, again = _dots(config, stream, rows, config.scales_sums)
    if config.scales_sums and again:
        sums, inner_sums, _ = _dots(config, stream, rows, False)
    rows.output = apply_epilogue(rows.epilogue, sums, inner_sums)
