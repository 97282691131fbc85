"""A recurrence's gates, computed in its kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.binding import Binding, Load
from ntcompile.lowerings.recurrent.states import address
from ntcompile.ops.arithmetic import INFINITY, Tile, clamped, f32
from ntcompile.ops.recurrent.gates import Formula
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.runtime import Symbol


@dataclass(frozen=True, kw_only=True)
class BoundGates:
    """The formulas' inputs are the variables of `loads`."""

    loads: tuple[Any, ...]
    decay: Formula
    write: Formula
    erase: Formula | None = None
    read: Formula
    skip: Formula | None = None

    def load(self, batch: Tile, tokens: Tile, head: Tile, inside: Tile) -> None:
        for load in self.loads:
            load.variable = f32(ntl.load(address(load.operand, batch, tokens, head), mask=inside))


def bind_gates(binding: Binding, call: Recurrence[Tensor]) -> BoundGates:
    inputs = (tensor.expand(call.value.shape[:3]) for tensor in call.gates.inputs)
    operands = [binding.operand(tensor, "batch tokens HEADS", "gate") for tensor in inputs]
    loads = tuple(Load(operand, Symbol(f"{operand.name}_values"), True) for operand in operands)
    formulas = {
        name: formula.with_inputs(lambda place: loads[place].variable)
        for name, formula in call.gates.formulas.items()
    }
    return BoundGates(loads=loads, **formulas)


def _log1p(x: Tile) -> Tile:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    return ntl.where((total == 1) | (x == INFINITY), x, ntl.log(total) * (x / (total - 1)))


def evaluate(formula: Any, query_squares: Tile, key_squares: Tile) -> Tile:
    if formula is None:
        return None
    if formula.function == "squares":
        return query_squares if formula.first == "query" else key_squares
    if formula.function == "number" or formula.function == "input":
        return formula.first
    x = evaluate(formula.first, query_squares, key_squares)
    y = evaluate(formula.second, query_squares, key_squares)
    if formula.function == "where":
        return ntl.where(x, y, evaluate(formula.third, query_squares, key_squares))
    return _unary(formula.function, x) if y is None else _binary(formula.function, x, y)


def _unary(function: str, x: Tile) -> Tile:
    if function == "exp":
        return ntl.exp(x)
    if function == "log":
        return ntl.log(x)
    if function == "log1p":
        return _log1p(x)
    if function == "softplus":
        return ntl.where(x > 20, x, _log1p(ntl.exp(x)))
    if function == "sigmoid":
        return 1 / (1 + ntl.exp(-x))
    return ntl.sqrt(x) if function == "sqrt" else ntl.rsqrt(x)


def _binary(function: str, x: Tile, y: Tile) -> Tile:
    if function == "add":
        return x + y
    if function == "sub":
        return x - y
    if function == "mul":
        return x * y
    if function == "div":
        return x / y
    if function == "gt":
        return x > y
    return clamped(x, y, None) if function == "clamp_min" else clamped(x, None, y)
