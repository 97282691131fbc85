"""The rotation of pairs (a, b) to (a cos - b sin, b cos + a sin)  ->  ntcompile::rope

Three spellings, where `join` is a `cat` of halves or a `stack` of neighbours:

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)
    view_as_real(view_as_complex(x) * table)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from .._graph.algebra import Product, close, factorisations, is_product, scaled, terms
from .._graph.editing import Editor
from .._graph.nodes import argument, aten, calls, climb, dtype, operands, shape, users, value
from .._graph.sizes import assume_even_if_halved, equal, known
from .._graph.views import (
    Geometry,
    beneath,
    descend,
    is_conversion,
    is_reshape,
    is_widening,
    memory_order,
    same_values,
    source,
    uncast,
    view_chain,
    widened,
    with_rounding,
)
from .._ops import Rope
from .rule import Decline, Match, Rule, require, require_same_precision, require_supported


class _Pairs(NamedTuple):
    """Pairs that are the first `width` elements of each row of `whole`."""

    whole: Node
    width: Any
    interleaved: bool

    @property
    def shape(self) -> list[Any]:
        return [*shape(self.whole)[:-1], self.width]


def _pairs(first: Node, second: Node) -> _Pairs | None:
    """The tensor whose pairs these are. Addresses decide, so any way to slice it will do."""
    first, second = widened(first), widened(second)
    a, b = Geometry.of(first), Geometry.of(second)
    if not a.shape or not a.matches(b._replace(offset=a.offset)):
        return None
    half, gap = a.shape[-1], b.offset - a.offset
    interleaved = not known(gap == half * a.strides[-1])
    if interleaved and not known(2 * gap == a.strides[-1]):
        return None
    wanted = a._replace(strides=[*a.strides[:-1], gap if interleaved else a.strides[-1]])
    for whole in view_chain(first):
        sizes = shape(whole)
        wide_enough = len(sizes) == len(a.shape) and known(sizes[-1] >= 2 * half)
        rows = wanted._replace(shape=[*a.shape[:-1], *sizes[-1:]])
        if wide_enough and Geometry.of(whole).matches(rows):
            return _Pairs(widened(whole), 2 * half, interleaved)
    return None


def _joined(cat: Node) -> tuple[Node, Node, bool] | None:
    """The two tensors that `cat` joins, and whether it interleaves them."""
    parts, sizes = source(cat), shape(cat)
    if len(parts) != 2 or argument(cat, 1, "dim", 0) % len(sizes) != len(sizes) - 1:
        return None
    halves = shape(parts[0])[-2:-1] if known(sizes[-1] == 2) else shape(parts[0])[-1:]
    assume_even_if_halved(halves)
    if not equal(shape(parts[0]), shape(parts[1])):
        return None
    if known(sizes[-1] == 2):
        unstacked = [
            next((n for n in descend(part, is_reshape) if equal(shape(n), sizes[:-1])), None)
            for part in parts
        ]
        if unstacked[0] is not None and unstacked[1] is not None and len(sizes) > 1:
            return unstacked[0], unstacked[1], True
    return parts[0], parts[1], False


def _signed_products(node: Node) -> dict[int, list[tuple[Node, ...]]]:
    """The two products that `node` adds up, by their sign."""
    products: dict[int, list[tuple[Node, ...]]] = {1: [], -1: []}
    for sign, term in terms(node):
        for product in factorisations(term, depth=1):
            if len(product.above) == 2 and not product.below:
                signs, factors = zip(*map(_signed, product.above))
                total = sign * product.coefficient * signs[0] * signs[1]
                products[1 if total > 0 else -1].append(factors)
                break
    return products


def _signed(node: Node) -> tuple[int, Node]:
    factor, inner = scaled(node)
    return (-1, inner) if close(factor, -1) else (1, node)


def _flattened(joined: Node, sizes: list[Any]) -> Node:
    """The node that gives stacked pairs the shape `sizes` again, or `joined` if none does."""
    chain = climb(joined, lambda node: is_reshape(node) or is_conversion(node))
    return next((node for node in chain if equal(shape(node), sizes)), joined)


def _match(
    result: Node,
    pairs: _Pairs,
    tables: list[Node],
    interleaved_out: bool,
    split: Callable[..., list[Node]] | None = None,
) -> Match:
    root = with_rounding(result)
    rank = len(pairs.shape)

    def rewrite(edit: Editor) -> None:
        x = pairs.whole
        if not known(shape(x)[-1] == pairs.width):
            x = edit.call(aten.slice.Tensor, x, -1, 0, *edit.find_sizes([pairs.width]))
        cos, sin = split(edit) if split else tables
        call = Rope(
            inputs=[x],
            cos=cos,
            sin=sin,
            interleaved_in=pairs.interleaved,
            interleaved_out=interleaved_out,
            dtype=dtype(root),
            orders=[dim for dim in memory_order(value(root)) if dim < rank],
        )
        edit.replace(root, *edit.op(call))

    broadcasts = known(value(root).numel() == math.prod(pairs.shape))
    require(
        broadcasts and value(root).ndim <= rank + interleaved_out, "its tables are larger than x"
    )
    found = Match(root=root, inputs=[pairs.whole, *tables], rewrite=rewrite)
    require_supported(map(value, (root, pairs.whole, *([] if split else tables))))
    require_supported(map(value, (root, *tables)), floats=False)
    require_same_precision(found)
    return found


def _require_tables(tables: list[Node], x: list[Any], width: Any) -> list[Node]:
    fit = all(0 < len(shape(t)) <= len(x) and known(shape(t)[-1] == width) for t in tables)
    require(fit, "a table does not span the last dimension")
    return [widened(table) for table in tables]


def _is_whole(node: Node, pairs: _Pairs) -> bool:
    """Whether `node` is the tensor that holds exactly these pairs."""
    if same_values(node, pairs.whole):
        return equal(shape(node), pairs.shape)
    return Geometry.of(widened(node)).matches(Geometry.of(pairs.whole)._replace(shape=pairs.shape))


def _sums_over(node: Node) -> Iterator[Node]:
    product = climb(node, is_product)[-1]
    return (user for user in users(product) if calls(user, aten.add, aten.sub))


def _match_swapped(cat: Node, first: Node, second: Node, interleaved: bool) -> Match | None:
    (first_sign, b), (second_sign, a) = _signed(first), _signed(second)
    pairs = _pairs(a, b)
    if pairs is None or pairs.interleaved != interleaved or first_sign == second_sign:
        return None
    swapped = _flattened(cat, pairs.shape)
    for total in _sums_over(swapped):
        products = _signed_products(total)
        for sign, factors in ((sign, f) for sign, found in products.items() for f in found):
            sines = Product(1, factors).without(uncast(swapped))
            if sines is None:
                continue
            require(sign == second_sign, "it rotates the other way")
            for x, cos in (p for f in products[1] for p in itertools.permutations(f)):
                if _is_whole(x, pairs):
                    tables = _require_tables([cos, *sines.above], pairs.shape, pairs.width)
                    return _match(total, pairs, tables, interleaved)
    raise Decline("the swapped pairs are not used as in `x * cos + swapped * sin`")


def _match_joined(cat: Node, first: Node, second: Node, interleaved: bool) -> Match | None:
    difference, total = _signed_products(first), _signed_products(second)
    if sum(map(len, (*difference.values(), *total.values()))) != 4:
        return None

    def has(*factors: Node) -> bool:
        orders = (order for found in total[1] for order in itertools.permutations(found))
        return any(all(map(same_values, order, factors)) for order in orders)

    for plus, minus in itertools.product(difference[1], difference[-1]):
        for (a, cos), (b, sin) in itertools.product(*map(itertools.permutations, (plus, minus))):
            pairs = _pairs(a, b) if equal(shape(a), shape(first)) else None
            if pairs is not None and has(b, cos) and has(a, sin):
                tables = _require_tables([cos, sin], pairs.shape, shape(a)[-1])
                return _match(_flattened(cat, pairs.shape), pairs, tables, interleaved)
    raise Decline(
        "the joined sums are not `a * cos - b * sin` and `b * cos + a * sin` of one tensor"
    )


def match_join(cat: Node) -> Match | None:
    if not shape(cat) or not value(cat).is_floating_point() or not (joined := _joined(cat)):
        return None
    return _match_joined(cat, *joined) or _match_swapped(cat, *joined)


def match_complex(real: Node) -> Match | None:
    product = beneath(source(real), is_widening)
    if not calls(product, aten.mul):
        return None
    for numbers, table in itertools.permutations(operands(product), 2):
        if not calls(numbers, aten.view_as_complex) or not equal(shape(numbers), shape(product)):
            continue
        assume_even_if_halved(shape(numbers)[-1:])
        sizes = [*shape(numbers)[:-1], 2 * shape(numbers)[-1]] if shape(numbers) else []
        rows = descend(source(numbers), lambda node: is_reshape(node) or is_widening(node))
        x = next((node for node in rows if equal(shape(node), sizes)), None)
        if x is None or not isinstance(table, Node) or dtype(table) != dtype(product):
            continue
        _require_tables([table], sizes, shape(numbers)[-1])

        def split(edit: Editor, table: Any = table) -> list[Node]:
            parts = edit.call(aten.view_as_real.default, table)
            return [edit.call(aten.select.int, parts, -1, index) for index in (0, 1)]

        pairs = _Pairs(widened(x), sizes[-1], interleaved=True)
        return _match(_flattened(real, sizes), pairs, [table], True, split)
    return None


RULES = [
    Rule("rope", (aten.cat,), match_join, slower_in_training=True),
    Rule("rope", (aten.view_as_real,), match_complex, slower_in_training=True),
]
