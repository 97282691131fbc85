"""Steps that reshape, permute or slice the rows of logits. The matmul's input can take them too."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile._compat.torch import outside_tracing
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import argument, aten, dtype, is_integer, is_tensor, shape, value
from ntcompile.fx.sizes import known
from ntcompile.patterns.cross_entropy.spellings import (
    NARROW,
    RESHAPES,
    TRANSPOSES,
    input_of,
    spells,
)


class Move(NamedTuple):
    # Where the classes are afterwards.
    class_dim: int
    # The same step for a tensor that has its own columns in the place of the classes.
    apply: Callable[[Editor, Node], Node]


def _is_transpose(node: Node) -> bool:
    is_property = spells(node, getattr) and node.args[1] in ("T", "mT")
    return is_property or spells(node, *TRANSPOSES)


def is_move(node: Node) -> bool:
    return _is_transpose(node) or spells(node, *RESHAPES, *NARROW, operator.getitem)


def _reshape(node: Node, class_dim: int) -> Move | None:
    before, after = shape(input_of(node)), shape(node)

    def has_the_classes(dim: int) -> bool:
        same_step = known(math.prod(after[dim + 1 :]) == math.prod(before[class_dim + 1 :]))
        return same_step and known(after[dim] == before[class_dim])

    dim = next(filter(has_the_classes, reversed(range(len(after)))), None)
    if dim is None or dtype(node) != dtype(input_of(node)):
        return None

    def apply(edit: Editor, x: Node) -> Node:
        sizes = edit.find_sizes([*after[:dim], shape(x)[class_dim], *after[dim + 1 :]])
        return edit.call(aten.reshape.default, x, sizes)

    return Move(dim, apply)


def _transpose(node: Node, class_dim: int) -> Move | None:
    if len(node.all_input_nodes) > 1:
        return None
    target: Any = node.target
    call = getattr(torch.Tensor, target) if node.op == "call_method" else target
    with outside_tracing():  # Each size names its dimension.
        probe = torch.empty([*range(value(node).ndim)], device="meta")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda _: probe)
        order = list(call(*args, **kwargs).shape)
    return Move(order.index(class_dim), lambda edit, x: edit.call(aten.permute.default, x, order))


def _index(node: Node, index: Any, class_dim: int) -> Move | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(
        part in (..., None) or isinstance(part, slice) or is_integer(part) for part in parts
    ):
        return None
    unindexed = value(input_of(node)).ndim - sum(part not in (..., None) for part in parts)
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * unindexed
    place = [place for place, part in enumerate(parts) if part is not None][class_dim]
    if parts[place] != slice(None):
        return None
    kept = sum(not is_integer(part) for part in parts[:place])
    return Move(kept, lambda edit, x: edit.call(operator.getitem, x, index))


def _narrow(node: Node, class_dim: int) -> Move | None:
    dim, *bounds = (argument(node, *named) for named in enumerate(("dim", "start", "length"), 1))
    if type(dim) is not int or dim % value(node).ndim == class_dim or any(map(is_tensor, bounds)):
        return None
    return Move(class_dim, lambda edit, x: edit.call(aten.narrow.default, x, dim, *bounds))


def read_move(node: Node, class_dim: int) -> Move | None:
    """None if it does not keep each row's classes whole, and in one dimension."""
    if spells(node, operator.getitem):
        return _index(node, node.args[1], class_dim)
    if spells(node, *NARROW):
        return _narrow(node, class_dim)
    return (_transpose if _is_transpose(node) else _reshape)(node, class_dim)
