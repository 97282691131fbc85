"""Evaluate a tensor that is made only of indices, as a formula of its element's position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_index,
    is_tensor,
    operands,
    prims,
    shape,
    slice_of,
    value,
)
from ntcompile.fx.scalars import ARITHMETIC, as_sympy, scalar
from ntcompile.fx.search import BUDGET, first_input
from ntcompile.fx.sizes import known
from ntcompile.fx.views import is_cast, is_reshape

_RELATIONS = {
    aten.lt: sympy.Lt,
    aten.le: sympy.Le,
    aten.gt: sympy.Gt,
    aten.ge: sympy.Ge,
    aten.eq: sympy.Eq,
    aten.ne: sympy.Ne,
}
_LOGIC = {
    aten.bitwise_and: sympy.And,
    aten.logical_and: sympy.And,
    aten.bitwise_or: sympy.Or,
    aten.logical_or: sympy.Or,
    aten.bitwise_not: sympy.Not,
    aten.logical_not: sympy.Not,
}


class _NotAFormula(Exception):
    """The tensor depends on data, or on an operator that has no rule here."""


def formula(node: Node, position: Sequence[Any]) -> Any:
    """The element of `node` that broadcasts to `position`, in sympy, or None."""
    try:
        return _Evaluator().at(node, position)
    except _NotAFormula:
        return None


def shifts_by_one(node: Node, dim: int) -> bool:
    """Whether `node` is `roll(x, -1, dim)`."""
    indices = argument(node, 1) if calls(node, aten.index) else []
    if len(indices) != dim + 1 or any(index is not None for index in indices[:-1]):
        return False
    wrapped, place = indices[-1], sympy.Dummy(integer=True, nonnegative=True)
    return (
        calls(wrapped, aten.fmod, aten.remainder)
        and scalar(argument(wrapped, 1)) == as_sympy(shape(node)[dim])
        and formula(first_input(wrapped), [place]) == place + 1
    )


def _is_condition(term: Any) -> bool:
    return isinstance(term, Boolean) and not isinstance(term, sympy.Symbol)


def _as_number(term: Any) -> Any:
    return sympy.Piecewise((1, term), (0, True)) if _is_condition(term) else term


def _compare(relation: Any, left: Any, right: Any) -> Any:
    for side, term in enumerate((left, right)):
        if isinstance(term, sympy.Piecewise):
            if len(term.args) != 2 or term.args[1].cond is not sympy.true:
                raise _NotAFormula
            branches = (
                _compare(relation, *((branch.expr, right) if side == 0 else (left, branch.expr)))
                for branch in term.args
            )
            return sympy.ITE(term.args[0].cond, *branches).to_nnf()
    difference = sympy.expand(left - right)
    if difference.is_extended_real is False or difference is sympy.nan:
        raise _NotAFormula
    return relation(0 if difference.is_zero else difference, 0)


def _as_condition(term: Any) -> Any:
    return term if _is_condition(term) else _compare(sympy.Ne, term, sympy.S.Zero)


class _Evaluator:
    def __init__(self) -> None:
        self.budget = BUDGET

    def at(self, node: Any, position: Sequence[Any]) -> Any:
        self.budget -= 1
        if self.budget < 0:
            raise _NotAFormula
        if (number := scalar(node)) is not None:
            return (
                _as_condition(number) if is_tensor(node) and dtype(node) == torch.bool else number
            )
        if not is_tensor(node) or node.op != "call_function":
            raise _NotAFormula
        sizes = shape(node)
        trailing = position[len(position) - len(sizes) :]
        own = [sympy.S.Zero if known(size == 1) else at for size, at in zip(sizes, trailing)]
        moved = self.moved(node, own)
        return self.computed(node, own) if moved is None else moved

    def moved(self, node: Node, position: list[Any]) -> Any:
        """The element, if `node` only rearranges its operands."""
        if calls(node, aten.expand):
            return self.at(first_input(node), position)
        if calls(node, aten.permute):
            dims = [dim % len(position) for dim in argument(node, 1)]
            return self.at(first_input(node), [position[dims.index(d)] for d in range(len(dims))])
        if calls(node, aten.slice, aten.select):
            return self.at(first_input(node), self.before_slicing(node, position))
        if is_reshape(node):
            spanning = [(s, at) for s, at in zip(shape(node), position) if not known(s == 1)]
            earlier = []
            for size in shape(first_input(node)):
                if not known(size == 1) and not (spanning and known(size == spanning[0][0])):
                    raise _NotAFormula
                earlier.append(sympy.S.Zero if known(size == 1) else spanning.pop(0)[1])
            return self.at(first_input(node), earlier)
        if calls(node, aten.cat):
            return self.joined(first_input(node), argument(node, 1, "dim", 0), position)
        if calls(node, aten.index) and len(argument(node, 1)) == value(first_input(node)).ndim:
            indices = [self.at(index, position) for index in argument(node, 1)]
            if all(not _is_condition(index) and index.is_nonnegative for index in indices):
                return self.at(first_input(node), indices)
        return None

    def before_slicing(self, node: Node, position: list[Any]) -> list[Any]:
        dim, start, step = slice_of(node)
        dim %= value(first_input(node)).ndim
        size = shape(first_input(node))[dim]
        if known(start < 0) and known(start + size >= 0):
            start = start + size
        elif not known(start >= 0):
            raise _NotAFormula
        if calls(node, aten.select):
            return [*position[:dim], as_sympy(start), *position[dim:]]
        place = as_sympy(start) + as_sympy(step) * position[dim]
        return [*position[:dim], place, *position[dim + 1 :]]

    def joined(self, parts: list[Node], dim: int, position: list[Any]) -> Any:
        """A concatenation is a formula if its last part's formula also gives the others."""
        if any(value(part).ndim != len(position) for part in parts):
            raise _NotAFormula
        dim %= len(position)
        starts = [sympy.S.Zero]
        for part in parts[:-1]:
            starts.append(starts[-1] + as_sympy(shape(part)[dim]))

        def element(part: Node, index: Any) -> Any:
            return _as_number(self.at(part, [*position[:dim], index, *position[dim + 1 :]]))

        index = sympy.Dummy(integer=True)
        last = element(parts[-1], index)
        if last.has(sympy.Piecewise):
            raise _NotAFormula
        for part, start in zip(parts[:-1], starts):
            local = sympy.S.Zero if known(shape(part)[dim] == 1) else sympy.Dummy(integer=True)
            if (
                sympy.expand(element(part, local) - last.subs(index, start + local - starts[-1]))
                != 0
            ):
                raise _NotAFormula
        return last.subs(index, position[dim] - starts[-1])

    def computed(self, node: Node, position: list[Any]) -> Any:
        packet = getattr(node.target, "overloadpacket", None)
        is_bool, is_integer = dtype(node) == torch.bool, is_index(node)
        if calls(node, prims.iota) and is_integer:
            start, step = (self.at(node.kwargs[name], []) for name in ("start", "step"))
            return start + step * position[0]
        if packet in _RELATIONS and operands(node):
            sides = (_as_number(self.at(side, position)) for side in operands(node))
            return _compare(_RELATIONS[packet], *sides)
        if packet in _LOGIC and is_bool:
            return _LOGIC[packet](*(_as_condition(self.at(side, position)) for side in node.args))
        if packet in ARITHMETIC and is_integer and operands(node):
            sides = (_as_number(self.at(side, position)) for side in operands(node))
            return sympy.piecewise_fold(ARITHMETIC[packet](*sides))
        if calls(node, aten.where):
            condition, *branches = (self.at(side, position) for side in node.args)
            chosen, other = map(_as_number, branches)
            return sympy.Piecewise((chosen, _as_condition(condition)), (other, True))
        if is_cast(node):
            return self.cast(self.at(first_input(node), position), node)
        if calls(node, aten.cumsum):
            anywhere = [sympy.Dummy(integer=True, nonnegative=True) for _ in position]
            if _as_number(self.at(first_input(node), anywhere)).is_zero:
                return sympy.S.Zero
        raise _NotAFormula

    @staticmethod
    def cast(term: Any, node: Node) -> Any:
        if dtype(node) == torch.bool:
            return _as_condition(term)
        term = _as_number(term)
        branches = [b.expr for b in term.args] if isinstance(term, sympy.Piecewise) else [term]
        is_flag = all(branch.is_zero or (branch - 1).is_zero for branch in branches)
        if is_flag or (is_index(node) and is_index(first_input(node))):
            return term
        raise _NotAFormula
