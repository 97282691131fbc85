"""The rotation of pairs (a, b) to (a cos - b sin, b cos + a sin)  ->  ntcompile::rope

Three spellings, where `join` makes halves or neighbours. The first two may turn the other way.

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)
    view_as_real(view_as_complex(x) * table)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.algebra import Factors, close, factorisations, is_mul, scaled, terms
from ntcompile.fx.checks import require_same_precision, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, memory_order, same_values, view_chain
from ntcompile.fx.nodes import argument, aten, calls, dtype, operands, shape, value
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.search import first_input, follow_single_user, skip_while, users, walk_while
from ntcompile.fx.sizes import assume_even_if_halved, equal, hint, known
from ntcompile.fx.views import is_exact, is_transparent, is_widening, uncast, widened, with_rounding
from ntcompile.ops import Rope
from ntcompile.ops.rope import MAX_WIDTH
from ntcompile.patterns.joins import Join, as_join

# The factors of the products that a sum adds (1) and subtracts (-1).
_SignedMuls = dict[int, list[tuple[Node, ...]]]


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


def _added_pairs(total: Node) -> Iterator[tuple[Any, tuple[Node, ...]]]:
    """The coefficient and the two factors of each product that `total` adds up."""
    total, signed = uncast(total), terms(total)
    if calls(total, aten.addcmul) and total.kwargs.get("value", 1) in (1, -1):
        signed = [(1, first_input(total))]
        yield total.kwargs.get("value", 1), (argument(total, 1), argument(total, 2))
    for sign, term in signed:
        pairs = (p for p in factorisations(term, depth=1) if len(p.above) == 2 and not p.below)
        if mul := next(pairs, None):
            yield sign * mul.coefficient, mul.above


def _signed_muls(node: Node) -> _SignedMuls:
    muls: _SignedMuls = {1: [], -1: []}
    for coefficient, pair in _added_pairs(node):
        signs, factors = zip(*map(_signed, pair))
        muls[1 if coefficient * signs[0] * signs[1] > 0 else -1].append(factors)
    return muls


def _signed(node: Node) -> tuple[int, Node]:
    factor, inner = scaled(node)
    return (-1, inner) if close(factor, -1) else (1, node)


def _flattened(joined: Node, sizes: list[Any]) -> Node:
    """The node that gives stacked pairs the shape `sizes` again, or `joined` if none does."""
    chain = follow_single_user(joined, is_transparent)
    return next((node for node in chain if equal(shape(node), sizes)), joined)


def _real_and_imaginary(edit: Editor, table: Node) -> list[Node]:
    parts = edit.call(aten.view_as_real.default, table)
    return [edit.call(aten.select.int, parts, -1, index) for index in (0, 1)]


def _match(
    result: Node,
    pairs: _Pairs,
    tables: list[Node],
    join: Join | None = None,
    backwards: bool = False,
) -> Match:
    """With no `join`, the product is complex, and so is its one table."""
    interleaved_out = join is None or join.interleaved
    root = with_rounding(result)
    rank = len(pairs.shape)

    def rewrite(edit: Editor) -> None:
        x = pairs.whole
        if not known(shape(x)[-1] == pairs.width):
            x = edit.call(aten.slice.Tensor, x, -1, 0, *edit.find_sizes([pairs.width]))
        cos, sin = tables if join else _real_and_imaginary(edit, *tables)
        call = Rope(
            inputs=[x],
            cos=cos,
            sin=edit.call(aten.neg.default, sin) if backwards else sin,
            interleaved_in=pairs.interleaved,
            interleaved_out=interleaved_out,
            dtype=dtype(root),
            orders=[dim for dim in memory_order(value(root)) if dim < rank],
        )
        edit.replace(root, *edit.op(call))

    require((hint(pairs.width) or 0) <= MAX_WIDTH, f"a row has more than {MAX_WIDTH} elements")
    broadcasts = known(value(root).numel() == math.prod(pairs.shape))
    require(
        broadcasts and value(root).ndim <= rank + interleaved_out, "its tables are larger than x"
    )
    found = Match(
        root=root, inputs=[pairs.whole, *tables, join and join.overwritten], rewrite=rewrite
    )
    require_supported(root, pairs.whole, *(tables if join else []))
    require_supported(root, *tables, floats=False)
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
    mul = follow_single_user(node, is_mul)[-1]
    return (user for user in users(mul) if calls(user, aten.add, aten.sub, aten.addcmul))


def _match_swapped(join: Join) -> Match | None:
    (first_sign, b), (second_sign, a) = _signed(join.first), _signed(join.second)
    pairs = _pairs(a, b)
    if pairs is None or pairs.interleaved != join.interleaved or first_sign == second_sign:
        return None
    swapped = _flattened(join.node, pairs.shape)
    for total in _sums_over(swapped):
        signed = [(sign, f) for sign, found in _signed_muls(total).items() for f in found]
        for (sign, factors), (other_sign, others) in itertools.permutations(signed, 2):
            sines = Factors(1, factors).without(uncast(swapped))
            if sines is None or other_sign < 0:
                continue
            for x, cos in itertools.permutations(others):
                if _is_whole(x, pairs):
                    tables = _require_tables([cos, *sines.above], pairs.shape, pairs.width)
                    return _match(total, pairs, tables, join, backwards=sign != second_sign)
    raise Decline("the swapped pairs are not used as in `x * cos + swapped * sin`")


def _rotations(
    difference: _SignedMuls, total: _SignedMuls
) -> Iterator[tuple[Node, Node, list[Node]]]:
    """Each `a`, `b` and tables that make these `a * cos - b * sin` and `b * cos + a * sin`."""

    def is_mul_of(found: tuple[Node, ...], *factors: Node) -> bool:
        return any(all(map(same_values, order, factors)) for order in itertools.permutations(found))

    added = itertools.permutations(total[1], 2)
    for plus, minus, (first, second) in itertools.product(difference[1], difference[-1], added):
        for (a, cos), (b, sin) in itertools.product(*map(itertools.permutations, (plus, minus))):
            if is_mul_of(first, b, cos) and is_mul_of(second, a, sin):
                yield a, b, [cos, sin]


def _match_joined(join: Join) -> Match | None:
    sums = _signed_muls(join.first), _signed_muls(join.second)
    if sum(len(found) for muls in sums for found in muls.values()) != 4:
        return None
    for backwards in (False, True):  # Turning backwards, the second sum is the difference.
        for a, b, tables in _rotations(*(sums[::-1] if backwards else sums)):
            pairs = _pairs(b, a) if backwards else _pairs(a, b)
            if pairs and equal(shape(a), shape(join.second if backwards else join.first)):
                tables = _require_tables(tables, pairs.shape, shape(a)[-1])
                return _match(_flattened(join.node, pairs.shape), pairs, tables, join, backwards)
    raise Decline(
        "the joined sums are not `a * cos - b * sin` and `b * cos + a * sin` of one tensor"
    )


@rule("rope", Stage.PATTERN, aten.cat, aten.slice_scatter)
def match_join(node: Node) -> Match | None:
    join = as_join(node)
    return join and (_match_joined(join) or _match_swapped(join))


@rule("rope", Stage.PATTERN, aten.view_as_real)
def match_complex(real: Node) -> Match | None:
    mul = skip_while(first_input(real), is_widening)
    if not calls(mul, aten.mul):
        return None
    for numbers, table in itertools.permutations(operands(mul), 2):
        if not calls(numbers, aten.view_as_complex) or not equal(shape(numbers), shape(mul)):
            continue
        assume_even_if_halved(shape(numbers)[-1:])
        sizes = [*shape(numbers)[:-1], 2 * shape(numbers)[-1]] if shape(numbers) else []
        rows = walk_while(first_input(numbers), is_exact)
        x = next((node for node in rows if equal(shape(node), sizes)), None)
        if x is None or not isinstance(table, Node) or dtype(table) != dtype(mul):
            continue
        _require_tables([table], sizes, shape(numbers)[-1])
        # Eager saves a copy of x for that, which would become a read of x itself.
        require(len(users(numbers)) == len(numbers.users), "its complex table needs a gradient")
        pairs = _Pairs(widened(x), sizes[-1], interleaved=True)
        return _match(_flattened(real, sizes), pairs, [table])
    return None
