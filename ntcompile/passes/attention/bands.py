"""Prove that a mask made of indices is a band around the diagonal."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from ntcompile.fx.indices import formula
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.sizes import known


class Band(NamedTuple):
    """`lower <= key - query <= upper`, as in `Masked`."""

    lower: int | None = None
    upper: int | None = None
    from_end: bool = False

    def narrowed(self, lower: int | None, upper: int | None) -> Band:
        lowers = [bound for bound in (self.lower, lower) if bound is not None]
        uppers = [bound for bound in (self.upper, upper) if bound is not None]
        return self._replace(lower=max(lowers, default=None), upper=min(uppers, default=None))

    def _shift(self, queries: Any, keys: Any) -> Any:
        return keys - queries if self.from_end else 0

    def leaves_no_row_empty(self, queries: Any, keys: Any) -> bool:
        shift = self._shift(queries, keys)
        return (
            (self.upper is None or known(self.upper + shift >= 0))
            and (self.lower is None or known(self.lower + shift <= keys - queries))
            and (self.lower is None or self.upper is None or self.lower <= self.upper)
        )

    def without_idle_bounds(self, queries: Any, keys: Any) -> Band:
        shift = self._shift(queries, keys)
        idle_lower = self.lower is None or known(self.lower + shift <= 1 - queries)
        idle_upper = self.upper is None or known(self.upper + shift >= keys - 1)
        return Band(
            None if idle_lower else self.lower, None if idle_upper else self.upper, self.from_end
        )


def narrow(band: Band, mask: Node, keeps: bool, queries: Any, keys: Any) -> Band | None:
    """`band` less what `mask` hides, if that is a band for every batch, head and size."""
    position = sympy.symbols(
        "batch head query key", cls=sympy.Dummy, integer=True, nonnegative=True
    )
    *_, query, key = position
    visible = formula(mask, position)
    if visible is None or not isinstance(visible, sympy.logic.boolalg.Boolean):
        return None
    shift = as_sympy(keys - queries) if band.from_end else 0
    distance = key if known(queries == 1) else key - query
    for condition in sympy.And.make_args(sympy.to_nnf(visible if keeps else ~visible)):
        if condition is sympy.true:
            continue
        if not isinstance(condition, (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)):
            return None
        # As `slack >= 0`, over the integers.
        strict = isinstance(condition, (sympy.Lt, sympy.Gt))
        slack = condition.gts - condition.lts - int(strict)
        if (upper := sympy.expand(slack + distance - shift)).is_Integer:
            band = band.narrowed(None, int(upper))
        elif (lower := sympy.expand(distance - slack - shift)).is_Integer:
            band = band.narrowed(int(lower), None)
        else:
            return None
    return band
