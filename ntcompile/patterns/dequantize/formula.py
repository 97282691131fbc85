"""(codes - zero) * scale + offset, in any order and through any views  ->  a weight of parts"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile._compat.torch import outside_tracing
from ntcompile.fx.checks import require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import Layout, generic_shape, is_gather, is_move, moved_from, static_shape
from ntcompile.fx.matmuls import MATMULS
from ntcompile.fx.nodes import (
    BITSANDBYTES_GEMM,
    FLOATS,
    GROUPED_MM_FALLBACK,
    aten,
    calls,
    dtype,
    is_index,
    is_tensor,
    operands,
    value,
)
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, skip_while, upstream
from ntcompile.fx.sizes import hint
from ntcompile.fx.views import is_cast, is_view
from ntcompile.ops import Gemm
from ntcompile.ops.declared import PACKED_LINEAR, UNPACK, UNPERMUTE
from ntcompile.ops.gemm.quantised import Float8, Quantised
from ntcompile.ops.gemm.scales import Rescaled
from ntcompile.ops.gemm.weights import Dense, Weight
from ntcompile.patterns.dequantize.declared import declared_rows
from ntcompile.patterns.dequantize.unpacking import (
    WORD_DTYPES,
    Codes,
    as_weight,
    is_stored,
    moves_weights,
    read_codes,
    value_range,
)

_OPERATIONS = {aten.add: "add", aten.sub: "sub", aten.mul: "mul", aten.div: "div"}
_FLOAT8 = torch.float8_e4m3fn
_MIN_GROUP = 8
_PACKED_MATMULS = (PACKED_LINEAR, BITSANDBYTES_GEMM, Gemm.overload)
_MATMULS = (*MATMULS, *_PACKED_MATMULS, aten._grouped_mm, GROUPED_MM_FALLBACK)


class Step(NamedTuple):
    operation: str
    operand: float | Layout


class Formula(NamedTuple):
    """A `Layout` for codes is one of stored floats."""

    codes: Codes | Layout
    steps: tuple[Step, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.codes if isinstance(self.codes, Layout) else self.codes.words).shape

    def map(self, move: Callable[[Layout], Layout]) -> Formula:
        codes = move(self.codes) if isinstance(self.codes, Layout) else self.codes.map(move)
        steps = (s if isinstance(s[1], float) else Step(s[0], move(s[1])) for s in self.steps)
        return Formula(codes, tuple(steps))


def _count(node: Node) -> int:
    return hint(value(node).numel()) or 0


def is_made_of_codes(weight: Node) -> bool:
    """Whether a stored tensor of codes that is large enough lies shortly before `weight`."""
    sources = upstream([weight], lambda step: not calls(step, *_MATMULS))
    for node in filter(is_stored, filter(is_tensor, sources)):
        is_narrow = dtype(node) in WORD_DTYPES or dtype(node).itemsize == 1
        if is_narrow and dtype(node) != torch.bool and 16 * _count(node) >= _count(weight):
            return True
    return False


def is_as_fine(rounding: torch.dtype, dot_dtype: torch.dtype) -> bool:
    """Whether to skip that rounding changes less than the matmul's own rounding does."""
    return rounding in FLOATS and torch.finfo(rounding).eps <= torch.finfo(dot_dtype).eps


def _source(node: Node) -> Node:
    while is_move(node) or is_cast(node) or is_gather(node):
        node = moved_from(node)
    return node


def operand_layout(node: Node, dot_dtype: torch.dtype) -> Layout:
    """Where a scale or a zero point lies. What the graph computes of it, Inductor still does."""
    if is_move(node) or is_gather(node):
        return operand_layout(moved_from(node), dot_dtype).moved(node)
    if is_cast(node) and (source := dtype(first_input(node))) in (*FLOATS, *WORD_DTYPES):
        widens = source in WORD_DTYPES and is_index(node)
        if widens or is_as_fine(dtype(node), dot_dtype):
            return operand_layout(first_input(node), dot_dtype)
    is_readable = dtype(node) in (*FLOATS, *WORD_DTYPES, torch.int64)
    require(is_readable, f"a scale or a zero point is {dtype(node)}")
    return Layout.whole(node, generic_shape(node))


def _stays_in_range(total: Node, data: Node, other: Node) -> bool:
    if torch.bool in map(dtype, (data, other)):
        return False
    sign, limits = -1 if calls(total, aten.sub) else 1, torch.iinfo(dtype(total))
    corners = itertools.product(value_range(data), value_range(other))
    return all(limits.min <= a + sign * b <= limits.max for a, b in corners)


def _step(node: Node, dot_dtype: torch.dtype) -> tuple[Node, Step] | None:
    """The operand that holds the codes, and what `node` does to it."""
    operation = _OPERATIONS.get(getattr(node.target, "overloadpacket", None))
    if operation is None or not (pair := operands(node)):
        return None
    data, other = sorted(pair, key=lambda side: -_count(_source(side)) if is_tensor(side) else 0)
    if data is not pair[0] and operation in ("sub", "div"):
        return None
    is_float = value(node).is_floating_point()
    if (number := constant(other)) is not None:
        is_plain = is_float and math.isfinite(number) and (number or operation != "div")
        return (data, Step(operation, number)) if is_plain else None
    require(is_tensor(other), "a scale changes from call to call")
    if not is_float:
        if operation == "mul" or _source(other) is _source(data):
            return None
        wraps = f"its zero point is applied in {dtype(node)}, where the result may wrap around"
        require(dtype(node).itemsize >= 4 or _stays_in_range(node, data, other), wraps)
    return data, Step(operation, operand_layout(other, dot_dtype).repeated(generic_shape(node)))


def _read(node: Node, dot_dtype: torch.dtype) -> Formula:
    if moves_weights(node):
        return _read(moved_from(node), dot_dtype).map(lambda layout: layout.moved(node))
    if value(node).is_floating_point() and (is_stored(node) or calls(node, UNPACK, UNPERMUTE)):
        require(dtype(node) in (_FLOAT8, *FLOATS), f"its codes are stored as {dtype(node)}")
        return Formula(Layout.whole(node, static_shape(node)))
    if value(node).is_floating_point():
        require(is_as_fine(dtype(node), dot_dtype), f"it rounds to {dtype(node)} part of the way")
        if is_cast(node):
            return _read(first_input(node), dot_dtype)
    if (found := _step(node, dot_dtype)) is None:
        return Formula(read_codes(node))
    data = _read(found[0], dot_dtype).map(lambda layout: layout.repeated(generic_shape(node)))
    return Formula(data.codes, (*data.steps, found[1]))


def _rescaled(codes: Quantised, step: Step, edit: Editor) -> Rescaled:
    if isinstance(layout := step.operand, float):
        return Rescaled(codes, *step)
    blocks = []
    for dim in (-2, -1):
        layout, repeats, apart = layout.without_repeats(dim)
        require(apart == 1, "a scale or a zero point is shared by elements that are not neighbours")
        blocks.append(repeats if layout.shape[dim] > 1 else 0)
    group = f"a scale or a zero point changes every {blocks[1]} elements along the sum"
    require(blocks[1] % _MIN_GROUP == 0, group)
    if len(layout.shape) > 2:
        layout = layout.without_repeats(0)[0]
    return Rescaled(codes, step.operation, layout.view(edit), blocks[0], blocks[1])


def read_formula(node: Node) -> Formula:
    with outside_tracing():
        return _read(node, dtype(node))


def build_weight(edit: Editor, formula: Formula) -> Weight[Node]:
    """The last two dimensions of the formula are N and K. `edit` adds views of its operands."""
    weight: Any
    if isinstance(formula.codes, Codes):
        with outside_tracing():
            weight = as_weight(formula.codes, edit)
    elif calls(formula.codes.base, UNPACK):
        weight = declared_rows(edit, formula.codes)
    elif dtype(formula.codes.base) == _FLOAT8:
        weight = Float8(formula.codes.view(edit))
    else:
        require(not formula.steps, "the weight is computed in the graph")
        weight = Dense(formula.codes.view(edit))
    for step in formula.steps:
        weight = _rescaled(weight, step, edit)
    is_in_place = is_stored(skip_while(weight.operands[0], is_view))
    require(is_in_place, "the weight would have to be copied into order")
    require_supported(*weight.operands, floats=False)
    return weight
