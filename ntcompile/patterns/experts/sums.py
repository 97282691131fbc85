"""Read how a token's results are weighted and summed."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.layouts import generic_shape
from ntcompile.fx.nodes import aten, calls, operands, reduced_dims, value
from ntcompile.fx.rule import Decline, require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, search, users
from ntcompile.fx.views import flat
from ntcompile.patterns.experts.operands import (
    broadcast_sources,
    count,
    repeating,
    scattered_sum,
    sources,
)
from ntcompile.patterns.experts.projections import is_routed_matmul
from ntcompile.patterns.experts.routing import UNSORTED, Sorting

_UNSUMMED = "the experts' results are not summed"
_UNWEIGHTED = "the experts' results are not each scaled by a routing weight and summed"


class WeightedSum(NamedTuple):
    """`results` has (tokens, top_k, width) elements, and `topk_weights` one for each row."""

    total: Node
    results: Node
    # None stands for ones.
    topk_weights: Node | None
    sizes: tuple[int, int, int]
    sorting: Sorting | None = None
    # What the sum is added to.
    start: Node | None = None


def _factors(terms: Node, sizes: tuple[int, int, int]) -> tuple[Node, Node]:
    """The results and the topk_weights that are multiplied to give `terms`."""
    for results, factor in either_order(terms, aten.mul):
        topk_weights = repeating(broadcast_sources(factor, terms), sizes, repeated=2)
        if topk_weights is not None and count(results) == count(terms):
            return results, topk_weights
    raise Decline(_UNWEIGHTED)


def _unsorted(summed: WeightedSum) -> WeightedSum:
    sorting, results = Sorting.undone_by(flat(summed.results)) or (None, summed.results)
    return summed._replace(results=results, sorting=sorting)


def _summed_terms(total: Node) -> WeightedSum:
    sizes, dims = generic_shape(first_input(total)), reduced_dims(total)
    require(len(dims) == 1, "it sums over more than a token's experts")
    sizes = math.prod(sizes[: dims[0]]), sizes[dims[0]], math.prod(sizes[dims[0] + 1 :])
    terms = flat(first_input(total))
    sorting, terms = Sorting.undone_by(terms) or (None, terms)
    results, topk_weights = _factors(flat(terms), sizes)
    if sorting is None:
        return _unsorted(WeightedSum(total, results, topk_weights, sizes))
    return WeightedSum(total, results, sorting.before(topk_weights), sizes, sorting)


def _contracted(total: Node) -> WeightedSum:
    """The same sum as an `einsum` writes it."""
    (tokens, rows, columns), top_k = generic_shape(total), generic_shape(first_input(total))[2]
    sizes = tokens, top_k, rows * columns
    factor, results = operands(total)[:: 1 if rows == 1 else -1]
    layouts = (m if rows == 1 else m.permuted((0, 2, 1)) for m in sources(results))
    in_order = repeating(layouts, sizes, repeated=None)
    if in_order is None or 1 not in (rows, columns):
        raise Decline("the experts' results are not summed by token")
    return _unsorted(WeightedSum(total, in_order, factor, sizes))


def _scattered(total: Node, start: Node, index: Node, terms: Node) -> WeightedSum:
    """The same sum of sorted rows, each added to its token's."""
    require(value(total).ndim == 2, UNSORTED)
    sorting, top_k = require(Sorting.of_tokens(index), UNSORTED)
    tokens, width = generic_shape(total)
    is_whole = generic_shape(terms) == (tokens * top_k, width)
    require(is_whole and count(index) == tokens * top_k, "it adds to only some of the tokens")
    results, topk_weights = _factors(flat(terms), sizes := (tokens, top_k, width))
    added_to = None if constant(start) == 0 else start
    return WeightedSum(total, results, sorting.before(topk_weights), sizes, sorting, added_to)


def sum_after(matmul: Node) -> WeightedSum | None:
    """The sum that this matmul leads to, unless another of the experts comes first."""
    for node in search(users(matmul), users):
        if is_routed_matmul(node):
            return None
        if added := scattered_sum(node):
            return _scattered(node, *added)
        if calls(node, aten.sum, aten.bmm):
            return (_contracted if calls(node, aten.bmm) else _summed_terms)(node)
    raise Decline(_UNSUMMED)


def without_a_sum(matmul: Node) -> WeightedSum:
    """Each pair as a token of its own, whose result is its row of a gathered matmul."""
    pairs, *width = generic_shape(matmul)
    return WeightedSum(matmul, matmul, None, (pairs, 1, math.prod(width)))
