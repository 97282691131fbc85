"""Read how a router limits a token to its best groups of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.layouts import Layout, generic_shape, is_move
from ntcompile.fx.nodes import (
    FLOATS,
    argument,
    aten,
    calls,
    dtype,
    is_last_dim,
    item_of,
    reduces_rows,
    shape,
)
from ntcompile.fx.rule import Decline, require
from ntcompile.fx.scalars import as_stored, constant
from ntcompile.fx.search import first_input, skip_while, walk_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_cast, is_reshape
from ntcompile.ops.experts import ExpertGroups
from ntcompile.patterns.experts.operands import count, repeating

# The kernel holds a copy of a token's keys for each group.
_MAX_COPIED_KEYS = 1 << 13
_OTHER_GROUPS = "it does not keep its best groups"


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
    if peak := totals if calls(totals, aten.amax) else item_of(totals, 0, aten.max.dim):
        require(reduces_rows(peak), "a group's score is not of its own experts")
        return first_input(peak), 1
    is_sum = calls(totals, aten.sum.dim_IntList) and reduces_rows(totals)
    topk = item_of(first_input(totals), 0, aten.topk) if is_sum else None
    if topk is None or not takes_largest(topk):
        raise Decline("a group's score is not the sum of its best experts'")
    return first_input(topk), argument(topk, 1)


def _mark_of_the_best(scatter: Node, topk: Node) -> bool:
    """Whether `scatter` has ones for the best groups and zeros for the others, or the reverse."""
    others, best = (constant(argument(scatter, index)) for index in (0, 3))
    is_plain = {others, best} == {0, 1} and len(scatter.args) == 4 and not scatter.kwargs
    is_by_row = is_last_dim(scatter, argument(scatter, 1))
    is_alike = equal(shape(scatter), shape(first_input(topk)))
    require(is_plain and is_by_row and is_alike and takes_largest(topk), _OTHER_GROUPS)
    return best == 1


def _covers_runs(steps: list[Node], scatter: Node, where: Node, size: int) -> bool:
    """Whether the `steps` from `scatter` to `where` repeat each flag for `size` neighbours."""
    layout = Layout.whole(scatter, generic_shape(scatter))
    for step in filter(is_move, reversed(steps)):
        layout = layout.moved(step)
    layouts = iter([layout.repeated(generic_shape(where))])
    return repeating(layouts, (count(scatter), size), repeated=1) is not None


def unmasked(keys: Node) -> tuple[Node, ExpertGroups | None]:
    """The keys before their mask, if that is made by a choice of groups."""
    where = skip_while(keys, is_reshape)
    if not calls(where, aten.where):
        return keys, None
    *steps, scatter = walk_while(first_input(where), _keeps_flags)
    topk = item_of(argument(scatter, 2), 1, aten.topk) if calls(scatter, aten.scatter) else None
    if topk is None:
        return keys, None
    is_true_if_kept = (_mark_of_the_best(scatter, topk) + sum(map(_is_negation, steps))) % 2
    inside, outside = (argument(where, side) for side in ((1, 2) if is_true_if_kept else (2, 1)))
    if (fill := constant(outside)) is None:
        raise Decline(_OTHER_GROUPS)

    totals, kept = first_input(topk), argument(topk, 1)
    grouped, top = _summed_keys(totals)
    source = skip_while(inside, is_reshape)
    is_same = skip_while(grouped, is_reshape) is source and dtype(source) == dtype(where)
    require(is_same and dtype(totals) in FLOATS, "it scores its groups by other keys")
    experts, groups, size = (generic_shape(node)[-1] for node in (keys, totals, grouped))
    is_by_token = groups * size == experts == generic_shape(source)[-1]
    is_by_group = is_by_token and _covers_runs(steps, scatter, where, size)
    require(is_by_group, "its groups are not runs of a token's experts")
    if kept == groups:
        return source, None
    require(groups * experts <= _MAX_COPIED_KEYS, "it has too many groups")
    return source, ExpertGroups(
        groups, top, kept, float(as_stored(fill, dtype(where))), dtype(totals)
    )
