"""Decide from a run's integer expressions whether a few lengths can stand for all.

They can if every bound is the length, a loop's index, or a quotient or remainder of the length by a
constant, give or take less than a chunk, and if every decision is about a remainder alone.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import sympy

from ntcompile.fx.rule import require

UNEVEN = "its function may treat some lengths or chunks unlike the others"
_MAX_CHUNK = 256


def _calls(expressions: Collection[Any]) -> set[Any]:
    return {call for e in expressions for call in e.atoms(sympy.Function, sympy.Min, sympy.Max)}


def _is_remainder(call: Any) -> bool:
    return type(call).__name__.endswith("Mod")


def _divisor(call: Any, length: Any) -> int | None:
    if not (_is_remainder(call) or type(call).__name__ in ("FloorDiv", "CleanDiv", "CeilDiv")):
        return None
    dividend, divisor = call.args
    is_plain = dividend.free_symbols == {length} and all(map(_is_remainder, _calls([dividend])))
    return int(divisor) if is_plain and divisor.is_Integer else None


def _is_harmless_limit(call: Any, length: Any) -> bool:
    """The end of the last chunk, or a size that may not be zero."""
    if type(call).__name__ == "Min":
        return length in call.args and len(call.free_symbols) > 1
    return type(call).__name__ == "Max" and call.args[0] in (0, 1)


def chunk_of(length: Any, bounds: Collection[Any], sizes: Collection[Any], step: int) -> int:
    """The period of all that is computed from the length. `sizes` only shape a tensor."""
    for call in _calls(bounds):
        require(_divisor(call, length) or _is_harmless_limit(call, length), UNEVEN)
    chunk = math.lcm(step, *(_divisor(call, length) or 1 for call in _calls([*bounds, *sizes])))
    shifts = (total.as_coeff_Add()[0] for bound in bounds for total in bound.atoms(sympy.Add))
    require(chunk <= _MAX_CHUNK and all(abs(shift) <= chunk for shift in shifts), UNEVEN)
    return chunk


def remainders_under(length: Any, decisions: Collection[Any], chunk: int) -> set[int]:
    """Those of the lengths at which the same decisions are made."""
    hidden = {call: sympy.Dummy() for call in filter(_is_remainder, _calls(decisions))}
    require(all(d.xreplace(hidden).free_symbols <= {*hidden.values()} for d in decisions), UNEVEN)
    lengths = map(sympy.Integer, range(chunk, 2 * chunk))
    return {int(n) % chunk for n in lengths if all(d.xreplace({length: n}) for d in decisions)}
