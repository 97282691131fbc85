"""The loop of the attention kernels: the blocks that a program visits, and their scores.

A program holds some positions of one side, and sweeps the other. Full blocks need no masking.
Partial ones do, as do those on the last edge.

In Triton 3.6, warp specialisation gained about 10% with one tile, but gave NaN with another.
Overlapping the softmax with the next matmul gained nothing. So the loop does neither.
"""

from __future__ import annotations

from collections.abc import Iterator

import ninetoothed.language as ntl

from ntcompile.lowerings.attention.config import AttentionConfig
from ntcompile.lowerings.attention.grid import load_block
from ntcompile.lowerings.attention.masking import apply_mask
from ntcompile.lowerings.attention.softmax import matmul
from ntcompile.ops.arithmetic import Tile, f32, tanh
from ntcompile.ops.attention.masking import FULL, PARTIAL, TILE


def _clamp(value: Tile, low: Tile, high: Tile) -> Tile:
    return ntl.minimum(ntl.maximum(value, low), high)


def visible_blocks(
    block_mask: Tile,
    batch: Tile,
    first: Tile,
    size: Tile,
    step: int,
    length: Tile,
    lower: Tile,
    upper: Tile,
    all_partial: bool,
) -> tuple[Tile, Tile, Tile, Tile]:
    """Where the full blocks start and their number, then the same for the partial ones.

    The program owns `size` positions from `first`. It goes along `length` others, `step` at a
    time, and each of its positions sees those from `lower` to `upper` ahead of it.
    """
    if block_mask is not None:
        line = block_mask.source.data_ptr() + batch * block_mask.source.stride(0)
        line += first // TILE * block_mask.source.stride(1)
        full = line + FULL * block_mask.source.stride(2)
        partial = line + PARTIAL * block_mask.source.stride(2)
        return (
            full + 1,
            ntl.load(full) * (TILE // step),
            partial + 1,
            ntl.load(partial) * (TILE // step),
        )

    last = first + size - 1
    start = 0 if lower is None else _clamp(first + lower, 0, length) // step
    stop = ntl.cdiv(length if upper is None else _clamp(last + upper + 1, 0, length), step)
    stop = ntl.maximum(stop, start)
    if all_partial:
        return stop, 0, start, stop - start
    full = 0 if lower is None else _clamp(ntl.cdiv(last + lower, step), start, stop)
    full_stop = (length if upper is None else _clamp(first + upper + 1, 0, length)) // step
    full_count = _clamp(full_stop, full, stop) - full
    return full, full_count, start, stop - start - full_count


def blocks_of_tile(
    owned: Tile, positions: Tile, size: int, swept: Tile, step: int,
    mask: Tile, block_mask: Tile, lower: Tile, upper: Tile,
) -> tuple[Tile, Tile, Tile, Tile]:  # fmt: skip
    """`visible_blocks`, for a program that holds the `size` `positions` of a tile of `owned`."""
    return visible_blocks(
        block_mask, owned.offsets(0), ntl.min(positions), size, step, swept.source.shape[-2],
        lower, upper, all_partial=mask is not None and block_mask is None,
    )  # fmt: skip


def as_partial(blocks: Tile, most: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    """The `blocks` of a band, with up to `most` of the first full ones counted as partial."""
    full, full_count, partial, partial_count = blocks
    moved = ntl.minimum(full_count, most)
    return full + moved, full_count - moved, partial, partial_count + moved


def block_at(
    block_mask: Tile,
    index: Tile,
    step: int,
    is_partial: bool,
    full: Tile,
    full_count: Tile,
    partial: Tile,
) -> Tile:
    """The block that a sweep visits at `index` of its partial part, or of its full part."""
    if block_mask is None and is_partial:
        return partial + index + ntl.where(partial + index < full, 0, full_count)
    if block_mask is None:
        return full + index
    entries = partial if is_partial else full
    if step == TILE:
        return ntl.load(entries + index)
    return ntl.load(entries + index // (TILE // step)) * (TILE // step) + index % (TILE // step)


def products(config: AttentionConfig, held: Tile, other: Tile) -> Tile:
    if config.exact_scores:
        return f32(ntl.dot(held.to(ntl.float64), ntl.trans(other).to(ntl.float64)))
    return matmul(config, held, ntl.trans(other), None)


def as_scores(config: AttentionConfig, sums: Tile, scale: Tile, softcap: Tile) -> Tile:
    if softcap is not None:
        return softcap * tanh(sums * (scale / softcap))
    return sums if config.unscaled else sums * scale


def masked(
    config: AttentionConfig, scores: Tile, positions: Tile, swept: Tile, block: Tile,
    mask: Tile, fill: Tile, lower: Tile, upper: Tile,
) -> Tile:  # fmt: skip
    """The scores of a partial block of `swept`, for rows at `positions`."""
    others = swept[block].offsets(-2)[None, :]
    distance, inside = others - positions[:, None], others < swept.source.shape[-2]
    return apply_mask(config, scores, mask, block, fill, distance, lower, upper, inside)


def sweep(
    config: AttentionConfig, blocks: Tile, step: int, held: Tile, positions: Tile, swept: Tile,
    mask: Tile, block_mask: Tile, scale: Tile, softcap: Tile, fill: Tile, lower: Tile, upper: Tile,
    descriptor: Tile = None, only: int | None = None, pool: Tile = None, page_table: Tile = None,
) -> Iterator[tuple[Tile, Tile, Tile, Tile]]:  # fmt: skip
    """For each of `blocks`: its index, its tile of `swept`, its scores, and any unmasked ones.

    The scores are those of the tile `held`, whose rows are at `positions`. Only a partial block
    has unmasked ones. `only` limits the sweep to the `FULL` or to the `PARTIAL` blocks.
    """
    full, full_count, partial, partial_count = blocks
    for is_partial in (False, True):
        if only != (FULL if is_partial else PARTIAL):
            for index in range(partial_count if is_partial else full_count):
                block = block_at(block_mask, index, step, is_partial, full, full_count, partial)
                tile = load_block(swept, descriptor, block, step, pool, page_table)
                scores = as_scores(config, products(config, held, tile), scale, softcap)
                if is_partial:
                    seen = masked(config, scores, positions, swept, block, mask, fill, lower, upper)
                    yield block, tile, seen, scores
                else:
                    yield block, tile, scores, None
