"""activation(conv1d(cat([state, x], -1), weight, groups=channels))  ->  ntcompile::causal_conv

There may be no state, with zeros in its place. For one token, the convolution may be a product with
the weight and a sum. x may be a product of two tensors, and a gate may scale the result.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.checks import (
    require_no_gradients,
    require_ready,
    require_same_precision,
    require_supported,
)
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import is_dense, memory_order
from ntcompile.fx.indices import shifts_by_one
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduced_dims,
    shape,
    slice_of,
    value,
)
from ntcompile.fx.rule import Match, Stage, first_match, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import downstream, first_input, readers, skip_while, users
from ntcompile.fx.sizes import equal, hint, known, may_guard_on, static, unify
from ntcompile.fx.views import (
    flat,
    holds,
    is_conversion,
    is_elementwise,
    is_reshape,
    is_view,
    is_widening,
    uncast,
    widened,
    with_rounding,
)
from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.ops.recurrent.conv import MAX_WIDTH, CausalConv, Filter
from ntcompile.patterns.activation import lone_activation
from ntcompile.patterns.recurrent.axes import assigned

_BATCH, _TOKENS, _CHANNELS = _ROLES = range(3)
_CHANNELS_FIRST = _BATCH, _CHANNELS, _TOKENS


class _Span(NamedTuple):
    """A tensor with some tokens of another, from `start` on. One token may have no dimension."""

    node: Node
    roles: tuple[int, ...]
    start: Any = 0

    @property
    def tokens(self) -> Any:
        return shape(self.node)[self.roles.index(_TOKENS)] if _TOKENS in self.roles else 1

    def like(self, node: Node) -> _Span:
        return self._replace(node=node)

    def _skipped(self, cut: Node) -> Any:
        """How many of the tokens a slice of this tensor starts after, or None."""
        dim, start, step = slice_of(cut)
        if self.roles[dim] != _TOKENS or not known(step == 1):
            return None
        start = start + self.tokens if known(start < 0) else start
        return start if known(start >= 0) and known(start <= self.tokens) else None

    def after(self, user: Node) -> _Span | None:
        if is_conversion(user):
            return self.like(user)
        if calls(user, aten.permute):
            return _Span(user, tuple(self.roles[dim] for dim in argument(user, 1)), self.start)
        if calls(user, aten.slice, aten.select) and (skipped := self._skipped(user)) is not None:
            roles = (r for r in self.roles if r != _TOKENS or calls(user, aten.slice))
            return _Span(user, tuple(roles), self.start + skipped)
        others = tuple(role for role in self.roles if role != _TOKENS)
        sizes = [size for role, size in zip(self.roles, shape(self.node)) if role != _TOKENS]
        return (
            _Span(user, others, self.start)
            if is_reshape(user) and equal(shape(user), sizes)
            else None
        )

    def furthest(self) -> _Span:
        following = users(self.node)
        later = self.after(following[0]) if len(following) == 1 else None
        return self if later is None else later.furthest()

    def source(self) -> _Span:
        """Before any conversions and transposes."""
        if not calls(node := uncast(self.node), aten.permute):
            return self.like(node)
        order = [dim % len(self.roles) for dim in argument(node, 1)]
        roles = tuple(self.roles[order.index(dim)] for dim in range(len(order)))
        return _Span(first_input(node), roles).source()

    def view(self, edit: Editor, roles: tuple[int, ...] = (*_ROLES,)) -> Node:
        node, own = widened(self.node), self.roles
        if _TOKENS not in own:
            node, own = edit.call(aten.unsqueeze.default, node, 2), (*own, _TOKENS)
        return edit.permute(node, [own.index(role) for role in roles])

    def replace(self, edit: Editor, new: Node, roles: tuple[int, ...] = (*_ROLES,)) -> None:
        order = [roles.index(role) for role in dict.fromkeys((*self.roles, _TOKENS))]
        edit.replace(self.node, edit.cast(edit.permute(new, order), dtype(self.node)))


def _rolled(whole: _Span) -> tuple[_Span, _Span] | None:
    """The state and the token of `state = roll(state, -1); state[..., -1] = token`."""
    node, time = whole.node, whole.roles.index(_TOKENS)
    if not calls(node, aten.select_scatter) or static(whole.tokens) is None:
        return None
    shifted, token = (assigned(part) or part for part in (argument(node, 0), argument(node, 1)))
    is_last = argument(node, 2) % 3 == time and argument(node, 3) in (-1, whole.tokens - 1)
    is_alike = dtype(shifted) == dtype(token) == dtype(node) and value(token).ndim == 2
    if not (is_last and is_alike and shifts_by_one(shifted, time)):
        return None
    others = tuple(role for role in whole.roles if role != _TOKENS)
    return whole.like(first_input(shifted)), _Span(token, others)


class _History(NamedTuple):
    """What is convolved: `past` tokens of a state or of zeros, and then x."""

    x: _Span
    past: Any = 0
    state: _Span | None = None
    whole: _Span | None = None

    @classmethod
    def of(cls, given: _Span) -> _History:
        whole = given.source()
        node, time = whole.node, whole.roles.index(_TOKENS)
        if calls(node, aten.constant_pad_nd) and constant(argument(node, 2, "value", 0)) == 0:
            *others, before, after = pads = argument(node, 1)
            if len(pads) == 2 * (3 - time) and not any((*others, after)) and type(before) is int:
                return cls(whole.like(first_input(node)), before) if before > 0 else cls(given)
        if rolled := _rolled(whole):
            return cls(rolled[1], rolled[0].tokens - 1, rolled[0], whole)
        parts = first_input(node) if calls(node, aten.cat) else []
        if len(parts) != 2 or argument(node, 1, "dim", 0) % 3 != time:
            return cls(given)
        state, x = map(whole.like, parts)
        if (past := static(state.tokens)) is None or any(value(p).ndim != 3 for p in parts):
            return cls(given)
        if calls(state.node, aten.slice):  # It drops the tokens that no tap reaches.
            longer = whole.like(first_input(state.node))
            if (cut := longer.after(state.node)) and known(cut.start + past == longer.tokens):
                state = longer
        return cls(x, past, state, whole)

    def next_state(self) -> _Span | None:
        """The last tokens, if the program keeps as many as the state has."""
        if self.state is None or self.whole is None:
            return None
        count, spans = static(self.state.tokens), [self.whole]
        if (
            count is None
            or count > MAX_WIDTH
            or not holds(dtype(self.state.node), dtype(self.x.node))
        ):
            return None
        for span in spans:
            if known(span.tokens == count) and known(span.start + count == self.whole.tokens):
                return span
            later = (
                span.after(u) for u in users(span.node) if is_widening(u) or calls(u, aten.slice)
            )
            spans += filter(None, later)
        return None

    def factors(self) -> list[_Span]:
        x = self.x.source()
        pair = operands(x.node) if calls(x.node, aten.mul) and len(users(x.node)) == 1 else []
        is_product = pair and all(is_tensor(n) and _is_float_like(n, x.node) for n in pair)
        return list(map(x.like, pair)) if is_product else [self.x]


def _is_float_like(node: Node, other: Node) -> bool:
    return value(node).is_floating_point() and equal(shape(node), shape(other))


def _activated(result: _Span) -> tuple[_Span, Activate | None]:
    """Its last conversion may be the activation's own."""
    for special in downstream(result.node, is_elementwise, depth=3):
        if (found := lone_activation(special)) and uncast(found[1]) is uncast(result.node):
            return result.like(found[0]).furthest(), found[2]
    return result, None


def _gated(result: _Span, place: Node) -> tuple[_Span, _Span | None]:
    for product in users(result.node) if len(users(result.node)) == 1 else ():
        for own, gate in either_order(product, aten.mul):
            is_gate = own is result.node and gate is not own and is_tensor(gate)
            if is_gate and _is_float_like(gate, own) and late_inputs([gate], place) is not None:
                return result.like(with_rounding(product)), result.like(gate)
    return result, None


def _match(
    history: _History, first: _Span, weight: Node, bias: Node | None, width: int
) -> Match | None:
    """`first` starts at the place, among the tokens of x, of its first result."""
    result, activation = _activated(first.furthest())
    x, state = history.x, history.state
    is_causal = known(result.start == 0) and known(result.tokens == x.tokens)
    if not is_causal or (state is not None and history.past < width - 1):
        return None
    require_no_gradients(result.node)
    require(width <= MAX_WIDTH, f"it is more than {MAX_WIDTH} tokens wide")
    while is_widening(result.node) and result.node is not first.node:
        result = result.like(first_input(result.node))
    kept = history.next_state()
    place = min(result.node, kept.node) if kept else result.node
    result, gate = _gated(result, place)
    factors, weight, bias = history.factors(), flat(weight), bias and uncast(bias)
    inputs = [*(widened(span.node) for span in (*factors, state, gate) if span), weight, bias]
    late = require_ready(inputs, place, "its weight is computed from its state")
    is_returned = any(user.op == "output" for user in readers(result.node, is_view))
    order = memory_order(value(result.node))
    is_slice = is_returned and not is_dense(result.node, order)
    whole = skip_while(result.node, is_view)
    is_of_tokens = len(order) == 3 and equal(shape(whole)[:2], shape(first.node)[:2])
    require(not is_slice or (is_of_tokens and is_dense(whole, _ROLES)), "it returns a slice")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(place, like=first.node, late=late)
        tensors = [span.view(edit) for span in factors]
        taps = edit.reshape(weight, [shape(tensors[0])[_CHANNELS], width])
        roles = dict.fromkeys([*(result.roles[dim] for dim in order), _TOKENS])
        call = CausalConv(
            **dict(zip(("x", "factor"), tensors)),
            gate=gate and gate.view(edit),
            state=state and state.view(edit, _CHANNELS_FIRST),
            filter=Filter(
                weight=taps, bias=bias, activation=activation, kept=int(kept.tokens) if kept else 0
            ),
            dtype=dtype(result.node),
            order=[*roles] if is_returned else [*_ROLES],
        )
        output, *states = edit.op(call)
        if is_slice:
            _replace_slice(edit, result, whole, output)
        else:
            result.replace(edit, output)
        if kept is not None:
            kept.replace(edit, states[0], _CHANNELS_FIRST)

    found = Match(root=result.node, inputs=inputs, rewrite=rewrite)
    require_supported(result.node, *inputs)
    require_same_precision(found)
    return found


def _replace_slice(edit: Editor, result: _Span, whole: Node, output: Node) -> None:
    """The caller sees the strides of eager's longer result."""
    rest = edit.find_sizes([shape(whole)[2] - result.tokens])[0]
    padded = edit.call(
        aten.constant_pad_nd.default, edit.permute(output, _CHANNELS_FIRST), [0, rest]
    )
    padded = edit.call(aten.clone.default, padded, memory_format=torch.contiguous_format)
    cut = edit.call(aten.slice.Tensor, padded, 2, 0, edit.size(output, _TOKENS))
    result.replace(edit, cut, _CHANNELS_FIRST)


@rule("causal_conv", Stage.PATTERN, aten.convolution.default)
def match_convolution(node: Node) -> Match | None:
    x, weight, bias, stride, padding, dilation, transposed = (argument(node, i) for i in range(7))
    if value(x).ndim != 3 or transposed or [*stride, *dilation] != [1, 1]:
        return None
    channels, inputs, width = shape(weight)
    if not equal([inputs, channels], [1, shape(x)[1]]) or type(padding[0]) is not int:
        return None
    given, width = _Span(x, _CHANNELS_FIRST), _fixed(width)

    def match_with(history: _History) -> Match | None:
        first = _Span(node, _CHANNELS_FIRST, width - 1 - padding[0] - history.past)
        return _match(history, first, weight, bias, width)

    return first_match(match_with, [_History.of(given), _History(given)]) if width > 1 else None


def _fixed(width: Any) -> int:
    """A weight's size is dynamic only where every size is. Zero if it must stay so."""
    return int(width) if may_guard_on(width) and unify([width], [hint(width)]) else 0


@rule("causal_conv", Stage.PATTERN, aten.sum)
def match_sum(node: Node) -> Match | None:
    """(cat([state, x], -1)[..., -width:] * weight).sum(-1) + bias"""
    product = uncast(first_input(node))
    if not calls(product, aten.mul) or value(product).ndim != 3 or reduced_dims(node) != [2]:
        return None
    for window, weight in itertools.permutations(filter(is_tensor, operands(product)), 2):
        is_taps = equal(shape(weight)[-2:], shape(product)[1:]) and value(weight).ndim >= 2
        if not (is_taps and known(value(weight).numel() == math.prod(shape(product)[1:]))):
            continue
        cut = uncast(window)
        whole = _Span(first_input(cut) if calls(cut, aten.slice) else cut, _CHANNELS_FIRST)
        if (
            not equal(shape(window), shape(product))
            or (history := _History.of(whole)).state is None
        ):
            continue
        span = whole if cut is whole.node else whole.after(cut)
        if span is None or not (width := _fixed(shape(product)[2])):
            continue
        first = _Span(
            node, _CHANNELS_FIRST[: value(node).ndim], span.start + width - 1 - history.past
        )
        first, bias = first.furthest(), None
        for total in users(first.node) if len(users(first.node)) == 1 else ():
            for own, other in either_order(total, aten.add):
                is_row = first.roles[-1] == _CHANNELS and is_tensor(other)
                if own is first.node and is_row and equal(shape(other), shape(own)[-1:]):
                    bias = other
        first = first.like(users(first.node)[0]) if bias else first
        return _match(history, first, weight, bias, width)
    return None
