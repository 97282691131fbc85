"""The ways to join two tensors along the last dimension, as halves or as neighbours."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.geometry import is_dense, memory_order
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_last_dim, shape, slice_of, value
from ntcompile.fx.search import first_input, walk_while
from ntcompile.fx.sizes import assume_even_if_halved, equal, known
from ntcompile.fx.views import is_reshape


class Join(NamedTuple):
    node: Node
    first: Node
    second: Node
    interleaved: bool
    # The tensor that the two overwrite, if they are assigned.
    overwritten: Node | None = None


def as_join(node: Node) -> Join | None:
    if not shape(node) or not value(node).is_floating_point():
        return None
    return _concatenated(node) if calls(node, aten.cat) else _assigned(node)


def _concatenated(cat: Node) -> Join | None:
    """`cat([first, second], -1)` or `stack([first, second], -1)`"""
    parts, sizes = first_input(cat), shape(cat)
    if len(parts) != 2 or not is_last_dim(cat, argument(cat, 1, "dim", 0)):
        return None
    halves = shape(parts[0])[-2:-1] if known(sizes[-1] == 2) else shape(parts[0])[-1:]
    assume_even_if_halved(halves)
    if not equal(shape(parts[0]), shape(parts[1])):
        return None
    if known(sizes[-1] == 2):
        unstacked = [
            next((n for n in walk_while(part, is_reshape) if equal(shape(n), sizes[:-1])), None)
            for part in parts
        ]
        if unstacked[0] is not None and unstacked[1] is not None and len(sizes) > 1:
            return Join(cat, unstacked[0], unstacked[1], interleaved=True)
    return Join(cat, parts[0], parts[1], interleaved=False)


def _assignment(scatter: Node) -> tuple[Node, list[Any]] | None:
    """What `out[..., start::step] = part` assigns to half of the columns, and its slice."""
    if not calls(copy := argument(scatter, 1), aten.copy):
        return None
    part, width = argument(copy, 1), shape(scatter)[-1]
    fills_half = equal(shape(part), shape(copy)) and known(2 * shape(part)[-1] == width)
    alike = dtype(part) == dtype(copy) and value(part).device == value(copy).device
    dim, *start_and_step = slice_of(scatter)
    return (part, start_and_step) if fills_half and alike and is_last_dim(scatter, dim) else None


def _assigned(last: Node) -> Join | None:
    """`out[..., ::2] = first; out[..., 1::2] = second`, or the same with halves"""
    if not calls(first_input(last), aten.slice_scatter):
        return None
    assume_even_if_halved(shape(argument(last, 1))[-1:])
    earlier, later = _assignment(first_input(last)), _assignment(last)
    if not (earlier and later and is_dense(last, memory_order(value(last)))):
        return None
    for (first, first_slice), (second, second_slice) in ((earlier, later), (later, earlier)):
        for gap, step in ((1, 2), (shape(first)[-1], 1)):
            if equal([*first_slice, *second_slice], [0, step, gap, step]):
                return Join(
                    last, first, second, step == 2, overwritten=first_input(first_input(last))
                )
    return None
