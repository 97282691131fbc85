"""attention(mask=causal & padding)  ->  attention(upper=0, mask=padding, tiles=mask_tiles(padding))

The parts of a mask that are a band are never built. The rest is sorted into tiles once, for all the
layers that share it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
from torch.fx import Graph, Node

from ntcompile.fx.editing import Editor, update
from ntcompile.fx.nodes import aten, calls, calls_of, dtype, shape
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.selections import as_selection
from ntcompile.fx.sizes import known
from ntcompile.fx.views import first_input, is_broadcast, simplest, skip_while
from ntcompile.ops import OPS, Attention, AttentionBackward, BlockMask
from ntcompile.ops.attention.masking import NEGLIGIBLE, TILE, Masked
from ntcompile.passes.attention.bands import Band, narrow

# A bool tensor, and the value that it has where a key is visible.
Factor = tuple[Node, bool]


def _factors(mask: Node, keeps: bool = True) -> list[Factor]:
    """Conditions that all hold exactly where `mask` equals `keeps`."""
    mask = skip_while(simplest(mask), is_broadcast)
    if all(isinstance(part, Node) and dtype(part) == torch.bool for part in mask.args):
        if calls(mask, aten.logical_not, aten.bitwise_not):
            return _factors(first_input(mask), not keeps)
        both = (aten.bitwise_and, aten.logical_and) if keeps else (aten.bitwise_or, aten.logical_or)
        if calls(mask, *both):
            return [factor for part in mask.all_input_nodes for factor in _factors(part, keeps)]
    return [(mask, keeps)]


def _read(call: Masked[Any]) -> tuple[tuple[Factor, ...], float | None] | None:
    """The mask's factors and its fill, or None if it is a bias."""
    mask: Any = call.mask
    if dtype(mask) == torch.bool:
        return tuple(_factors(mask)), call.fill
    selection = as_selection(mask)
    if selection is None or not selection[2] < NEGLIGIBLE:
        return None
    condition, keeps, fill = selection
    return tuple(_factors(condition, keeps)), None if fill == -math.inf else fill


def _split(
    band: Band, factors: tuple[Factor, ...], fill: float | None, queries: Any, keys: Any
) -> tuple[Band, list[Factor]]:
    """The narrowest band that the factors prove, and the factors that are left."""

    def prove(band: Band) -> tuple[Band, list[Factor]]:
        rest = []
        for factor in factors:
            if (narrower := narrow(band, *factor, queries, keys)) is None:
                rest.append(factor)
            band = narrower or band
        return band, rest

    proved, rest = prove(band)
    if rest and band == Band():
        proved, rest = min((proved, rest), prove(Band(from_end=True)), key=lambda p: len(p[1]))
    # Outside a band a score is minus infinity. A finite fill is that only beside a visible key.
    if fill is None or (
        fill < NEGLIGIBLE and not rest and proved.leaves_no_row_empty(queries, keys)
    ):
        return proved.without_idle_bounds(queries, keys), rest
    return band, list(factors)


def _conjunction(edit: Editor, factors: list[Factor]) -> Node | None:
    visible = [
        mask if keeps else edit.call(aten.logical_not.default, mask) for mask, keeps in factors
    ]
    both = functools.partial(edit.call, aten.bitwise_and.Tensor)
    return functools.reduce(both, visible) if visible else None


def _sorted_tiles(
    edit: Editor, masking: Masked[Any], queries: Any, keys: Any, by_keys: bool
) -> Node:
    mask: Any = masking.mask
    leading = [1, 1, 1, 1, *shape(mask)][-4:-2]
    whole = edit.call(aten.expand.default, mask, edit.find_sizes([*leading, queries, keys]))
    arguments = dataclasses.replace(masking, mask=whole).arguments()
    return edit.op(BlockMask(**arguments, by_keys=by_keys))[0]


def fuse(graph: Graph) -> None:
    maskings: dict[Any, Masked[Any]] = {}
    tiles: dict[Any, Node] = {}
    for node in calls_of(graph, Attention.overload, AttentionBackward.overload):
        call = OPS[node.target].from_arguments(node.args)
        if call.mask is None:
            continue
        edit = Editor(node, shared=True)
        queries, keys = shape(call.query)[2], shape(call.key)[2]
        band = Band(call.lower, call.upper, call.from_end)
        selection = _read(call)
        bias = skip_while(simplest(call.mask), is_broadcast)
        identity = (selection or bias, band, as_sympy(queries), as_sympy(keys))

        if identity not in maskings and selection is None:
            maskings[identity] = Masked(mask=bias, **band._asdict())
        elif identity not in maskings and selection is not None:
            band, rest = _split(band, *selection, queries, keys)
            fill = selection[1] if rest else None
            maskings[identity] = Masked(mask=_conjunction(edit, rest), fill=fill, **band._asdict())
        masking = maskings[identity]

        changes = masking.arguments()
        if masking.mask is not None and not known(keys <= 2 * TILE):
            for name in {"block_mask", "block_mask_by_keys"} & call.arguments().keys():
                if (identity, name) not in tiles:
                    by_keys = name == "block_mask_by_keys"
                    tiles[identity, name] = _sorted_tiles(edit, masking, queries, keys, by_keys)
                changes[name] = tiles[identity, name]
        update(node, **changes)
