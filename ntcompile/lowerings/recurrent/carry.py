"""Carry some columns of a head's state through its chunks. `chunks.py` has the formulas.

A last state of float32 needs three pieces for each operand, where outputs of bfloat16 need one. But
the decays damp what early chunks do to it. So an early launch takes those with one piece, and
leaves its state `midway`. If that state matters after all, the second launch starts over.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl

from ntcompile.lowerings.arranging import broadcast, looped, tiled
from ntcompile.lowerings.recurrent.pieces import dot, load_pieces, matmul, split
from ntcompile.lowerings.recurrent.prepare import (
    CARRY,
    ERASE,
    FACTORS,
    KEYS,
    READ,
    SKIP,
    WHOLE,
    WRITE,
    ChunkConfig,
)
from ntcompile.lowerings.recurrent.states import State, address, offset, with_pointers
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.runtime import Kernel, Operands

# Beside the last state, bfloat16's error in one this small is less than float32's rounding.
_NEGLIGIBLE = 2.0**-17
# The logarithm of the damping that is expected to make it so.
_DAMPING = -16.0


@dataclass(frozen=True, kw_only=True)
class CarryConfig(ChunkConfig):
    block_v: int
    state: State
    erases: bool
    skips: bool
    is_early: bool = False

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_v": (16, 32, 64), "num_stages": (2, 3, 4)}


def arrangement(config: CarryConfig, tensors: Operands) -> Operands:
    """The grid is `[batch, heads, 1, tiles of values]`."""
    own = {n: tiled(tensors[n], config.chunk, config.block_v) for n in ("output", "value")}
    shared = {n: tiled(tensors[n].flatten(1, 3), config.chunk, config.key_block) for n in KEYS}
    shared["factors"] = tiled(tensors["factors"], config.chunk)
    for name in tensors.keys() & {"matrices", "carriers"}:
        shared[name] = tiled(tensors[name], *tensors[name].shape[-2:]).squeeze(4)
    arranged = {name: looped(tiles, 2) for name, tiles in own.items()}
    for name, tiles in shared.items():
        arranged[name] = broadcast(looped(tiles, 2), arranged["output"].shape)
    if "midway" in tensors:
        arranged["midway"] = tiled(tensors["midway"], config.key_block, config.block_v)
    return with_pointers(tensors, arranged)


def _through_chunks(
    config: Any, state: Tile, start: Tile, stop: Tile,
    output: Tile, query: Tile, key: Tile, value: Tile, factors: Tile,
    matrices: Tile, carriers: Tile,
) -> Tile:  # fmt: skip
    wholes = address(factors, output[0].offsets(0), output[0].offsets(1), WHOLE)
    for chunk in ntl.range(start, stop, num_stages=config.num_stages):
        line = chunk * FACTORS
        first = chunk * config.matrices
        decay = ntl.load(wholes + line * factors.source.stride(2))
        k = key[chunk]
        q = query[chunk]
        values = f32(value[chunk])
        written = values * factors[line + WRITE][:, None]
        if config.erases:
            held = matmul(config, (k, None, None), split(config, state, config.state_pieces))
        results = matmul(config, (q, None, None), split(config, state, config.output_pieces))
        if config.erases:
            written -= held * factors[line + ERASE][:, None]
        results *= factors[line + READ][:, None]
        if config.skips:
            results += values * factors[line + SKIP][:, None]
        results = matmul(
            config,
            load_pieces(matrices, first, config.output_pieces),
            split(config, written, config.output_pieces),
            results,
        )
        if carriers is not None and config.state_pieces == 1:
            state = dot(config, carriers[chunk], ntl.cast(written, ntl.bfloat16), state * decay)
        else:
            if config.erases:
                written = matmul(
                    config,
                    load_pieces(matrices, first + config.output_pieces, config.state_pieces),
                    split(config, written, config.state_pieces),
                )
            turned = ntl.trans(k)
            written *= factors[line + CARRY][:, None]
            state = matmul(
                config,
                (turned, None, None),
                split(config, written, config.state_pieces),
                state * decay,
            )
        output[chunk] = results
    return state


def _late_chunks(factors: Tile, batch: Tile, head: Tile, chunks: Tile) -> tuple[Tile, Tile]:
    """The first of them, and how much of a state at its start is left at the end at most."""
    first = chunks + ntl.zeros((), ntl.int32)
    growth = 0.0
    while (first > 0) & (growth > _DAMPING):
        first -= 1
        growth += ntl.load(address(factors, batch, head, first * FACTORS + WHOLE, 1))
    return first, ntl.exp(growth)


def application(config, output, query, key, value, factors, matrices, carriers, midway) -> None:
    batch = output[0].offsets(0)
    head = output[0].offsets(1)
    columns = output[0].offsets(3)[None, :]
    elements = ntl.arange(0, config.key_block)[:, None]
    inside = (columns < value.source.shape[3]) & (elements < key.source.shape[4])
    stop = factors.source.shape[2] // FACTORS
    if midway is not None:
        late, share = _late_chunks(factors, batch, head, stop)
        stop = late if config.is_early else stop
    if midway is None or config.is_early:
        state = config.state.load(batch, head, elements, columns, inside)
        state = _through_chunks(
            config, state, 0, stop, output, query, key, value, factors, matrices, carriers
        )
    else:
        state = midway
        doubt = ntl.max(ntl.abs(state)) * share
        while late >= 0:
            state = _through_chunks(
                config, state, late, stop, output, query, key, value, factors, matrices, carriers
            )
            is_precise = (late == 0) | (doubt <= _NEGLIGIBLE * ntl.max(ntl.abs(state)))
            late = ntl.where(is_precise, -1, 0)
            if late == 0:
                state = config.state.load(batch, head, elements, columns, inside)

    if config.is_early:
        midway = state
    elif config.state.new is not None:
        target = config.state.target(batch) + offset(config.state.new, head, elements, columns)
        ntl.store(target, state, mask=inside)
    config.state.check(batch)


KERNEL = Kernel(
    "carry_state",
    arrangement,
    application,
    **dict.fromkeys(("output", "value"), "batch HEADS tokens V"),
    **KEYS,
    factors="batch HEADS lines _",
    matrices="batch HEADS pieces _ _",
    carriers="batch HEADS chunks _ _",
    midway="batch HEADS K V",
)
