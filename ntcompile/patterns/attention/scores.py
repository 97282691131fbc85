"""Read the scores of a spelled-out attention, from its softmax back to its first matmul."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from ntcompile.fx.algebra import scaled
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduced_dims,
    shape,
    value,
)
from ntcompile.fx.scalars import as_stored, constant, scalar
from ntcompile.fx.search import MAX_DEPTH, first_input, follow_single_user, skip_while, users
from ntcompile.fx.selections import Selection
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.fx.views import flat, is_conversion, is_transparent, uncast, widened
from ntcompile.ops.attention.masking import NEGLIGIBLE

MATMULS = (aten.bmm, aten.mm, aten.baddbmm)


def _reduced(node: Any, reductions: tuple[Any, ...]) -> tuple[Node, list[int]] | None:
    """The tensor that `node` reduces with `keepdim`, and the dimensions."""
    node = uncast(node)
    if calls(node, operator.getitem) and node.args[1] == 0:
        node = first_input(node)
    if not calls(node, *reductions) or not argument(node, 2, "keepdim", False):
        return None
    return uncast(first_input(node)), reduced_dims(node)


def softmax_input(quotient: Node) -> tuple[Node, list[int]] | None:
    """The x and the dimensions of `softmax(x)`. Subtracting a row's maximum changes nothing."""
    pair = operands(quotient)
    total = _reduced(pair[1], (aten.sum,)) if pair else None
    if total is None or total[0] is not uncast(pair[0]) or not calls(total[0], aten.exp):
        return None
    x, dims = uncast(first_input(total[0])), total[1]
    while calls(x, aten.sub) and (pair := operands(x)):
        if _reduced(pair[1], (aten.amax, aten.max.dim)) != (uncast(pair[0]), dims):
            break
        x = uncast(pair[0])
    return x, dims


def is_softmax(node: Any) -> bool:
    """Whether `node` is a softmax's weights: perhaps cast, reshaped, sliced or made safe."""
    node = skip_while(node, lambda step: is_transparent(step) or calls(step, aten.slice))
    node = uncast(argument(node, 2)) if calls(node, aten.where) else node
    return calls(node, aten.div) and softmax_input(node) is not None


def made_safe(weights: Node, logits: Node) -> Node | None:
    """`where(all(logits == -inf), 0, weights)`, which gives zeros to a query that sees nothing."""
    last = follow_single_user(weights, is_conversion)[-1]
    where, *others = users(last) or [last]
    if others or not calls(where, aten.where) or where.args[2] is not last:
        return None
    test, steps = first_input(where), []
    for step in (aten.logical_not, aten.any, aten.logical_not, aten.eq):
        if not calls(test, step):
            return None
        steps.append(test)
        test = first_input(test)
    by_rows = _reduced(steps[1], (aten.any,)) == (steps[2], [value(logits).ndim - 1])
    constants = [constant(steps[3].args[1]), constant(where.args[1])] == [-math.inf, 0]
    same = uncast(test) is logits and equal(shape(where), shape(weights))
    return where if by_rows and constants and same else None


class RunTimeFactor(NamedTuple):
    """A number for each head, or one for all, such as a Python float that changes."""

    tensor: Node
    divides: bool
    # The shape of the scores that it is broadcast to.
    sizes: list[Any]

    @property
    def is_one_number(self) -> bool:
        return known(value(self.tensor).numel() == 1)

    def is_same(self, other: RunTimeFactor) -> bool:
        lines_up = self.is_one_number or equal(self.sizes, other.sizes)
        return self.divides == other.divides and lines_up and same_values(self.tensor, other.tensor)


def run_time_scaled(node: Node) -> Iterator[tuple[Node, RunTimeFactor]]:
    """Each way to read `node` as a tensor times, or over, such a factor."""
    pair = operands(node) if calls(node, aten.mul, aten.div) else []
    for inner, factor in itertools.permutations(pair, 2):
        divides = calls(node, aten.div)
        is_by_head = is_tensor(factor) and not spanning_dims(shape(factor)[-2:])
        if is_by_head and scalar(factor) is None and (not divides or inner is pair[0]):
            yield inner, RunTimeFactor(factor, divides, shape(node))


def with_factors(edit: Editor, query: Node, factors: Sequence[RunTimeFactor]) -> Node:
    """The kernels take a constant scale, so such factors go to the query."""
    scaled_query = edit.cast(query, torch.float32) if factors else query
    for factor in factors:
        tensor, divides, sizes = factor
        if factor.is_one_number:
            column = edit.reshape(tensor, [])
        else:
            column = edit.expand(tensor, [*sizes[:-1], 1])
            column = edit.reshape(column, [*shape(query)[:-1], 1])
        step = aten.div.Tensor if divides else aten.mul.Tensor
        scaled_query = edit.call(step, scaled_query, edit.cast(column, torch.float32))
    return edit.cast(scaled_query, dtype(query))


class Bias(NamedTuple):
    tensor: Node
    factor: Any


@dataclasses.dataclass
class Scores:
    """`masks(softcap * tanh(scale * factors * matmul / softcap))`, the innermost mask first."""

    matmul: Node
    scale: Any = sympy.S.One
    factors: list[RunTimeFactor] = dataclasses.field(default_factory=list)
    softcap: float | None = None
    tanh: Node | None = None
    masks: list[Bias | Selection] = dataclasses.field(default_factory=list)
    # The shapes that the scores had when they were masked, and at any step.
    masked_shapes: list[list[Any]] = dataclasses.field(default_factory=list)
    shapes: list[list[Any]] = dataclasses.field(default_factory=list)
    # A least value so low that only a masked score meets it.
    floor: float | None = None
    obstacle: str | None = None

    def times(self, factor: Any) -> Scores:
        if self.softcap is not None or self.masks:
            if not (factor.is_number and factor.is_positive):
                self.obstacle = "masked or capped scores are scaled by a negative or dynamic factor"
                return self
            self.softcap = self.softcap and self.softcap * float(factor)
        self.scale *= factor
        self.masks = [
            mask._replace(factor=mask.factor * factor)
            if isinstance(mask, Bias)
            else mask._replace(fill=float(as_stored(mask.fill * float(factor), torch.float32)))
            for mask in self.masks
        ]
        return self

    def times_tensor(self, factor: RunTimeFactor) -> Scores:
        if self.softcap is not None or self.masks:
            self.obstacle = "masked or capped scores are scaled by a negative or dynamic factor"
        if not (factor.is_one_number or equal(factor.sizes[-1:], shape(self.matmul)[-1:])):
            self.obstacle = "the scores are scaled in another shape"
        self.factors.append(factor)
        return self

    def masked(self, mask: Bias | Selection, node: Node) -> Scores:
        self.masks.append(mask)
        self.masked_shapes.append(shape(node))
        return self


def read_logits(logits: Node) -> Scores | None:
    """The scores, which may be raised to a floor as a last step."""
    clamp = flat(logits)
    if not calls(clamp, aten.maximum, aten.clamp_min):
        return read_scores(logits)
    for inner, bound in itertools.permutations(operands(clamp), 2):
        floor = constant(bound)
        if floor is not None and floor < NEGLIGIBLE and (scores := read_scores(inner)):
            scores.floor = floor
            return scores if scores.masks and equal(shape(inner), shape(clamp)) else None
    return None


def read_scores(node: Any, steps: int = MAX_DEPTH) -> Scores | None:
    if not is_tensor(node) or steps <= 0:
        return None
    inner = flat(node)
    scores = _read_step(inner, steps - 2)
    if scores is None or not known(value(node).numel() == value(scores.matmul).numel()):
        return None
    scores.shapes += [shape(inner), shape(node)]
    return scores


def _read_step(node: Node, steps: int) -> Scores | None:
    if calls(node, aten.baddbmm):
        alpha, beta = (constant(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        if alpha is None or beta is None:
            return None
        scores = Scores(node, sympy.Float(alpha))
        return scores.masked(Bias(widened(first_input(node)), beta), node) if beta else scores
    if calls(node, *MATMULS):
        return Scores(node)
    if calls(node, aten.tanh) and (capped := read_scores(first_input(node), steps)):
        if capped.masks or capped.softcap:
            capped.obstacle = "the scores are capped after they are masked"
        capped.softcap, capped.tanh = 1.0, node
        return capped
    if calls(node, aten.add, aten.sub) and (pair := operands(node)):
        for inner, bias in itertools.permutations(pair) if calls(node, aten.add) else [pair]:
            if is_tensor(bias) and (biased := read_scores(inner, steps)):
                return biased.masked(Bias(widened(bias), 1 if calls(node, aten.add) else -1), node)
    if calls(node, aten.where):
        condition, chosen, otherwise = (argument(node, index) for index in range(3))
        for keeps, inner, other in ((True, chosen, otherwise), (False, otherwise, chosen)):
            if (fill := constant(other)) is not None and (kept := read_scores(inner, steps)):
                return kept.masked(Selection(condition, keeps, fill), node)
    for inner, tensor in run_time_scaled(node):
        if unscaled := read_scores(inner, steps):
            return unscaled.times_tensor(tensor)
    factor, inner = scaled(node)
    unscaled = read_scores(inner, steps) if inner is not node else None
    return unscaled and unscaled.times(factor)
