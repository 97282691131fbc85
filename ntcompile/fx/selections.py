from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, dtype, value
from ntcompile.fx.scalars import as_stored, constant
from ntcompile.fx.search import walk_while
from ntcompile.fx.views import is_broadcast, is_cast, is_conversion


def as_selection(bias: Node) -> tuple[Node, bool, float] | None:
    """Read a bias as `where(condition, 0, fill)`, or the reverse.

    Returns the condition, the value that it has where the bias is zero, and the fill.
    """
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
    return condition, chosen == 0, fill


def bias_where(edit: Editor, visible: Node, fill: float, bias_dtype: torch.dtype) -> Node:
    """`where(visible, 0, fill)`."""
    sides = (
        edit.call(aten.full.default, [], side, dtype=bias_dtype, device=value(visible).device)
        for side in (0.0, fill)
    )
    return edit.call(aten.where.self, visible, *sides)
