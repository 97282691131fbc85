"""The small work around a decode step's layers, in as few launches as can be."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, calls_of, dtype, operands, shape, value
from ntcompile.fx.sizes import known
from ntcompile.ops.devices import runs_on


def batch_counters(graph: Graph) -> None:
    """Each layer's `length += 1`  ->  one `_foreach_add`"""
    stores = list(calls_of(graph, aten.copy_.default))
    groups: dict[Any, list[tuple[Node, Node]]] = defaultdict(list)
    for store in stores:
        counter, total = store.args[:2]
        assert isinstance(counter, Node) and isinstance(total, Node)
        pair = operands(total) if calls(total, aten.add.Tensor) else []
        if pair and pair[0] is counter and isinstance(pair[1], int) and len(total.users) == 1:
            is_counter = dtype(counter) == torch.int64 and known(value(counter).numel() == 1)
            if is_counter and counter.op == "placeholder":
                groups[value(counter).device, pair[1]].append((counter, total))
    for (device, step), members in groups.items():
        if len(members) > 1 and runs_on(device):
            edit = Editor(stores[0], like=members[0][1])
            sums = edit.call(aten._foreach_add.Scalar, [counter for counter, _ in members], step)
            for (_, total), new in zip(members, edit.items(sums)):
                edit.replace(total, new)


def multiply_outer_products(graph: Graph) -> None:
    """A product of depth one, as in RoPE's angles  ->  a multiplication that Inductor can fuse"""
    for product in calls_of(graph, aten.bmm.default):
        left: Any = product.args[0]
        if known(shape(left)[2] == 1) and runs_on(value(product).device):
            edit = Editor(product)
            edit.replace(product, edit.call(aten.mul.Tensor, *product.args))


def fuse(graph: Graph) -> None:
    batch_counters(graph)
    multiply_outer_products(graph)
