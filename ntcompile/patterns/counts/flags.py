"""Read what a reduction counts: a test of each entry of a tensor, perhaps weighted by row."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.checks import require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import FLOATS, argument, aten, calls, dtype, is_tensor, operands, shape
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import as_stored, constant
from ntcompile.fx.search import MAX_DEPTH, first_input, skip_while
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.fx.views import exact, is_cast, is_reshape
from ntcompile.ops.matmul_nnz import Count

# Each as written, and with its sides swapped.
_COMPARISONS = {
    aten.ne: ("!=", "!="),
    aten.eq: ("!=", "!="),
    aten.gt: (">", "<"),
    aten.ge: (">=", "<="),
    aten.lt: ("<", ">"),
    aten.le: ("<=", ">="),
}
_WEIGHT_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)


def _stored(weights: Node) -> Node:
    def keeps_integers(node: Node) -> bool:
        if not is_cast(node):
            return is_reshape(node)
        return dtype(first_input(node)) == torch.bool or (
            dtype(first_input(node)) in _WEIGHT_DTYPES
            and dtype(node) in (torch.int64, torch.float32)
        )

    return skip_while(weights, keeps_integers)


@dataclasses.dataclass
class Flags:
    """`weights * test(compared, threshold)`, or the opposite of that if `complemented`."""

    compared: Node
    comparison: str = "!="
    threshold: Any = 0.0
    negated: bool = False
    weights: Node | None = None
    # The shape in which the weights are broadcast.
    weighted_shape: list[Any] = dataclasses.field(default_factory=list)
    # Whether they are a mask of the rows to leave out.
    masks_out: bool = False
    complemented: bool = False

    @property
    def tested(self) -> Node:
        node = exact(self.compared)
        return exact(first_input(node)) if calls(node, aten.abs) else node

    @property
    def are_binary(self) -> bool:
        return self.weights is None or dtype(_stored(self.weights)) == torch.bool

    @property
    def operands(self) -> list[Node]:
        given: list[Any] = [self.threshold, self.weights and _stored(self.weights)]
        return list(filter(is_tensor, given))

    def require_fit(self, matmul: Node) -> None:
        width = shape(matmul)[-1:]
        if is_tensor(self.threshold):
            *rows, last = shape(self.threshold) or [1]
            fits = known(last == 1) or equal(shape(self.compared)[-1:], width)
            is_row = fits and not spanning_dims(rows)
            require(is_row, "its threshold is not a number, or one for each column")
            require_supported(matmul, self.threshold)
        else:
            require(constant(self.threshold) is not None, "its threshold changes from call to call")
        if self.weights is not None:
            require(equal(self.weighted_shape[-1:], width), "its mask is not one of the rows")
            stored = _stored(self.weights)
            require(dtype(stored) in _WEIGHT_DTYPES, f"its rows are weighted in {dtype(stored)}")
            require_supported(matmul, stored, floats=False)

    def count(self, edit: Editor, matmul: Node, per: str) -> Count[Node]:
        rows, width = edit.find_sizes([math.prod(shape(matmul)[:-1]), shape(matmul)[-1]])
        threshold, weights = self.threshold, self.weights
        # A lone number is compared in the type of the tensor.
        if is_tensor(threshold):
            lone = not shape(threshold) and shape(self.compared)
            threshold = edit.cast(threshold, dtype(self.compared if lone else threshold))
            threshold = edit.expand(edit.reshape(threshold, [-1]), [width])
        else:
            threshold = float(as_stored(constant(threshold), dtype(self.compared)))
        if weights is not None:
            stored = edit.cast(_stored(weights), torch.bool if self.are_binary else torch.int64)
            stored = edit.call(aten.logical_not.default, stored) if self.masks_out else stored
            weights = edit.reshape(stored, shape(weights))
            column = [*edit.find_sizes(self.weighted_shape[:-1]), 1]
            weights = edit.reshape(edit.expand(weights, column), [rows])
        is_absolute = calls(exact(self.compared), aten.abs)
        return Count(self.comparison, threshold, is_absolute, self.negated, per, weights)


def read_truth(node: Node, steps: int = MAX_DEPTH) -> Flags | None:
    """The flags of `node.bool()`."""
    if dtype(node) in FLOATS:
        return Flags(node)
    flags = read_flags(node, steps)
    return flags if flags and flags.are_binary else None


def _comparison(test: Node, steps: int) -> Flags | None:
    spellings = _COMPARISONS[test.target.overloadpacket]  # type: ignore[union-attr]
    for (compared, bound), comparison in zip(itertools.permutations(operands(test), 2), spellings):
        if is_tensor(compared) and equal(shape(compared), shape(test)):
            if dtype(compared) in FLOATS:
                return Flags(compared, comparison, bound, negated=calls(test, aten.eq))
            is_truth = calls(test, aten.ne) and constant(bound) == 0
            return read_truth(compared, steps) if is_truth else None
    return None


def _weighted(node: Node, inner: Node, weights: Node, steps: int) -> Flags | None:
    is_by_row = not spanning_dims(shape(weights)[-1:])
    is_whole = equal(shape(inner), shape(node))
    if is_by_row and is_whole and (flags := read_flags(inner, steps)) and not flags.weights:
        return dataclasses.replace(flags, weights=weights, weighted_shape=shape(node))
    return None


def _multiplied(node: Node, steps: int) -> Flags | None:
    pairs = itertools.permutations(filter(is_tensor, operands(node)), 2)
    return next(filter(None, (_weighted(node, *pair, steps) for pair in pairs)), None)


def _opposite(flags: Flags | None) -> Flags | None:
    if flags is None or not flags.are_binary:
        return None
    if flags.weights is None:
        return dataclasses.replace(flags, negated=not flags.negated)
    return dataclasses.replace(flags, complemented=not flags.complemented)


def _selected(node: Node, steps: int) -> Flags | None:
    """`where(test, 1, 0)`, or flags with zeros in the rows of a mask."""
    condition, first, second = (argument(node, index) for index in range(3))
    if {constant(first), constant(second)} == {0, 1} and equal(shape(condition), shape(node)):
        flags = read_flags(condition, steps)
        return flags if constant(first) else _opposite(flags)
    for inner, filling in ((first, second), (second, first)):
        if constant(filling) == 0 and (flags := _weighted(node, inner, condition, steps)):
            return dataclasses.replace(flags, masks_out=filling is first)
    return None


def _subtracted(node: Node, steps: int) -> Flags | None:
    if not (pair := operands(node)):
        return None
    one, inner = pair
    is_whole = is_tensor(inner) and equal(shape(inner), shape(node))
    return _opposite(read_flags(inner, steps)) if is_whole and constant(one) == 1 else None


def read_flags(node: Node, steps: int = MAX_DEPTH) -> Flags | None:
    node, steps = skip_while(node, is_reshape), steps - 1
    if steps <= 0:
        return None
    is_bool = dtype(node) == torch.bool
    if calls(node, *_COMPARISONS):
        return _comparison(node, steps)
    if calls(node, aten.logical_not) or (is_bool and calls(node, aten.bitwise_not)):
        return _opposite(read_truth(first_input(node), steps))
    if is_cast(node):
        flags = (read_truth if is_bool else read_flags)(first_input(node), steps)
    elif calls(node, aten.mul) or (is_bool and calls(node, aten.logical_and, aten.bitwise_and)):
        flags = _multiplied(node, steps - 1)
    elif calls(node, aten.where):
        flags = _selected(node, steps)
    elif calls(node, aten.sub):
        flags = _subtracted(node, steps)
    else:
        return None
    return flags if flags and (flags.are_binary or dtype(node).itemsize >= 4) else None
