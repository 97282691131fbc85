"""All that a chunk's tokens do to each other. `chunks.py` has the formulas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.arranging import MIN_DOT, looped, tiled
from ntcompile.lowerings.recurrent.gates import BoundGates, evaluate
from ntcompile.lowerings.recurrent.pieces import dot, matmul, split, store_pieces
from ntcompile.lowerings.recurrent.states import with_pointers
from ntcompile.ops.arithmetic import Tile, clamped
from ntcompile.runtime import Config, Kernel, Operands

# A chunk's lines of factors, with one for each token. The last line is for the whole chunk: its
# decay, and the logarithm of the most that it can magnify a state's error by.
WRITE, ERASE, READ, SKIP, CARRY, WHOLE, FACTORS = range(7)
KEYS = dict.fromkeys(("query", "key"), "batch KEY_HEADS GROUP tokens K")
# A decay of zero would make the quotients NaN. The exponential of this is zero too.
_LEAST_LOG = -120.0
# Adding it rounds a logarithm to so few bits that a chunk's sums of them are exact.
_ROUNDER = 1.5 * 2**13


@dataclass(frozen=True, kw_only=True)
class ChunkConfig(Config):
    chunk: int
    key_block: int
    is_bfloat16: bool
    # The pieces of the operands that lead to the outputs, and to the state.
    output_pieces: int
    state_pieces: int
    # A chunk's matrices: the pieces of its scores, and then any of its inverse.
    matrices: int


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(ChunkConfig):
    # Its decay is the logarithm.
    gates: BoundGates


def arrangement(config: PrepareConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, heads, chunks]`."""
    arranged = {"factors": looped(tiled(tensors["factors"], config.chunk).squeeze(4), 3)}
    for name in tensors.keys() & {"matrices", "carriers"}:
        arranged[name] = looped(tiled(tensors[name], *tensors[name].shape[-2:]).squeeze((4, 5)), 3)
    for name in KEYS:
        arranged[name] = tiled(tensors[name].flatten(1, 3), config.chunk, config.key_block)
    return with_pointers(tensors, arranged)


def _decayed(products: Tile, later: Tile, earlier: Tile, wanted: Tile) -> Tile:
    """Times the quotients of the decays, given the two parts of their logarithms."""
    later_coarse, later_fine = later
    earlier_coarse, earlier_fine = earlier
    gaps = ntl.minimum(ntl.abs(products), 0.0)  # Zeros, from which Triton takes the layout.
    gaps = gaps + later_coarse[:, None] - earlier_coarse[None, :]
    gaps = gaps + later_fine[:, None] - earlier_fine[None, :]
    return ntl.where(wanted, products * ntl.exp(gaps), 0.0)


def _doubled(config: Any, inverse: Tile, lower: Tile, distances: Tile, size: int) -> Tile:
    """From the inverses of the diagonal blocks of `size`, those of the blocks twice as large."""
    corners = ntl.where(distances // size == 1, -lower, 0.0)
    reached = matmul(config, split(config, corners, 2), split(config, inverse, 2))
    return matmul(config, split(config, inverse, 2), split(config, reached, 2), inverse)


def _inverse(config: Any, lower: Tile, rows: Tile, columns: Tile) -> Tile:
    """That of one plus a strictly lower triangle. Up to the least tile, its blocks are a batch."""
    blocks = ntl.arange(0, config.chunk // MIN_DOT)
    is_diagonal = blocks[:, None, None, None] == blocks[None, None, :, None]
    tiles = ntl.reshape(lower, (config.chunk // MIN_DOT, MIN_DOT, config.chunk // MIN_DOT, MIN_DOT))
    diagonal = ntl.sum(ntl.where(is_diagonal, tiles, 0.0), 2)
    distances = ntl.arange(0, MIN_DOT)[None, :, None] ^ ntl.arange(0, MIN_DOT)[None, None, :]
    small = ntl.where(distances == 0, 1.0, ntl.where(distances == 1, -diagonal, 0.0))
    for size in (2, 4, 8):
        small = _doubled(config, small, diagonal, distances, size)
    inverse = ntl.where(is_diagonal, small[:, :, None, :], 0.0)
    inverse = ntl.reshape(inverse, (config.chunk, config.chunk))
    for size in (16, 32):
        if size < config.chunk:
            inverse = _doubled(config, inverse, lower, rows ^ columns, size)
    if config.state_pieces > 1:  # A step of Newton's method squares the error.
        product = matmul(config, split(config, lower, 3), split(config, inverse, 3))
        residual = ntl.where(rows == columns, 1.0, 0.0) - inverse - product
        inverse = matmul(config, split(config, inverse, 1), split(config, residual, 1), inverse)
    return inverse


def application(config, factors, matrices, carriers, query, key) -> None:
    batch = factors[0].offsets(0)
    head = factors[0].offsets(1)
    places = ntl.arange(0, config.chunk)
    tokens = factors[0].offsets(2) * config.chunk + places
    inside = tokens < key.source.shape[3]
    rows = places[:, None]
    columns = places[None, :]
    config.gates.load(batch, tokens, head, inside)
    q = query
    k = key
    overlaps = dot(config, k, ntl.trans(k))
    key_squares = ntl.sum(ntl.where(rows == columns, overlaps, 0.0), 1)
    query_squares = ntl.sum(ntl.where(rows == columns, dot(config, q, ntl.trans(q)), 0.0), 1)

    logs = ntl.where(inside, evaluate(config.gates.decay, query_squares, key_squares), 0.0)
    logs = clamped(logs, _LEAST_LOG, None)
    # A difference of two large sums would lose the bits of a small decay after a large one.
    coarse = logs + _ROUNDER - _ROUNDER
    fine = logs - coarse
    coarse_after = ntl.cumsum(coarse, 0)
    fine_after = ntl.cumsum(fine, 0)
    coarse_before = coarse_after - coarse
    fine_before = fine_after - fine
    coarse_total, fine_total = ntl.split(ntl.sum(ntl.join(coarse, fine), 0))
    total = coarse_total + fine_total
    write = ntl.where(inside, evaluate(config.gates.write, query_squares, key_squares), 0.0)
    read = ntl.where(inside, evaluate(config.gates.read, query_squares, key_squares), 0.0)
    factors[WRITE] = write
    factors[READ] = read * ntl.exp(coarse_after + fine_after)
    carry = ntl.exp((coarse_total - coarse_after) + (fine_total - fine_after))
    factors[CARRY] = carry
    if config.gates.skip is not None:
        skip = evaluate(config.gates.skip, query_squares, key_squares)
        factors[SKIP] = ntl.where(inside, skip, 0.0)
    growth = total
    if config.gates.erase is not None:
        erase = ntl.where(inside, evaluate(config.gates.erase, query_squares, key_squares), 0.0)
        factors[ERASE] = erase * ntl.exp(coarse_before + fine_before)
        if config.state_pieces > config.output_pieces:
            along_key = ntl.log(ntl.abs(ntl.exp(logs) - erase * key_squares))
            growth = ntl.sum(ntl.maximum(logs, along_key), 0)
    factors[WHOLE] = ntl.where(places == 0, ntl.exp(total), growth)

    if config.gates.erase is not None:
        lower = _decayed(
            overlaps * erase[:, None],
            (coarse_before, fine_before),
            (coarse_after, fine_after),
            rows > columns,
        )
        inverse = _inverse(config, lower, rows, columns)
        if config.matrices > config.output_pieces:
            store_pieces(config, matrices, config.output_pieces, inverse, config.state_pieces)
    scores = _decayed(
        dot(config, q, ntl.trans(k)) * read[:, None],
        (coarse_after, fine_after),
        (coarse_after, fine_after),
        rows >= columns,
    )
    if config.gates.erase is not None:
        scores = matmul(
            config,
            split(config, scores, config.output_pieces + 1),
            split(config, inverse, config.output_pieces + 1),
        )
    store_pieces(config, matrices, 0, scores, config.output_pieces)
    if carriers is not None:
        turned = ntl.trans(k)
        carriers[0] = matmul(
            config, (turned, None, None), split(config, inverse * carry[:, None], 2)
        )


KERNEL = Kernel(
    "prepare_chunks",
    arrangement,
    application,
    factors="batch HEADS chunks _ _",
    **dict.fromkeys(("matrices", "carriers"), "batch HEADS chunks _ _ _"),
    **KEYS,
)
