"""recurrence(*causal_conv(x).split(...))  ->  one launch for a step

With more tokens, the recurrence reads the convolution's output where it lies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from typing import Any

from torch.fx import Node

from ntcompile.fusions.recurrent.arrivals import arrivals_for, is_step
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import Layout, generic_shape, is_move, moved_from
from ntcompile.fx.nodes import argument, aten, calls, is_pure, shape
from ntcompile.fx.our_ops import call_at, outputs_of, producer
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.search import first_input, readers, search, skip_while
from ntcompile.fx.sizes import static
from ntcompile.fx.views import is_reshape, is_view
from ntcompile.ops.recurrent.conv import CausalConv
from ntcompile.ops.recurrent.recurrence import Recurrence


def _channels(vector: Node) -> tuple[Node, range] | None:
    """The convolution's output of which `vector` is some channels, and which."""
    moves: list[Node] = []
    while is_move(vector):
        moves.insert(0, vector)
        vector = moved_from(vector)
    if not moves or producer(vector, CausalConv) is None:
        return None
    layout = whole = Layout.whole(vector, generic_shape(vector))
    with contextlib.suppress(Decline):
        for move in moves:
            layout = layout.moved(move)
        *leading, heads, size = layout.shape
        channels = range(layout.offset, layout.offset + heads * size)
        if whole.sliced(2, channels.start, len(channels)) == layout.reshaped(
            [*leading, len(channels)]
        ):
            return (vector, channels) if static(shape(vector)[2]) else None
    return None


def _as_heads(edit: Editor, x: Node, channels: range, like: Node) -> Node:
    """A part of a concatenation is read where it came from."""
    joined, start = skip_while(x, is_reshape), 0
    is_joined = calls(joined, aten.cat) and generic_shape(joined) == generic_shape(x)
    for part in (
        first_input(joined) if is_joined and argument(joined, 1, "dim", 0) in (2, -1) else ()
    ):
        if channels == range(start, start := start + generic_shape(part)[-1]):
            return edit.reshape(part, shape(like))
    part = edit.call(aten.slice.Tensor, x, 2, channels.start, channels.stop)
    return edit.call(aten.reshape.default, part, edit.find_sizes(shape(like)))


def _why_apart(node: Node, output: Node, ranges: list[range]) -> str | None:
    conv, call = call_at(first_input(output)), call_at(node)
    in_order = sorted(ranges, key=lambda channels: channels.start)
    ends = [0, *itertools.chain(*((r.start, r.stop) for r in in_order)), shape(output)[2]]
    if ends[::2] != ends[1::2]:
        return "the query, the key and the value do not share out the convolution's channels"
    is_read = {*readers(output, lambda user: is_move(user) or is_view(user))} == {node}
    if not is_read or any(map(_channels, call.gates.inputs)):
        return "the convolution is also used elsewhere"
    if conv.factor is not None or conv.gate is not None:
        return "the convolution is gated"
    return None if conv.filter.kept else "the convolution keeps no state"


@rule("recurrence_conv", Stage.FUSION, Recurrence)
def match(node: Node) -> Match | None:
    call = call_at(node)
    found: list[Any] = list(map(_channels, call.vectors))
    if not all(found) or len({output for output, _ in found}) > 1:
        return None
    output, ranges = found[0][0], [channels for _, channels in found]
    conv, reason = call_at(first_input(output)), _why_apart(node, output, ranges)

    def vectors(edit: Editor, x: Node) -> dict[str, Node]:
        parts = (_as_heads(edit, x, *pair) for pair in zip(ranges, call.vectors))
        return dict(zip(("query", "key", "value"), parts))

    if not is_step(call) or reason:
        return Match(
            root=node,
            rewrite=lambda edit: edit.update(node, **vectors(edit, output)),
            left_out=reason if is_step(call) else None,
        )
    next_state = outputs_of(first_input(output)).get(1)
    moved = _early_readers(next_state, node)

    def rewrite(edit: Editor) -> None:
        fused = dataclasses.replace(
            call,
            **vectors(edit, conv.x),
            filter=conv.filter,
            starts=tuple(channels.start for channels in ranges),
            conv_state=conv.state,
            arrivals=arrivals_for(edit, call),
        )
        *_, state = edit.replace_call(node, fused)
        for user in reversed(moved):
            node.append(user)
        if next_state is not None:
            edit.replace(next_state, state)

    return Match(root=node, rewrite=rewrite)


def _early_readers(state: Node | None, place: Node) -> list[Node]:
    """What reads `state` before `place`, in order. It must move to after it."""
    early = sorted(
        search(filter(None, [state]), lambda n: (u for u in n.users if u < place), math.inf)
    )[1:]
    is_free = all(is_pure(user) and place not in user.users for user in early)
    require(
        is_free and (state is None or place not in state.users),
        "the convolution's next state is used before the recurrence",
    )
    return early
