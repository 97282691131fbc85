"""Prove that the offsets of a grouped matmul are the running counts of the sorted ids."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.nodes import argument, aten, calls, dtype, operands, reduced_dims, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, skip_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import flat, is_cast, is_identity, is_reshape
from ntcompile.patterns.experts.operands import is_range, scattered_sum
from ntcompile.patterns.experts.routing import UNSORTED, Sorting


def _exact(node: Any) -> Any:
    def keeps_counts(node: Any) -> bool:
        is_wide = is_cast(node) and dtype(node) in (torch.int32, torch.int64, torch.float32)
        return is_wide or is_reshape(node)

    return skip_while(node, keeps_counts)


def _are_the_ids(sorting: Sorting, node: Node) -> bool:
    return sorting.is_sorted_ids(ids := _exact(node)) or flat(ids) is flat(sorting.ids)


def _is_histogram(sorting: Sorting, counts: Node, num_experts: int, highest: int) -> bool:
    bins = [argument(counts, index) for index in (1, 2, 3)] if calls(counts, aten.histc) else []
    return bins == [num_experts, 0, highest] and _are_the_ids(sorting, first_input(counts))


def _sums_one_hots(sorting: Sorting, counts: Node, num_experts: int) -> bool:
    if not (calls(counts, aten.sum) and dtype(counts).itemsize >= 4):
        return False
    sizes, test = shape(first_input(counts)), _exact(first_input(counts))
    if reduced_dims(counts) != list(range(len(sizes) - 1)) or not calls(test, aten.eq.Tensor):
        return False
    return equal(sizes[-1:], [num_experts]) and any(
        is_range(skip_while(experts, is_reshape), 0, num_experts)
        and equal(shape(experts)[-1:], [num_experts])
        and equal(shape(ids)[-1:], [1])
        and _are_the_ids(sorting, ids)
        for ids, experts in itertools.permutations(operands(test), 2)
    )


def _adds_ones(sorting: Sorting, counts: Node, num_experts: int) -> bool:
    if (added := scattered_sum(counts)) is None or not equal(shape(counts), [num_experts]):
        return False
    start, ids, terms = added
    is_plain = (constant(start), constant(terms)) == (0, 1) and dtype(counts).itemsize >= 4
    return is_plain and _are_the_ids(sorting, ids)


def _searches(sorting: Sorting, offsets: Node, num_experts: int) -> bool:
    if not calls(offsets, aten.searchsorted.Tensor) or offsets.kwargs.get("sorter") is not None:
        return False
    ids, experts = argument(offsets, 0), argument(offsets, 1)
    is_right = offsets.kwargs.get("right") or offsets.kwargs.get("side") == "right"
    is_sorted = value(ids).ndim == 1 and sorting.is_sorted_ids(ids)
    return is_sorted and is_range(skip_while(experts, is_identity), int(not is_right), num_experts)


def require_offsets(sorting: Sorting, offsets: Any, num_experts: int) -> None:
    offsets = _exact(offsets)
    if calls(offsets, aten.cumsum) and value(offsets).ndim == 1 and dtype(offsets).itemsize >= 4:
        counts = _exact(first_input(offsets))
        if _is_histogram(sorting, counts, num_experts, num_experts - 1):
            return  # It leaves out an id past the last expert, and so do the kernels.
        is_known = (
            _is_histogram(sorting, counts, num_experts, num_experts)
            or _sums_one_hots(sorting, counts, num_experts)
            or _adds_ones(sorting, counts, num_experts)
        )
    else:
        is_known = _searches(sorting, offsets, num_experts)
    require(is_known, UNSORTED)
    require(sorting.is_in_bounds(num_experts), "an id may be past the last expert")
