"""What Dynamo has assumed of a graph's symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def allows(size: Any, values: Iterable[int]) -> bool:
    """Whether the guards would hold at each of `values`, with the other sizes as they are."""
    shapes, symbol = size.node.shape_env, size.node._expr
    if size.node.expr.is_number:
        return False
    hints = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
    guards = [guard.expr for guard in shapes.guards if symbol in guard.expr.free_symbols]
    return all(guard.xreplace(hints | {symbol: value}) for guard in guards for value in values)
