"""A recurrence over many tokens, as matmuls on chunks of them.

Within a chunk, let g[i] be the product of the decays up to token i, S the state before the chunk,
and u[i] the vector that token i writes under its key:

    u[i] = write[i] v[i] - erase[i] (g[i-1] k[i] S + sum(g[i-1] / g[j] (k[i] . k[j]) u[j], j < i))
    output[i] = read[i] (g[i] q[i] S + sum(g[i] / g[j] (q[i] . k[j]) u[j], j <= i)) + skip[i] v[i]
    next S = g[last] S + sum(g[last] / g[j] outer(k[j], u[j]))

The first launch does what needs no S, for all chunks at once: it inverts the triangular system for
u, and computes the scores. The second carries S from chunk to chunk.

A float32 operand goes to the tensor cores as one piece of bfloat16, or for float32's precision as
three. The keys and the queries are exact there, since their norms are part of the gates.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import (
    MIN_DOT,
    as_pointer,
    broadcast,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.recurrent.gates import BoundGates, bind_gates, evaluate
from ntcompile.lowerings.recurrent.norm import gated_norm
from ntcompile.lowerings.recurrent.states import State, address, offset, stashing
from ntcompile.lowerings.recurrent.step import bind_matrices
from ntcompile.ops.arithmetic import INFINITY, Tile, clamped, f32
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps

# A chunk's lines of factors, each with one for every token.
_WRITE, _ERASE, _READ, _SKIP, _CARRY, _DECAY, _FACTORS = range(7)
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
    # A chunk's matrices: the pieces of its scores, and then those of its inverse.
    matrices: int


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(ChunkConfig):
    # Its decay is the logarithm.
    gates: BoundGates
    block_sizes: tuple[int, ...]
    refines: bool


@dataclass(frozen=True, kw_only=True)
class CarryConfig(ChunkConfig):
    block_v: int
    state: State
    erases: bool
    skips: bool

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_v": (16, 32, 64, 128), "num_warps": (4, 8), "num_stages": (1, 2, 3)}


def _split(config: Any, x: Tile, pieces: int) -> tuple[Tile, Tile, Tile]:
    if not config.is_bfloat16:
        return x, None, None
    high = ntl.cast(x, ntl.bfloat16)
    if pieces == 1:
        return high, None, None
    middle = ntl.cast(x - f32(high), ntl.bfloat16)
    low = ntl.cast(x - f32(high) - f32(middle), ntl.bfloat16)
    return high, middle, low


def _dot(config: Any, left: Tile, right: Tile, total: Tile) -> Tile:
    if left is None or right is None:
        return total
    if config.is_bfloat16:
        return ntl.dot(left, right, total)
    return ntl.dot(f32(left), f32(right), total, input_precision="tf32x3")


def _matmul(config: Any, left: Tile, right: Tile, total: Tile = None) -> Tile:
    """Of two operands in pieces, the smallest products first."""
    high, middle, low = left
    right_high, right_middle, right_low = right
    sums = _dot(config, low, right_high, total)
    sums = _dot(config, middle, right_middle, sums)
    sums = _dot(config, high, right_low, sums)
    sums = _dot(config, middle, right_high, sums)
    sums = _dot(config, high, right_middle, sums)
    return _dot(config, high, right_high, sums)


def _with_pointers(tensors: Operands, arranged: Operands) -> Operands:
    return {name: as_pointer(tensors[name]) for name in tensors.keys() - arranged.keys()} | arranged


def prepare_arrangement(config: PrepareConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, heads, chunks]`."""
    arranged = {
        "factors": looped(tiled(tensors["factors"], config.chunk).squeeze(4), 3),
        "matrices": looped(
            tiled(tensors["matrices"], config.chunk, config.chunk).squeeze((4, 5)), 3
        ),
    }
    for name in ("query", "key"):
        arranged[name] = tiled(tensors[name].flatten(1, 3), config.chunk, config.key_block)
    return _with_pointers(tensors, arranged)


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
        corners = ntl.where((rows ^ columns) // size == 1, lower, 0.0)
        reached = ntl.dot(inverse, corners, input_precision="tf32")
        inverse -= ntl.dot(reached, inverse, input_precision="tf32")
    if config.refines:  # A step of Newton's method squares the error.
        residual = identity - inverse - ntl.dot(lower, inverse, input_precision="tf32x3")
        inverse += ntl.dot(inverse, residual, input_precision="tf32")
    return inverse


def _store_pieces(config: Any, matrices: Tile, first: int, matrix: Tile, pieces: int) -> None:
    high, middle, low = _split(config, matrix, pieces)
    matrices[first] = high
    if middle is not None:
        matrices[first + 1] = middle
        matrices[first + 2] = low


def prepare(config, factors, matrices, query, key) -> None:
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
    logs = ntl.cast(clamped(logs, _LEAST_LOG, None), ntl.float64)
    after = ntl.cumsum(logs, 0)
    total = ntl.sum(logs, 0)
    write = ntl.where(inside, evaluate(config.gates.write, query_squares, key_squares), 0.0)
    read = ntl.where(inside, evaluate(config.gates.read, query_squares, key_squares), 0.0)
    factors[_WRITE] = write
    factors[_READ] = read * ntl.exp(f32(after))
    factors[_CARRY] = ntl.exp(f32(total - after))
    factors[_DECAY] = ntl.where(places >= 0, ntl.exp(f32(total)), 0.0)
    if config.gates.skip is not None:
        skip = evaluate(config.gates.skip, query_squares, key_squares)
        factors[_SKIP] = ntl.where(inside, skip, 0.0)

    scores = _dot(config, q, ntl.trans(k), None) * read[:, None]
    scores *= _quotients(after, after, rows >= columns)
    _store_pieces(config, matrices, 0, scores, config.output_pieces)
    if config.gates.erase is not None:
        erase = ntl.where(inside, evaluate(config.gates.erase, query_squares, key_squares), 0.0)
        factors[_ERASE] = erase * ntl.exp(f32(after - logs))
        lower = _dot(config, k, ntl.trans(k), None) * erase[:, None]
        lower *= _quotients(after - logs, after, rows > columns)
        inverse = _inverse(config, lower, rows, columns)
        _store_pieces(config, matrices, config.output_pieces, inverse, config.state_pieces)


def carry_arrangement(config: CarryConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, heads, 1, tiles of values]`."""
    tiles = {
        "factors": tiled(tensors["factors"], config.chunk),
        "matrices": tiled(tensors["matrices"], config.chunk, config.chunk).squeeze(4),
    }
    for name in ("output", "value"):
        tiles[name] = tiled(tensors[name], config.chunk, config.block_v)
    for name in ("query", "key"):
        tiles[name] = tiled(tensors[name].flatten(1, 3), config.chunk, config.key_block)
    arranged = {name: looped(tile, 2) for name, tile in tiles.items()}
    for name in arranged.keys() - {"output", "value"}:
        arranged[name] = broadcast(arranged[name], arranged["output"].shape)
    return _with_pointers(tensors, arranged)


def _load_pieces(matrices: Tile, first: Tile, pieces: int) -> tuple[Tile, Tile, Tile]:
    high = matrices[first]
    if pieces == 1:
        return high, None, None
    middle = matrices[first + 1]
    low = matrices[first + 2]
    return high, middle, low


def carry(config, output, query, key, value, factors, matrices) -> None:
    batch = output[0].offsets(0)
    head = output[0].offsets(1)
    columns = output[0].offsets(3)[None, :]
    elements = ntl.arange(0, config.key_block)[:, None]
    inside = (columns < value.source.shape[3]) & (elements < key.source.shape[4])
    state = ntl.zeros((config.key_block, config.block_v), ntl.float32)
    if config.state.old is not None:
        source = config.state.source(batch) + offset(config.state.old, head, elements, columns)
        state = f32(ntl.load(source, mask=inside, other=0))

    chunks = ntl.cdiv(value.source.shape[2], config.chunk)
    for chunk in ntl.range(chunks, num_stages=config.num_stages):
        line = chunk * _FACTORS
        first = chunk * config.matrices
        decay = ntl.load(address(factors, batch, head, line + _DECAY))
        k = key[chunk]
        turned = ntl.trans(k)
        queries = query[chunk]
        values = f32(value[chunk])
        updates = values * factors[line + _WRITE][:, None]
        if config.erases:
            held = _matmul(config, (k, None, None), _split(config, state, config.state_pieces))
        results = _matmul(
            config, (queries, None, None), _split(config, state, config.output_pieces)
        )
        if config.erases:
            updates -= held * factors[line + _ERASE][:, None]
            updates = _matmul(
                config,
                _load_pieces(matrices, first + config.output_pieces, config.state_pieces),
                _split(config, updates, config.state_pieces),
            )
        results *= factors[line + _READ][:, None]
        if config.skips:
            results += values * factors[line + _SKIP][:, None]
        carried = updates * factors[line + _CARRY][:, None]
        results = _matmul(
            config,
            _load_pieces(matrices, first, config.output_pieces),
            _split(config, updates, config.output_pieces),
            results,
        )
        if config.state_pieces == 1 and config.is_bfloat16:
            state = _matmul(config, (turned, None, None), _split(config, carried, 1), state * decay)
        else:  # Tensor cores truncate each sum.
            added = _matmul(
                config, (turned, None, None), _split(config, carried, config.state_pieces)
            )
            state = ntl.fma(state, decay, added)
        output[chunk] = results

    if config.state.new is not None:
        target = config.state.target(batch) + offset(config.state.new, head, elements, columns)
        ntl.store(target, state, mask=inside)


_KEYS = dict.fromkeys(("query", "key"), "batch KEY_HEADS GROUP tokens K")
PREPARE = Kernel(
    "prepare_chunks",
    prepare_arrangement,
    prepare,
    factors="batch HEADS chunks _ _",
    matrices="batch HEADS chunks _ _ _",
    **_KEYS,
)
CARRY = Kernel(
    "carry_state",
    carry_arrangement,
    carry,
    **dict.fromkeys(("output", "value"), "batch HEADS tokens V"),
    **_KEYS,
    factors="batch HEADS lines _",
    matrices="batch HEADS pieces _ _",
)


def _shared_fields(call: Recurrence[Tensor]) -> dict[str, Any]:
    is_bfloat16 = call.query.dtype == call.key.dtype == torch.bfloat16

    def pieces(result: torch.dtype | None) -> int:
        is_coarse = call.is_rounded or result in (None, torch.bfloat16)
        return 1 if is_coarse or not is_bfloat16 else 3

    output_pieces = pieces(call.dtype)
    state_pieces = max(pieces(call.state_dtype), output_pieces)
    return {
        "chunk": 64 if is_bfloat16 else 32,
        "key_block": power_of_two(call.key.shape[3], least=MIN_DOT),
        "is_bfloat16": is_bfloat16,
        "output_pieces": output_pieces,
        "state_pieces": state_pieces,
        "matrices": output_pieces + state_pieces * (call.gates.erase is not None),
    }


def chunk_by_chunk(
    gpu: DeviceInfo, call: Recurrence[Tensor], outputs: list[Tensor]
) -> Iterator[Steps]:
    """With fewer and fewer stages. Nothing, if a decay may be negative."""
    gates = bind_gates(gate_binding := Binding(), call)
    if (log_decay := gates.decay.logarithm()) is None:
        return
    (batch, tokens, heads, value_size), fields = call.value.shape, _shared_fields(call)
    chunk, is_bfloat16 = fields["chunk"], fields["is_bfloat16"]
    grid = batch, heads, triton.cdiv(tokens, chunk)
    factors = call.value.new_empty((*grid, _FACTORS, chunk), dtype=torch.float32)
    piece_dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    matrices = call.value.new_empty((*grid, fields["matrices"], chunk, chunk), dtype=piece_dtype)
    keys = {
        name: x.transpose(1, 2)[:, :, None].expand(-1, -1, heads // x.shape[2], -1, -1)
        for name, x in (("query", call.query), ("key", call.key))
    }
    preparing = PrepareConfig(
        **fields,
        gates=replace(gates, decay=log_decay),
        block_sizes=tuple(2**level for level in range(1, chunk.bit_length() - 1)),
        refines=fields["state_pieces"] > 1 or not is_bfloat16,
    )
    preparing = gpu.tuned("prepare", preparing)
    first = PREPARE(preparing, gate_binding.tensors, factors=factors, matrices=matrices, **keys)

    state = bind_matrices(binding := Binding(), call, outputs)
    before = [first, *stashing(gpu, binding, getattr(call, "rows", None), state)]
    unnormed, after = outputs[0], []
    if call.norm is not None:
        unnormed = torch.empty_like(
            outputs[0], dtype=call.value.dtype if call.is_rounded else call.dtype
        )
        after.append(gated_norm(gpu, call.norm, unnormed, outputs[0]))
    operands = keys | {"output": unnormed.transpose(1, 2), "value": call.value.transpose(1, 2)}
    operands |= {"factors": factors.flatten(2, 3), "matrices": matrices.flatten(2, 3)}
    most = 32
    for num_stages in (3, 2, 1) if is_bfloat16 else (1,):
        carrying = CarryConfig(
            **fields,
            block_v=power_of_two(value_size, least=MIN_DOT, most=most),
            state=state,
            erases=gates.erase is not None,
            skips=gates.skip is not None,
            num_stages=num_stages,
        )
        yield [*before, CARRY(gpu.tuned("carry", carrying), binding.tensors, **operands), *after]
