"""A matmul of each pair's row and its expert's matrix, with that expert's scale and bias."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.checks import require_supported
from ntcompile.fx.layouts import Layout, gather_before, generic_shape, moved_from
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_tensor, name_of, value
from ntcompile.fx.rule import Decline, require
from ntcompile.fx.views import flat
from ntcompile.ops.declared import UNPERMUTE
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.parts import map_operands
from ntcompile.patterns.dequantize.declared import before_rounding
from ntcompile.patterns.dequantize.formula import Formula, Step, operand_layout, read_formula
from ntcompile.patterns.experts.offsets import require_offsets
from ntcompile.patterns.experts.operands import count, repeating, sources
from ntcompile.patterns.experts.routing import Sorting, is_grouped_matmul


def is_routed_matmul(node: Any) -> bool:
    """Whether `node` multiplies single rows by the matrices that ids choose."""
    if not calls(node, aten.bmm):
        return is_grouped_matmul(node)
    return 1 in generic_shape(node)[1:] and any(map(gather_before, node.all_input_nodes))


class Stacked(NamedTuple):
    """`rows @ weight.T + bias`. The weight is (experts, N, K), and the bias (experts, N)."""

    rows: Node
    weight: Formula
    bias: Layout | None
    # Whether its rows are zero for an id past the last expert.
    is_masked: bool
    # As in `ExpertInput`, but of shape (experts, 1, K).
    order: Node | None = None
    # What was done to `rows`. Its operands are layouts, with a row for each expert.
    rounding: Rounding[Layout] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def columns(self, start: int, size: int, step: int) -> Stacked:
        def cut(layout: Layout) -> Layout:
            return layout.sliced(1, start, size, step)

        return self._replace(weight=self.weight.map(cut), bias=self.bias and cut(self.bias))


@dataclasses.dataclass
class Reader:
    """Reads from the end of one layer's experts to their start, and keeps what they must share."""

    pairs: int
    sorting: Sorting | None
    # The ids that gather the weights, where nothing is sorted.
    ids: Node | None = None
    matmuls: list[Node] = dataclasses.field(default_factory=list)
    # The ids from which rows are masked.
    limits: set[Any] = dataclasses.field(default_factory=set)

    def unmasked(self, node: Node) -> tuple[Node, bool]:
        node = flat(node)
        inner, limit = self.sorting.unmasked(node) if self.sorting else (node, None)
        self.limits |= {limit} - {None}
        return flat(inner), limit is not None

    def _split(self, node: Node, operator: Any) -> tuple[Node, Node | None]:
        """The matmul and the operand, if `node` combines the two by `operator`."""
        for data, operand in either_order(node, operator):
            if is_tensor(data) and is_tensor(operand) and _leads_to_a_matmul(data):
                return flat(data), operand
        return node, None

    def _stack(self, layout: Layout, num_experts: int) -> Layout:
        """For each expert, what `layout` has for each pair."""
        gather = layout.gather
        if gather is not None and self.sorting is not None:
            is_same = self.sorting.chooses_by(gather.ids, num_experts)
        else:
            is_same = gather is None or flat(gather.ids) is flat(self.ids)
        require(is_same, "its operands are chosen by different ids")
        stack = layout.as_stack()
        require(stack.shape[0] in (1, num_experts), "its operands differ in their count of experts")
        return stack.repeated((num_experts, *stack.shape[1:]))

    def _by_column(self, operand: Node, result: Node, experts: int) -> Layout:
        layout = operand_layout(operand, dtype(self.matmuls[-1])).repeated(generic_shape(result))
        return self._stack(layout.reshaped((self.pairs, count(result) // self.pairs)), experts)

    def _by_expert(self, stored: Node, experts: int) -> Layout:
        """A rounding's scale or zero point, which has one row or one for each pair."""
        require(count(stored) in (1, self.pairs), "it rounds with a scale for each token")
        return self._stack(operand_layout(stored, torch.float32).repeated((self.pairs, 1)), experts)

    def _gathered(self, matmul: Node) -> tuple[Node, Formula]:
        left, right = argument(matmul, 0), argument(matmul, 1)
        on_the_left = generic_shape(matmul)[2] == 1 and gather_before(left) is not None
        rows, stack = (right, left) if on_the_left else (left, right)
        gather = gather_before(stack) if 1 in generic_shape(rows)[1:] else None
        gather = require(gather, "a matmul is not of single rows")
        self.ids = self.ids or argument(gather, 1)[0]
        require(count(self.ids) == self.pairs, "its ids are not one for each routing weight")
        sizes = self.pairs, count(matmul) // self.pairs, generic_shape(left)[2]
        experts = generic_shape(moved_from(gather))[0]

        def by_expert(layout: Layout) -> Layout:
            by_pair = (layout if on_the_left else layout.permuted((0, 2, 1))).reshaped(sizes)
            return self._stack(by_pair, experts)

        return rows, read_formula(stack).map(by_expert)

    def _grouped(self, matmul: Node) -> tuple[Node, Formula]:
        assert self.sorting is not None
        rows, stack = argument(matmul, 0), argument(matmul, 1)
        require((value(rows).ndim, value(stack).ndim) == (2, 3), "its groups are not of rows")
        require_offsets(self.sorting, argument(matmul, 2, "offs"), generic_shape(stack)[0])
        return rows, read_formula(stack).map(lambda layout: layout.permuted((0, 2, 1)))

    def projection(self, node: Node) -> Stacked:
        total, is_masked = self.unmasked(node)
        scaled, bias = self._split(total, aten.add)
        matmul, scale = self._split(scaled, aten.mul)
        if not is_routed_matmul(matmul) or is_grouped_matmul(matmul) != bool(self.sorting):
            raise Decline(f"an expert's matmul is followed by {name_of(matmul)}")
        require_supported(matmul, argument(matmul, 0))
        require(count(matmul) == count(total), "an expert's matmul is broadcast")
        self.matmuls.append(matmul)
        rows, weight = (self._grouped if self.sorting else self._gathered)(matmul)
        weight, order = _as_stored(weight)
        experts = weight.shape[0]
        if scale is not None:
            factor = self._by_column(scale, scaled, experts).reshaped((*weight.shape[:2], 1))
            steps = (*weight.steps, Step("mul", factor.repeated(weight.shape)))
            weight = Formula(weight.codes, steps)
        biases = None if bias is None else self._by_column(bias, total, experts)
        rows, found = before_rounding(rows)
        rounding = map_operands(found, lambda stored: self._by_expert(stored, experts))
        return Stacked(rows, weight, biases, is_masked, order, rounding)

    def tokens(self, projection: Stacked, top_k: int) -> Node:
        """x, which has a row for each token."""
        rows, width = projection.rows, projection.shape[2]
        if self.sorting is not None:
            x = self.sorting.tokens(self.unmasked(rows)[0], top_k)
            require(count(x) * top_k == self.pairs * width, "it takes only some of the tokens")
            return x
        copies = top_k if count(rows) == self.pairs * width else 1
        found = repeating(sources(rows), (self.pairs // top_k, copies, width), repeated=1)
        return require(found, "a token's experts have different inputs")


def _as_stored(weight: Formula) -> tuple[Formula, Node | None]:
    """A packed weight whose columns are in activation order, and that order."""
    if not (isinstance(weight.codes, Layout) and calls(whole := weight.codes.base, UNPERMUTE)):
        return weight, None
    is_whole = weight == Formula(Layout.whole(whole, generic_shape(whole)))
    require(is_whole, "it changes a packed weight that is in activation order")
    stored, order = whole.args
    experts, _, width = weight.shape
    is_one = generic_shape(order) == (experts, 1, width)
    require(is_one, "gate and up are in different activation orders, or their size is dynamic")
    return read_formula(stored), order


def _leads_to_a_matmul(node: Node) -> bool:
    node = flat(node)
    if calls(node, aten.mul):
        return any(is_routed_matmul(flat(operand)) for operand in node.all_input_nodes)
    return is_routed_matmul(node)
