"""All that a chunk's tokens do to each other. `chunks.py` has the formulas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.arranging import looped, tiled
from ntcompile.lowerings.recurrent.gates import BoundGates, evaluate
from ntcompile.lowerings.recurrent.pieces import dot, matmul, split, store_pieces
from ntcompile.lowerings.recurrent.states import with_pointers
from ntcompile.ops.arithmetic import INFINITY, Tile, clamped, f32
from ntcompile.runtime import Config, Kernel, Operands

# A chunk's lines of factors, with one for each token. The last line is for the whole chunk: its
# decay, and the logarithm of the most that it can magnify a state's error by.
WRITE, ERASE, READ, SKIP, CARRY, WHOLE, FACTORS = range(7)
KEYS = dict.fromkeys(("query", "key"), "batch KEY_HEADS GROUP tokens K")
# A decay of zero would make the quotients NaN. The exponential of this is zero too.
_LEAST_LOG = -1000.0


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
    block_sizes: tuple[int, ...]


def arrangement(config: PrepareConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, heads, chunks]`."""
    arranged = {"factors": looped(tiled(tensors["factors"], config.chunk).squeeze(4), 3)}
    for name in tensors.keys() & {"matrices", "carriers"}:
        arranged[name] = looped(tiled(tensors[name], *tensors[name].shape[-2:]).squeeze((4, 5)), 3)
    for name in KEYS:
        arranged[name] = tiled(tensors[name].flatten(1, 3), config.chunk, config.key_block)
    return with_pointers(tensors, arranged)


def _quotients(later: Tile, earlier: Tile, wanted: Tile) -> Tile:
    """Of the decays whose logarithms these float64 sums are. In float32 they would cancel."""
    gaps = f32(later)[:, None] - f32(earlier)[None, :]
    gaps += f32(later - f32(later))[:, None] - f32(earlier - f32(earlier))[None, :]
    return ntl.exp(ntl.where(wanted, gaps, -INFINITY))


def _inverse(config: Any, lower: Tile, rows: Tile, columns: Tile) -> Tile:
    """That of one plus a strictly lower triangle, from its diagonal blocks of doubling sizes."""
    identity = ntl.where(rows == columns, 1.0, 0.0)
    inverse = identity - ntl.where((rows ^ columns) == 1, lower, 0.0)
    for size in config.block_sizes:
        corners = ntl.where((rows ^ columns) // size == 1, -lower, 0.0)
        reached = matmul(config, split(config, corners, 2), split(config, inverse, 2))
        inverse = matmul(config, split(config, inverse, 2), split(config, reached, 2), inverse)
    if config.state_pieces > 1:  # A step of Newton's method squares the error.
        product = matmul(config, split(config, lower, 3), split(config, inverse, 3))
        residual = identity - inverse - product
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
    query_squares = ntl.sum(f32(q) * f32(q), 1)
    key_squares = ntl.sum(f32(k) * f32(k), 1)

    logs = ntl.where(inside, evaluate(config.gates.decay, query_squares, key_squares), 0.0)
    logs = clamped(logs, _LEAST_LOG, None)
    after = ntl.cumsum(ntl.cast(logs, ntl.float64), 0)
    total = ntl.sum(ntl.cast(logs, ntl.float64), 0)
    write = ntl.where(inside, evaluate(config.gates.write, query_squares, key_squares), 0.0)
    read = ntl.where(inside, evaluate(config.gates.read, query_squares, key_squares), 0.0)
    factors[WRITE] = write
    factors[READ] = read * ntl.exp(f32(after))
    carry = ntl.exp(f32(total - after))
    factors[CARRY] = carry
    if config.gates.skip is not None:
        skip = evaluate(config.gates.skip, query_squares, key_squares)
        factors[SKIP] = ntl.where(inside, skip, 0.0)
    growth = f32(total)
    if config.gates.erase is not None:
        erase = ntl.where(inside, evaluate(config.gates.erase, query_squares, key_squares), 0.0)
        factors[ERASE] = erase * ntl.exp(f32(after - logs))
        if config.state_pieces > config.output_pieces:
            along_key = ntl.log(ntl.abs(ntl.exp(logs) - erase * key_squares))
            growth = ntl.sum(ntl.maximum(logs, along_key), 0)
    factors[WHOLE] = ntl.where(places == 0, ntl.exp(f32(total)), growth)

    if config.gates.erase is not None:
        lower = dot(config, k, ntl.trans(k)) * erase[:, None]
        lower *= _quotients(after - logs, after, rows > columns)
        inverse = _inverse(config, lower, rows, columns)
        if config.matrices > config.output_pieces:
            store_pieces(config, matrices, config.output_pieces, inverse, config.state_pieces)
    scores = dot(config, q, ntl.trans(k)) * read[:, None]
    scores *= _quotients(after, after, rows >= columns)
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
