"""Read how a router limits a token to its best groups of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.layouts import Layout, generic_shape, is_move
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_last_dim,
    is_tensor,
    item_of,
    reduces_rows,
    shape,
)
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, skip_while, walk_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_cast, is_reshape
from ntcompile.ops.experts import ExpertGroups
from ntcompile.patterns.experts.operands import count, repeating

# The kernel holds a copy of a token's keys for each group.
_MAX_COPIED_KEYS = 1 << 13


def takes_largest(topk: Node) -> bool:
    """Whether it takes a constant number of each row's largest elements."""
    is_by_row = is_last_dim(first_input(topk), argument(topk, 2, "dim", -1))
    return is_by_row and argument(topk, 3, "largest", True) and type(argument(topk, 1)) is int


def _is_negation(node: Any) -> bool:
    if calls(node, aten.eq.Scalar):
        return argument(node, 1) == 0
    return calls(node, aten.logical_not, aten.bitwise_not) and dtype(node) == torch.bool


def _keeps_flags(node: Any) -> bool:
    """Whether it only moves, converts or negates zeros and ones."""
    return is_reshape(node) or calls(node, aten.expand) or is_cast(node) or _is_negation(node)


def _summed_keys(totals: Node) -> tuple[Node, int]:
    """The keys of the groups, and how many of a group's best make its total."""
    if (
        peak := totals if calls(totals, aten.amax) else item_of(totals, 0, aten.max.dim)
    ) is not None:
        require(reduces_rows(peak), "a group's score is not of its own experts")
        return first_input(peak), 1
    is_sum = calls(totals, aten.sum.dim_IntList) and reduces_rows(totals)
    topk = item_of(first_input(totals), 0, aten.topk) if is_sum else None
    require(topk and takes_largest(topk), "a group's score is not the sum of its best experts'")
    return first_input(topk), argument(topk, 1)  # type: ignore[arg-type]


def unmasked(keys: Node) -> tuple[Node, ExpertGroups | None]:
    """The keys before their mask, if it is made by a choice of groups."""
    where = skip_while(keys, is_reshape)
    if not calls(where, aten.where):
        return keys, None
    *steps, scatter = walk_while(first_input(where), _keeps_flags)
    topk = item_of(argument(scatter, 2), 1, aten.topk) if calls(scatter, aten.scatter) else None
    if topk is None:
        return keys, None

    totals, marks = first_input(topk), (constant(argument(scatter, index)) for index in (0, 3))
    dropped, kept = marks
    is_plain = {dropped, kept} == {0, 1} and len(scatter.args) == 4 and not scatter.kwargs
    is_by_row = is_last_dim(scatter, argument(scatter, 1)) and equal(shape(scatter), shape(totals))
    require(is_plain and is_by_row and takes_largest(topk), "it does not keep its best groups")
    is_true_if_kept = (kept + sum(map(_is_negation, steps))) % 2 == 1  # type: ignore[operator]
    inside, outside = where.args[1:] if is_true_if_kept else where.args[:0:-1]
    fill = constant(outside)
    require(fill is not None and is_tensor(inside), "it does not keep its best groups")

    grouped, top = _summed_keys(totals)
    source = skip_while(inside, is_reshape)
    is_same = skip_while(grouped, is_reshape) is source and count(source) == count(where)
    is_alike = dtype(source) == dtype(totals) == dtype(where)
    require(is_same and is_alike, "it scores its groups by other keys than its experts")
    experts, groups, size = (
        generic_shape(keys)[-1],
        generic_shape(totals)[-1],
        generic_shape(grouped)[-1],
    )
    layout = Layout.whole(scatter, generic_shape(scatter))
    for step in filter(is_move, reversed(steps)):
        layout = layout.moved(step)
    layouts = iter([layout.repeated(generic_shape(where))])
    sizes = count(keys) // experts, groups, size
    is_by_group = groups * size == experts and repeating(layouts, sizes, repeated=2)
    require(is_by_group, "its groups are not runs of a token's experts")
    if argument(topk, 1) == groups:
        return source, None
    require(groups * experts <= _MAX_COPIED_KEYS, "it has too many groups")
    return source, ExpertGroups(groups, top, argument(topk, 1), fill)  # type: ignore[arg-type]
