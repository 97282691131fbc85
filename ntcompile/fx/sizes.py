"""Reason about symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ntcompile._compat.fx import (
    FloorDiv,
    Mod,
    as_constant,
    expression_of,
    has_declared_range,
    is_marked_dynamic,
    range_of,
    shape_env_of,
)
from ntcompile._compat.torch import size_hint

hint = size_hint


def known(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input. Asking adds no guard."""
    if statically_known_true(condition):
        return True
    if not isinstance(condition, torch.SymBool):
        return False
    # PyTorch records that a size is even, but does not conclude that its halves are equal.
    expression, shape_env = expression_of(condition), shape_env_of(condition)
    for whole in (*_halved(expression), *expression.free_symbols):
        if Mod(whole, 2) in shape_env.divisible and shape_env.bound_sympy(whole).lower > 0:
            term = whole.as_ordered_terms()[0]
            doubled = 2 * sympy.Dummy(integer=True, positive=True)
            expression = expression.subs(term, doubled - (whole - term))
    return expression is sympy.true


def _halved(expression: Any) -> set[Any]:
    """The sizes that it divides. A sum counts whole: it is even also where its terms are odd."""
    return {sympy.Add(*half.free_symbols) for half in expression.atoms(FloorDiv) if _is_plain(half)}


def _is_plain(half: Any) -> bool:
    """Whether it divides one size, or a sum of them."""
    return len(half.free_symbols) == 1 or (half.base - sympy.Add(*half.free_symbols)).is_number


def assume_even_if_halved(sizes: Iterable[Any]) -> None:
    """Guard that what `sizes` are halves of is even, if it is. Even sizes share the graph."""
    for size in sizes:
        if not isinstance(size, torch.SymInt) or has_declared_range(size):
            continue
        shape_env = shape_env_of(size)
        for whole in _halved(expression_of(size)):
            if whole.xreplace(shape_env.backed_var_to_val) % 2 == 0:
                shape_env.evaluate_expr(sympy.Eq(Mod(whole, 2), 0))


def equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(known(a == b) for a, b in zip(left, right))


def spanning_dims(sizes: Sequence[Any]) -> list[int]:
    """Those whose size may be more than one."""
    return [dim for dim, size in enumerate(sizes) if not known(size == 1)]


def _breaks_a_mark(size: Any, other: Any) -> bool:
    """Whether a guard that the two are equal would rule out what `mark_dynamic` allows `size`."""
    if static(size) is not None or not is_marked_dynamic(size):
        return False
    if static(other) is not None:
        return True
    return has_declared_range(size) and not range_of(size).issubset(range_of(other))


def _guard_equal(a: Any, b: Any) -> bool:
    return not _breaks_a_mark(a, b) and not _breaks_a_mark(b, a) and guard_or_false(a == b)


def unify(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """`equal`, for sizes that an operator needs to agree but that may have separate symbols.

    This adds a guard, which no input fails unless the operator rejects or broadcasts it.
    """
    pairs = zip(left, right)
    return len(left) == len(right) and all(known(a == b) or _guard_equal(a, b) for a, b in pairs)


def may_guard_on(size: Any) -> bool:
    """Not if it depends on the data, nor if `mark_dynamic` promised it a range."""
    return static(size) is not None or not (hint(size) is None or has_declared_range(size))


def static(size: Any) -> int | None:
    """The size, if it is the same for every input."""
    return size if isinstance(size, int) else as_constant(size)
