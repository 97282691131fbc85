"""Masks that choose between a score and a fill."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, dtype
from ntcompile.fx.scalars import as_stored, constant
from ntcompile.fx.search import walk_while
from ntcompile.fx.views import is_broadcast, is_cast, is_conversion


class Selection(NamedTuple):
    """Scores are kept where `condition` equals `keeps`, and are `fill` elsewhere."""

    condition: Node
    keeps: bool
    fill: float


def as_selection(bias: Node) -> Selection | None:
    """Read a bias as `where(condition, 0, fill)`, or the reverse."""
    *steps, where = walk_while(bias, lambda node: is_conversion(node) or is_broadcast(node))
    if not calls(where, aten.where):
        return None
    condition: Any = where.args[0]
    chosen, other = (constant(side) for side in where.args[1:])
    if chosen is None or other is None or 0 not in (chosen, other):
        return None
    fill = chosen + other
    for cast in filter(is_cast, reversed(steps)):
        fill = float(as_stored(fill, dtype(cast)))
    return Selection(condition, chosen == 0, fill)


def where_kept(edit: Editor, conditions: Iterable[tuple[Node, bool]]) -> Node:
    """Where each condition has the value beside it."""
    kept = (
        mask if keeps else edit.call(aten.logical_not.default, mask) for mask, keeps in conditions
    )
    return functools.reduce(functools.partial(edit.call, aten.bitwise_and.Tensor), kept)


def bias_where(edit: Editor, visible: Node, fill: float, bias_dtype: torch.dtype) -> Node:
    """`where(visible, 0, fill)`."""
    sides = (edit.full([], side, bias_dtype, beside=visible) for side in (0.0, fill))
    return edit.call(aten.where.self, visible, *sides)
