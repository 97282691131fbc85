"""Shifts, masks and joins of stored integers  ->  the fields that they read

However the bits are taken apart, the steps are run on every value that a byte can have, and the
results are compared with those of each possible field.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import (
    Digit,
    Layout,
    gathers_matrices,
    generic_shape,
    is_move,
    moved_from,
    static_shape,
)
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_pure, is_tensor, value
from ntcompile.fx.rule import Decline, require
from ntcompile.fx.search import first_input
from ntcompile.fx.views import is_cast
from ntcompile.ops.gemm.integers import Integers
from ntcompile.ops.gemm.quantised import Quantised
from ntcompile.ops.gemm.scales import Rescaled

WORD_DTYPES = (torch.int8, torch.uint8, torch.int32)

# With a constant, each bit of their result depends on at most one bit of the word.
_BITWISE = (
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.__and__, aten.__or__, aten.__xor__),
    *(aten.bitwise_left_shift, aten.bitwise_right_shift, aten.__lshift__, aten.__rshift__),
)
_ARITHMETIC = (
    *(aten.add, aten.sub, aten.mul, aten.div, aten.floor_divide, aten.remainder, aten.fmod),
    *(aten.where, aten.gt, aten.ge, aten.lt, aten.le, aten.eq, aten.ne),
)
_LOOKUPS = (aten.index, aten.embedding, aten.gather, aten.take, aten.index_select)
_MAX_CONSTANTS = 32
_UNLIKE = "its codes are not put together from equal parts of one stored tensor"


class Codes(NamedTuple):
    """Each element is `table[word, field]`, for the places that the two layouts give."""

    words: Layout
    fields: Layout
    # A row for each of the `_samples`.
    table: Tensor

    def map(self, move: Any) -> Codes:
        return Codes(move(self.words), move(self.fields), self.table)


class _Constants(NamedTuple):
    fields: Layout
    table: Tensor

    def map(self, move: Any) -> _Constants:
        return _Constants(move(self.fields), self.table)


def _samples(word: torch.dtype) -> Tensor:
    """Every value of each byte, with the others zero."""
    places = 8 * torch.arange(word.itemsize, device="cpu")
    return (torch.arange(256, device="cpu") << places[:, None]).to(word).reshape(-1, 1)


def _is_literal(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "get_attr"
    return is_pure(node) and all(map(_is_literal, node.all_input_nodes))


def _evaluated(node: Node) -> Any:
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module).cpu()
    args, kwargs = map_arg((node.args, node.kwargs), _evaluated)
    kwargs = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _read(node: Node, seen: dict[Node, Any]) -> Any:
    if node not in seen:
        seen[node] = _read_anew(node, seen)
    return seen[node]


def _read_anew(node: Node, seen: dict[Node, Any]) -> Codes | _Constants:
    require(is_tensor(node), "the weight's sizes are dynamic")
    sizes = generic_shape(node)
    if moves_weights(node):
        return _read(moved_from(node), seen).map(lambda layout: layout.moved(node))
    one_field = Layout.whole(None, ()).repeated(sizes)
    if calls(node, aten.full):
        filling = torch.full((1, 1), argument(node, 1), dtype=dtype(node), device="cpu")
        return _Constants(one_field, filling)
    if math.prod(sizes) <= _MAX_CONSTANTS and node.op != "placeholder" and _is_literal(node):
        return _Constants(Layout.whole(None, sizes), _evaluated(node).reshape(1, -1))
    if is_stored(node):
        require(dtype(node) in WORD_DTYPES, f"its codes are stored as {dtype(node)}")
        return Codes(
            Layout.whole(_first_alike(node), static_shape(node)), one_field, _samples(dtype(node))
        )
    if calls(node, aten.cat):
        parts = [_read(part, seen) for part in first_input(node)]
        return _joined(parts, argument(node, 1, "dim", 0), dtype(node), interleaved=False)
    if calls(node, aten.slice_scatter):
        return _assigned(node, seen)
    require(not calls(node, *_LOOKUPS), "its values are looked up in a table")
    is_known = is_cast(node) or calls(node, *_BITWISE, *_ARITHMETIC)
    require(is_known, f"its codes pass through {getattr(node.target, 'overloadpacket', 'a call')}")
    inputs = {each: _read(each, seen) for each in node.all_input_nodes}
    return _computed(node, {k: v.map(lambda l: l.repeated(sizes)) for k, v in inputs.items()})  # noqa: E741


def moves_weights(node: Node) -> bool:
    return is_move(node) or gathers_matrices(node)


def is_stored(node: Node) -> bool:
    """Whether `node` is a tensor that the graph is given, or that with its bits as another type."""
    if calls(node, aten.view.dtype):
        return is_stored(first_input(node))
    return node.op in ("placeholder", "get_attr")


def _first_alike(stored: Node) -> Node:
    """A program may view its words as another type once for each field."""
    if not calls(stored, aten.view.dtype):
        return stored
    views = first_input(stored).users
    return min(n for n in views if calls(n, aten.view.dtype) and dtype(n) == dtype(stored))


def _read_one_byte(tables: Tensor) -> bool:
    """Whether each field of these stacked tables changes with just one byte of the word."""
    changes = (tables != tables[:, :1]).any(0).unflatten(0, (-1, 256)).any(1)
    return bool(changes.sum(0).max() <= 1)


def _computed(node: Node, inputs: dict[Node, Any]) -> Codes | _Constants:
    codes = [part for part in inputs.values() if isinstance(part, Codes)]
    is_one = all(part.words == codes[0].words for part in codes)
    require(is_one, "its shifts or masks are inputs of the graph, which may hold any values")
    varying = [part.fields for part in inputs.values() if part.table.shape[1] > 1]
    require(all(fields == varying[0] for fields in varying), _UNLIKE)
    is_bitwise = calls(node, *_BITWISE) or (is_cast(node) and dtype(node) in WORD_DTYPES)
    if codes and not (is_bitwise and len(codes) == 1 and inputs[first_input(node)] is codes[0]):
        # The samples cover a function of several bytes only if it treats each bit by itself.
        tables = torch.stack(torch.broadcast_tensors(*(part.table.double() for part in codes)))
        require(_read_one_byte(tables), "its codes have more than 8 bits")

    def table(operand: Node) -> Tensor:  # A tensor of no dimensions is promoted like a number.
        found = inputs[operand].table
        return found if value(operand).ndim else found.reshape(())

    result = node.target(*map_arg(node.args, table), **node.kwargs)  # type: ignore[operator]
    fields = varying[0] if varying else next(iter(inputs.values())).fields
    return Codes(codes[0].words, fields, result) if codes else _Constants(fields, result)


def _joined(parts: list[Any], dim: int, target: torch.dtype, interleaved: bool) -> Codes:
    first = parts[0]
    alike = all(isinstance(part, Codes) and part[:2] == first[:2] for part in parts)
    require(alike, _UNLIKE)

    def with_digit(layout: Layout, stride: int) -> Layout:
        new, old = (Digit(len(parts), stride),), layout.whole_digits(dim)
        return layout.with_dim(dim, old + new if interleaved else new + old)

    table = torch.cat([part.table.to(target) for part in parts], 1)
    return Codes(with_digit(first.words, 0), with_digit(first.fields, first.table.shape[1]), table)


def _assigned(last: Node, seen: dict[Node, Any]) -> Codes:
    """`codes[:, 0::2] = low; codes[:, 1::2] = high`, or the same with halves"""
    dim, node = argument(last, 2, "dim", 0), last
    parts: dict[range, Codes] = {}
    size = generic_shape(last)[dim]
    while sum(map(len, parts)) < size:
        require(calls(node, aten.slice_scatter) and argument(node, 2, "dim", 0) == dim, _UNLIKE)
        bounds = argument(node, 3, "start"), argument(node, 4, "end"), argument(node, 5, "step")
        require(not any(isinstance(bound, Node) for bound in bounds), _UNLIKE)
        part = argument(node, 1)
        codes = _read(argument(part, 1) if calls(part, aten.copy) else part, seen)
        places = range(size)[slice(*bounds)]
        require(places and places not in parts, _UNLIKE)
        parts[places] = codes.map(lambda layout, part=part: layout.repeated(generic_shape(part)))
        node = first_input(node)
    count, order = len(parts), sorted(parts, key=lambda places: places.start)
    interleaved = order == [range(start, size, count) for start in range(count)]
    require(interleaved or list(itertools.chain(*order)) == list(range(size)), _UNLIKE)
    return _joined([parts[places] for places in order], dim, dtype(last), interleaved)


def read_codes(node: Node) -> Codes:
    codes = _read(node, {})
    require(isinstance(codes, Codes), "its codes are constants")
    return codes


def value_range(node: Node) -> tuple[int, int]:
    """The least and the largest value that a tensor of integers can hold."""
    with contextlib.suppress(Decline):
        if _read_one_byte((table := _read(node, {}).table)[None]):
            return int(table.min()), int(table.max())
    return torch.iinfo(dtype(node)).min, torch.iinfo(dtype(node)).max


def _field(samples: Tensor, results: Tensor) -> tuple[int, tuple[int, bool, float]]:
    """The shift of the field that gives `results`, and its bits, its sign and what is added."""
    for bits, signed in itertools.product((4, 8), (False, True)):
        for shift in range(0, 8 * samples.itemsize, bits):
            field = Integers(samples, bits, signed, (shift,)).reference()[:, 0]
            if len(biases := (results.double() - field).unique()) == 1:
                return shift, (bits, signed, float(biases))
    raise Decline("its codes are not fields of 4 or 8 bits")


def as_weight(codes: Codes, edit: Editor) -> Quantised:
    """The last two dimensions of `codes` are N and K."""
    along_k = "its codes are packed along the outputs, and not along the sum"
    require(not any(d.stride for digits in codes.fields.dims[:-1] for d in digits), along_k)
    codes.words.whole_digits(-1)
    words, count, column_stride = codes.words.without_repeats(-1)
    fields = codes.fields.indices(-1) + codes.fields.offset
    require(count in (1, 2, 4, 8), _UNLIKE)
    by_word = fields.view(-1, count, column_stride)
    require((by_word == by_word[:1, :, :1]).all(), _UNLIKE)
    samples = _samples(dtype(words.base))
    shifts, kinds = zip(*(_field(samples, codes.table[:, i]) for i in by_word[0, :, 0]))
    require(len(set(kinds)) == 1, "the codes of one word differ in their sign or their offset")
    bits, signed, bias = kinds[0]
    require(count * bits <= 8 * samples.itemsize, _UNLIKE)
    weight = Integers(words.view(edit), bits, signed, shifts, column_stride)
    return Rescaled(weight, "add", bias) if bias else weight
