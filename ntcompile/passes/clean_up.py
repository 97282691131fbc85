"""The small work around a decode step's layers, in as few launches as can be."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Graph, Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    calls_of,
    dtype,
    is_integer,
    is_training,
    operands,
    shape,
    value,
)
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.sizes import known
from ntcompile.ops.devices import runs_on


def _increment(store: Node) -> tuple[torch.device, Any] | None:
    """The device and the step, if `store` adds a number to a counter that is a graph input."""
    counter, total = argument(store, 0), argument(store, 1)
    pair = operands(total) if calls(total, aten.add.Tensor) else []
    if not (pair and pair[0] is counter and is_integer(pair[1]) and len(total.users) == 1):
        return None
    is_counter = dtype(counter) == torch.int64 and known(value(counter).numel() == 1)
    return (value(counter).device, pair[1]) if is_counter and counter.op == "placeholder" else None


@per_graph
def _stores_by_increment(graph: Graph) -> dict[Any, list[Node]]:
    stores = collections.defaultdict(list)
    for store in calls_of(graph, aten.copy_.default):
        stores[_increment(store)].append(store)
    return stores


@rule("counters", Stage.CLEAN_UP, aten.copy_.default)
def match_counters(first: Node) -> Match | None:
    """Each layer's `length += 1`  ->  one `_foreach_add`"""
    if not (increment := _increment(first)) or is_training(first.graph):
        return None
    stores = _stores_by_increment(first.graph)[increment]
    counters: Any = [store.args[0] for store in stores]
    if len(set(counters)) < max(len(stores), 2) or not runs_on(increment[0]):
        return None

    def rewrite(edit: Editor) -> None:
        edit = edit.at(stores[0], like=argument(stores[0], 1))
        sums = edit.call(aten._foreach_add.Scalar, counters, increment[1])
        for store, new in zip(stores, edit.items(sums)):
            edit.replace(argument(store, 1), new)

    return Match(root=first, rewrite=rewrite)


@rule("outer_product", Stage.CLEAN_UP, aten.bmm.default)
def match_outer_product(bmm: Node) -> Match | None:
    """A matmul of depth one, as in RoPE's angles  ->  a multiplication that Inductor can fuse"""
    is_outer = known(shape(argument(bmm, 0))[2] == 1)
    if not (is_outer and runs_on(value(bmm).device)) or is_training(bmm.graph):
        return None
    return Match(root=bmm, rewrite=lambda e: e.replace(bmm, e.call(aten.mul.Tensor, *bmm.args)))


@rule("masked_write", Stage.CLEAN_UP, aten.index_put.default)
def match_masked_write(put: Node) -> Match | None:
    """`x[mask] = row`, which waits for the GPU to count the mask  ->  `where(mask, row, x)`"""
    x, (mask, *others), row = (argument(put, place) for place in range(3))
    if others or mask is None or dtype(mask) != torch.bool or argument(put, 3, "accumulate"):
        return None
    trailing = value(x).ndim - value(mask).ndim
    is_beside = all(value(node).device == value(x).device for node in (mask, row))
    if not (is_beside and 0 < value(row).ndim <= trailing) or is_training(put.graph):
        return None

    def rewrite(edit: Editor) -> None:
        by_row = edit.reshape(mask, [*shape(mask), *[1] * trailing])
        edit.replace(put, edit.call(aten.where.self, by_row, row, x))

    return Match(root=put, rewrite=rewrite)
