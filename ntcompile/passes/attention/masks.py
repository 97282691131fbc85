"""attention(mask=causal & padding)  ->  attention(upper=0, mask=padding)

The parts of a mask that are a band are never built.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import simplest
from ntcompile.fx.memo import shared_by_layers
from ntcompile.fx.nodes import aten, calls, dtype, is_tensor, shape
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.search import skip_while
from ntcompile.fx.selections import as_selection, bias_where, where_kept
from ntcompile.fx.views import is_broadcast
from ntcompile.ops import Attention, AttentionBackward
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.attention.masking import NEGLIGIBLE, Masked
from ntcompile.passes.attention.bands import Band, narrow

# A bool tensor, and the value that it has where a key is visible.
Factor = tuple[Node, bool]


def _factors(mask: Node, keeps: bool = True) -> list[Factor]:
    """Conditions that all hold exactly where `mask` equals `keeps`."""
    factors: dict[Factor, bool] = {}  # Whether each is made of no further ones.
    pending = [(mask, keeps)]
    while pending:
        mask, keeps = pending.pop()
        mask = skip_while(simplest(mask), is_broadcast)
        if (mask, keeps) in factors:
            continue
        both = (aten.bitwise_and, aten.logical_and) if keeps else (aten.bitwise_or, aten.logical_or)
        negates = calls(mask, aten.logical_not, aten.bitwise_not)
        splits = (negates or calls(mask, *both)) and all(
            is_tensor(part) and dtype(part) == torch.bool for part in mask.args
        )
        factors[mask, keeps] = not splits
        if splits:
            pending += [(part, keeps != negates) for part in reversed(mask.all_input_nodes)]
    return [factor for factor, is_leaf in factors.items() if is_leaf]


def _read(call: Masked[Any]) -> tuple[tuple[Factor, ...], float | None] | None:
    """The mask's factors and its fill, or None if it is a bias."""
    mask: Any = call.mask
    if dtype(mask) == torch.bool:
        return tuple(_factors(mask)), call.fill
    selection = as_selection(mask)
    if selection is None or not selection.fill < NEGLIGIBLE:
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


@rule("masks", Stage.PREPARE, Attention, FusedAttention, AttentionBackward)
def match(node: Node) -> Match | None:
    call = call_at(node)
    if call.mask is None:
        return None
    queries, keys = shape(call.query)[2], shape(call.key)[2]
    band, selection = Band(call.lower, call.upper, call.from_end), _read(call)
    bias = skip_while(simplest(call.mask), is_broadcast)
    adds = dtype(call.mask) != torch.bool and call.fill != NEGLIGIBLE
    identity = (selection or (bias, call.fill), adds, band, as_sympy(queries), as_sympy(keys))

    def simplified(edit: Editor) -> Masked[Any]:
        if selection is None:
            return Masked(mask=bias, fill=call.fill, **band._asdict())
        proved, rest = _split(band, *selection, queries, keys)
        mask, fill = (where_kept(edit, rest), selection[1]) if rest else (None, None)
        if adds and mask is not None and fill is not None:
            # In place of an infinite score, a finite fill would hide eager's NaN.
            mask, fill = bias_where(edit, mask, fill, dtype(call.mask)), None
        return Masked(mask=mask, fill=fill, **proved._asdict())

    def rewrite(edit: Editor) -> None:
        maskings = shared_by_layers(node.graph, "masks")  # Their proofs are slow.
        if identity not in maskings:
            maskings[identity] = simplified(edit.at(node, shared=True))
        edit.update(node, **maskings[identity].arguments())

    return Match(root=node, rewrite=rewrite)
