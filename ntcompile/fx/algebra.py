"""Read nodes as sums, products and polynomials, whatever their order and grouping."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from ntcompile.fx.geometry import same_values
from ntcompile.fx.nodes import argument, aten, calls, operands
from ntcompile.fx.scalars import constant, divided, scalar
from ntcompile.fx.search import BUDGET, MAX_DEPTH, first_input
from ntcompile.fx.views import is_conversion, uncast


def close(number: Any, wanted: float) -> bool:
    """Whether two constants are the same in float32."""
    number = sympy.sympify(number)
    return bool(number.is_real and number.is_number) and math.isclose(number, wanted, rel_tol=1e-7)


def is_mul(node: Node) -> bool:
    return calls(node, aten.mul, aten.div, aten.reciprocal, aten.neg) or is_conversion(node)


class Factors(NamedTuple):
    """`coefficient * prod(above) / prod(below)`"""

    coefficient: Any
    above: tuple[Node, ...] = ()
    below: tuple[Node, ...] = ()

    def times(self, other: Factors) -> Factors:
        coefficient = self.coefficient * other.coefficient
        return Factors(coefficient, self.above + other.above, self.below + other.below)

    def inverse(self) -> Factors:
        return Factors(divided(sympy.S.One, self.coefficient), self.below, self.above)

    def without(self, factor: Node, below: bool = False) -> Factors | None:
        """This product less one occurrence of `factor`, or None if it has none."""
        factors = self.below if below else self.above
        for index, candidate in enumerate(factors):
            if uncast(candidate) is factor or same_values(candidate, factor):
                rest = factors[:index] + factors[index + 1 :]
                return self._replace(below=rest) if below else self._replace(above=rest)
        return None


def factorisations(node: Any, depth: int = MAX_DEPTH // 4) -> Iterator[Factors]:
    """Each way to read `node` as a product, the coarsest first. Each level squares their count."""
    return itertools.islice(_factorisations(node, depth), BUDGET)


def _factorisations(node: Any, depth: int) -> Iterator[Factors]:
    if (number := scalar(node)) is not None:
        yield Factors(number)
        return
    yield Factors(sympy.S.One, (node,))
    node = uncast(node)
    if depth == 0:
        return
    if calls(node, aten.neg, aten.reciprocal):
        # A sign costs no depth, but a chain of them does.
        is_chain = calls(uncast(first_input(node)), aten.neg, aten.reciprocal)
        for inner in _factorisations(first_input(node), depth - is_chain):
            yield inner.times(Factors(-1)) if calls(node, aten.neg) else inner.inverse()
    elif calls(node, aten.mul, aten.div) and (pair := operands(node)):
        for left, right in itertools.product(*(factorisations(side, depth - 1) for side in pair)):
            yield left.times(right if calls(node, aten.mul) else right.inverse())


def scaled(node: Any) -> tuple[Any, Any]:
    """`node` as a scalar times a tensor."""
    singles = [p for p in factorisations(node) if len(p.above) == 1 and not p.below]
    return (singles[-1].coefficient, singles[-1].above[0]) if singles else (sympy.S.One, node)


def shifted(node: Any) -> tuple[Any, float]:
    """`node` as a tensor plus a constant."""
    inner = uncast(node)
    if calls(inner, aten.add):
        for tensor, number in itertools.permutations(operands(inner), 2):
            if (shift := constant(number)) is not None:
                return tensor, shift
    return node, 0.0


def either_order(node: Any, *operators: Any) -> Iterator[tuple[Any, ...]]:
    """The two operands in both orders, if `node` calls one of `operators`."""
    return itertools.permutations(operands(node) if calls(node, *operators) else [], 2)


def square_of(node: Node) -> Node | None:
    """The x of `x ** 2` or of `x * x`."""
    if calls(node, aten.pow) and constant(argument(node, 1)) == 2:
        return first_input(node)
    pair = operands(node) if calls(node, aten.mul) else []
    return pair[0] if pair and same_values(*pair) else None


def terms(node: Node) -> list[tuple[int, Any]]:
    """The signs and the operands of a sum or a difference."""
    node = uncast(node)
    if not calls(node, aten.add, aten.sub):
        return []
    return list(zip((1, 1 if calls(node, aten.add) else -1), operands(node)))


def polynomial(node: Any, variable: Node, depth: int = MAX_DEPTH) -> dict[int, float] | None:
    """The coefficient of each power of `variable`, if `node` is a polynomial in it alone."""
    if (number := constant(node)) is not None:
        return {0: number}
    if same_values(node, variable) or uncast(node) is variable:
        return {1: 1.0}
    node = uncast(node)
    if depth <= 0 or not calls(node, aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.pow):
        return None
    sides = [first_input(node), -1] if calls(node, aten.neg) else operands(node)
    if calls(node, aten.pow):
        exponent = constant(argument(node, 1))
        sides = [first_input(node)] * int(exponent) if exponent in (2, 3) else []
    elif calls(node, aten.div):
        divisor = constant(sides[1]) if sides else None
        sides = [sides[0], 1 / divisor] if divisor else []
    parts = [part for side in sides if (part := polynomial(side, variable, depth - 2)) is not None]
    if not sides or len(parts) < len(sides):
        return None

    result: dict[int, float] = {}
    if calls(node, aten.add, aten.sub):
        monomials = [
            (p, sign * c) for (sign, _), part in zip(terms(node), parts) for p, c in part.items()
        ]
    else:
        choices = itertools.product(*(part.items() for part in parts))
        monomials = [(sum(p for p, _ in pick), math.prod(c for _, c in pick)) for pick in choices]
    for power, coefficient in monomials:
        result[power] = result.get(power, 0.0) + coefficient
    return result


def is_polynomial(node: Any, variable: Node, wanted: dict[int, float]) -> bool:
    found = polynomial(node, variable) or {}
    return found.keys() == wanted.keys() and all(close(found[p], wanted[p]) for p in wanted)
