"""Choose each row's next token without sorting its vocabulary.

The first kernel gives each tile of the vocabulary its greatest score and its probability mass. The
second, with one program for each row, draws a tile and then a token of it. Top-k finds its
threshold by bisection. Top-p and min-p reject a draw that they would have cut, and draw again among
the tokens that rank ahead of it. Each reads only the tiles whose greatest score can matter. With
drafts, the second kernel goes on to the next row of logits for as long as it chooses the draft.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin, pdl_wait
from ntcompile.ops import Sample
from ntcompile.ops.arithmetic import INFINITY, Tile, f32, finite, in_order_of
from ntcompile.ops.sampling import BANNED, BANNED_EARLY, ENDS, SEEN
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

TILE = 128
_GREATEST_RANK = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class SampleConfig(Config):
    # How many tiles a program reads at once, and a power of two that covers all of them.
    step: int
    tiles: int
    # How many rows of logits a text has.
    places: int


def _entry(table: Tile, row: Tile) -> Tile:
    return table.source.data_ptr() + row * table.source.stride(0)


def _cell(table: Tile, row: Tile, column: Tile) -> Tile:
    return _entry(table, row) + column * table.source.stride(1)


def _start(config: SampleConfig, index: Tile, row: Tile, bases: Tile) -> Tile:
    """The index of the first token that the step has read, given that of the text's last."""
    return (
        index if bases is None else index - (index - ntl.load(_entry(bases, row))) % config.places
    )


def _token(texts: Tile, row: Tile, index: Tile) -> Tile:
    return _cell(texts, row, index % texts.source.shape[1])


def _rules(
    line: Tile, row: Tile, known: Tile, index: Tile, is_marked: Tile, min_lengths: Tile,
    penalties: Tile,
) -> Tile:  # fmt: skip
    """What `_scores` needs for the token after `index`. The marks cover those up to `known`."""
    is_short = index + 1 < ntl.load(_entry(min_lengths, row))
    banned = ntl.where(is_short, BANNED + BANNED_EARLY, BANNED)
    has_marks = ntl.load(_entry(is_marked, row)) != 0
    return line, row, has_marks, known, index, banned, ntl.load(_entry(penalties, row))


def _scores(
    logits: Tile, marks: Tile, texts: Tile, rules: Tile, tokens: Tile, wanted: Tile
) -> Tile:
    """The logits of `tokens` after the penalty and the bans. NaN counts as infinity."""
    line, row, has_marks, known, index, banned, penalty = rules
    inside = wanted & (tokens < logits.source.shape[1])
    values = ntl.load(_entry(logits, line) + tokens * logits.source.stride(1), mask=inside)
    scores = ntl.where(inside, f32(values), -INFINITY)
    if has_marks:
        bits = ntl.load(_entry(marks, row) + tokens * marks.source.stride(1), mask=inside, other=0)
        is_seen = bits & SEEN != 0
        for draft in range(known + 1, index + 1):
            is_seen |= tokens == ntl.load(_token(texts, row, draft))
        scores *= ntl.where(is_seen, ntl.where(scores < 0, penalty, 1 / penalty), 1.0)
        scores = ntl.where(bits & banned != 0, -INFINITY, scores)
    return ntl.where(scores == scores, scores, INFINITY)


def _weights(scores: Tile, greatest: Tile, temperature: Tile) -> Tile:
    return ntl.exp((scores - greatest) * (1 / temperature))


def summary_arrangement(config: SampleConfig, tensors: Operands) -> Operands:
    return {
        name: tiled(tensor, config.step) if name in ("maxes", "masses") else as_pointer(tensor)
        for name, tensor in tensors.items()
    }


def summary_application(
    config, maxes, masses, logits, rows, last, bases, texts, marks,
    is_marked, min_lengths, penalties, temperatures,
) -> None:  # fmt: skip
    pdl_begin(config)
    line = maxes.offsets(0)
    row = ntl.cast(ntl.load(_entry(rows, line // config.places)), ntl.int64)
    known = ntl.load(_entry(last, row))
    index = _start(config, known, row, bases) + line % config.places
    rules = _rules(line, row, known, index, is_marked, min_lengths, penalties)
    temperature = ntl.load(_entry(temperatures, row))
    tokens = maxes.offsets(1)[:, None] * TILE + ntl.arange(0, TILE)[None, :]
    scores = _scores(logits, marks, texts, rules, tokens, True)
    greatest = ntl.max(scores, 1)
    maxes = greatest
    if temperature > 0:
        masses = ntl.sum(_weights(scores, finite(greatest)[:, None], temperature), 1)


def _reaching(
    config: SampleConfig,
    logits: Tile,
    marks: Tile,
    texts: Tile,
    rules: Tile,
    lists: Tile,
    reaches: Tile,
) -> Iterator[tuple[Tile, Tile, Tile, Tile]]:
    """The tiles that `reaches` flags, a few at a time: their indices, tokens and scores."""
    line = _entry(lists, ntl.program_id(0))
    flags = ntl.cast(reaches, ntl.int32)
    ntl.debug_barrier()
    ntl.store(line + ntl.cumsum(flags, 0) - 1, ntl.arange(0, config.tiles), mask=reaches)
    ntl.debug_barrier()
    count = ntl.sum(flags, 0)
    for first in range(0, count, config.step):
        places = first + ntl.arange(0, config.step)
        listed = places < count
        tiles = ntl.load(line + places, mask=listed, other=0)
        tokens = tiles[:, None] * TILE + ntl.arange(0, TILE)[None, :]
        yield tiles, listed, tokens, _scores(logits, marks, texts, rules, tokens, listed[:, None])


def _around(ranks: Tile, pivot: Tile) -> tuple[Tile, Tile, Tile]:
    """How many of `ranks` reach `pivot`, the least of those, and the greatest of the others."""
    reaches = ranks >= pivot
    least = ntl.min(ntl.where(reaches, ranks, _GREATEST_RANK))
    greatest = ntl.max(ntl.where(reaches, -_GREATEST_RANK, ranks))
    return ntl.sum(ntl.cast(reaches, ntl.int32)), least, greatest


def _kth_score(
    config: SampleConfig,
    logits: Tile,
    marks: Tile,
    texts: Tile,
    rules: Tile,
    lists: Tile,
    maxes: Tile,
    k: Tile,
) -> Tile:
    tile_ranks = in_order_of(maxes)
    low = in_order_of(ntl.full((), -INFINITY, ntl.float32))
    high = ntl.max(tile_ranks)
    while low < high:
        pivot = ntl.maximum((low >> 1) + (high >> 1), low + 1)
        count, above, below = _around(tile_ranks, pivot)
        if count < k:  # Otherwise the tiles' greatest scores are enough.
            count *= 0
            for _tiles, _listed, _tokens, scores in _reaching(
                config, logits, marks, texts, rules, lists, tile_ranks >= pivot
            ):
                more, least, greatest = _around(in_order_of(scores), pivot)
                count += more
                above = ntl.minimum(above, least)
                below = ntl.maximum(below, greatest)
        low = ntl.where(count >= k, above, low)
        high = ntl.where(count >= k, high, below)
    magnitude = ntl.cast(ntl.abs(low), ntl.float32, bitcast=True)
    return ntl.where(low < 0, -magnitude, magnitude)


def _weights_ahead(scores: Tile, tokens: Tile, pivot: Tile, greatest: Tile, heat: Tile) -> Tile:
    """Of the tokens that rank ahead of `pivot`. As in a stable sort, the later of two ties does."""
    score, token = pivot
    is_ahead = (scores > score) | ((scores == score) & (tokens > token))
    return ntl.where(is_ahead, _weights(scores, greatest, heat), 0.0)


def _masses_ahead(
    config: SampleConfig, logits: Tile, marks: Tile, texts: Tile, rules: Tile, lists: Tile,
    masses: Tile, maxes: Tile, pivot: Tile, greatest: Tile, temperature: Tile,
) -> Tile:  # fmt: skip
    line = _entry(masses, rules[0])
    reaches = (maxes >= pivot[0]) & (maxes > -INFINITY)
    for tiles, listed, tokens, scores in _reaching(
        config, logits, marks, texts, rules, lists, reaches
    ):
        weights = _weights_ahead(scores, tokens, pivot, greatest, temperature)
        ntl.store(line + tiles, ntl.sum(weights, 1), mask=listed)
    ntl.debug_barrier()
    return ntl.load(line + ntl.arange(0, config.tiles), mask=reaches, other=0.0)


def _first(flags: Tile, size: int) -> Tile:
    return ntl.min(ntl.where(flags, ntl.arange(0, size), size))


def _draw(weights: Tile, size: int, seed: Tile, counter: Tile) -> Tile:
    """An index with a probability in proportion to its weight: the winner of a race."""
    times = -ntl.log(ntl.rand(seed, counter + ntl.arange(0, size)))
    speeds = ntl.where(weights > 0, weights / ntl.maximum(times, 1e-30), -1.0)
    return _first(speeds == ntl.max(speeds), size)


def _choose(
    config: SampleConfig, logits: Tile, marks: Tile, texts: Tile, rules: Tile, lists: Tile,
    maxes: Tile, masses: Tile, temperatures: Tile, top_ks: Tile, top_ps: Tile, min_ps: Tile,
    seed: Tile,
) -> tuple[Tile, Tile]:  # fmt: skip
    """A token, and whether the scores were finite."""
    line = rules[0]
    row = rules[1]
    temperature = ntl.load(_entry(temperatures, row))
    tiles = ntl.arange(0, config.tiles)
    exists = tiles < maxes.source.shape[1]
    tile_maxes = ntl.load(_entry(maxes, line) + tiles, mask=exists, other=-INFINITY)
    greatest = ntl.max(tile_maxes)
    is_sound = ntl.abs(greatest) < INFINITY
    token = ntl.full((), -1, ntl.int32)

    if is_sound & (temperature > 0):
        top_k = ntl.load(_entry(top_ks, row))
        top_p = ntl.load(_entry(top_ps, row))
        least = greatest + temperature * ntl.log(ntl.load(_entry(min_ps, row)))
        pivot = ntl.full((), -INFINITY, ntl.float32), token
        ahead = ntl.load(_entry(masses, line) + tiles, mask=exists, other=0.0)
        ahead *= _weights(tile_maxes, greatest, temperature)
        if (top_k > 0) & (top_k < logits.source.shape[1]):
            threshold = _kth_score(config, logits, marks, texts, rules, lists, tile_maxes, top_k)
            pivot = threshold, token
            ahead = _masses_ahead(
                config, logits, marks, texts, rules, lists, masses,
                tile_maxes, pivot, greatest, temperature,
            )  # fmt: skip
        limit = top_p * ntl.sum(ahead)
        counter = ntl.zeros((), ntl.int32)
        while token < 0:
            drawn = _draw(ahead, config.tiles, seed, counter) * TILE + ntl.arange(0, TILE)
            scores = _scores(logits, marks, texts, rules, drawn, True)
            weights = _weights_ahead(scores, drawn, pivot, greatest, temperature)
            is_drawn = ntl.arange(0, TILE) == _draw(weights, TILE, seed, counter + config.tiles)
            counter += config.tiles + TILE
            pivot = (
                ntl.max(ntl.where(is_drawn, scores, -INFINITY)),
                ntl.max(ntl.where(is_drawn, drawn, 0)),
            )
            is_kept = pivot[0] >= least
            if (top_p < 1) | (pivot[0] < least):
                ahead = _masses_ahead(
                    config, logits, marks, texts, rules, lists, masses,
                    tile_maxes, pivot, greatest, temperature,
                )  # fmt: skip
                mass = ntl.sum(ahead)
                is_kept = (is_kept & (mass < limit)) | ~(mass > 0)
            token = ntl.where(is_kept, pivot[1], -1)
    else:
        start = _first(tile_maxes == greatest, config.tiles) * TILE
        best = _scores(logits, marks, texts, rules, start + ntl.arange(0, TILE), True)
        token = start + _first(best == greatest, TILE)
    return token, is_sound


def choice_arrangement(config: SampleConfig, tensors: Operands) -> Operands:
    arranged = {name: as_pointer(tensors[name]) for name in tensors.keys() - {"results"}}
    return arranged | {"results": tiled(tensors["results"], 1)}


def choice_application(
    config, results, maxes, masses, lists, logits, rows, last, bases, stops, recent, texts,
    marks, is_marked, min_lengths, penalties, temperatures, top_ks, top_ps, min_ps, seeds,
) -> None:  # fmt: skip
    pdl_wait(config)
    batch = ntl.program_id(0)
    row = ntl.cast(ntl.load(_entry(rows, batch)), ntl.int64)
    index = ntl.load(_entry(last, row))
    stop = ntl.load(_entry(stops, row))
    start = _start(config, index, row, bases)
    result = ntl.load(_cell(recent, row, index % recent.source.shape[1]))
    is_due = index < stop
    while is_due:
        line = batch * config.places + index - start
        rules = _rules(line, row, index, index, is_marked, min_lengths, penalties)
        index += 1
        token, is_sound = _choose(
            config, logits, marks, texts, rules, lists, maxes, masses,
            temperatures, top_ks, top_ps, min_ps, ntl.load(_entry(seeds, row)) + index,
        )  # fmt: skip
        result = ntl.cast(ntl.where(is_sound, token, -1 - token), ntl.int64)
        mark = ntl.load(_cell(marks, row, token))
        is_right = token == ntl.load(_token(texts, row, index))
        stop = ntl.where(rules[2] & (mark & ENDS != 0), index, stop)
        ntl.debug_barrier()  # Every warp has read the tables.
        ntl.store(_entry(last, row), index)
        ntl.store(_entry(stops, row), stop)
        ntl.store(_cell(recent, row, index % recent.source.shape[1]), result)
        ntl.store(_token(texts, row, index), token)
        ntl.store(_cell(marks, row, token), mark | SEEN)
        is_due = is_right & (index < stop) & (index - start < config.places)
        if config.places > 1:
            ntl.debug_barrier()
    results = result


_SHAPES = {
    **dict.fromkeys(("maxes", "masses"), "lines TILES"),
    **dict.fromkeys(("rows", "results"), "batch"),
    **dict.fromkeys(("last", "bases", "stops", "is_marked", "min_lengths", "penalties"), "count"),
    **dict.fromkeys(("temperatures", "top_ks", "top_ps", "min_ps", "seeds"), "count"),
    "lists": "batch TILES",
    "logits": "lines VOCABULARY",
    "marks": "count VOCABULARY",
    "recent": "count RECENT",
    "texts": "count length",
}
SUMMARY_KERNEL = Kernel("summarise_scores", summary_arrangement, summary_application, **_SHAPES)
CHOICE_KERNEL = Kernel("choose_token", choice_arrangement, choice_application, **_SHAPES)


@lowers(Sample)
def lower(gpu: DeviceInfo, call: Sample[Tensor], outputs: list[Tensor]) -> Candidates:
    (lines, vocabulary), batch = call.logits.shape, len(call.rows)
    sizes = lines, triton.cdiv(vocabulary, TILE)
    scratch = {
        name: call.logits.new_empty(sizes, dtype=torch.float32) for name in ("maxes", "masses")
    }
    operands = call.arguments() | scratch
    tiles = power_of_two(sizes[1], least=2)
    summary = SampleConfig(step=min(tiles, 16), tiles=tiles, places=lines // batch, pdl=gpu.has_pdl)
    choice = replace(summary, step=min(tiles, 64), num_warps=16)
    lists = call.logits.new_empty(batch, sizes[1], dtype=torch.int32)
    yield [
        SUMMARY_KERNEL(summary, **{name: operands[name] for name in SUMMARY_KERNEL.operands}),
        CHOICE_KERNEL(choice, **operands, lists=lists, results=outputs[0]),
    ]
