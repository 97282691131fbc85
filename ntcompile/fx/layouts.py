"""Which element of an earlier tensor each element is, through copies as well as views.

Strides cannot say that a scale is repeated for each 128 columns. So an index along a dimension is
read as digits, and each digit has a stride. A symbol in a size stands as a large prime, which no
other size divides or equals by chance.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.matmuls import since_last_matmul
from ntcompile.fx.nodes import argument, aten, calls, is_index, shape, slice_of, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import static
from ntcompile.fx.views import is_reshape, is_view
from ntcompile.ops.base import strides_in_order

# A size of at least this has a symbol in it.
SYMBOLIC = 2**40

_SCATTERED = "its elements are moved in a way that strides cannot follow"


class Digit(NamedTuple):
    size: int
    stride: int


Digits = tuple[Digit, ...]


def _size(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def _merged(digits: Iterable[Digit]) -> Digits:
    result: list[Digit] = []
    for size, stride in (digit for digit in digits if digit.size > 1):
        if result and result[-1].stride == size * stride:
            size *= result.pop().size
        result.append(Digit(size, stride))
    return tuple(result)


def _number(size: Any) -> int:
    number = static(size)
    require(number is not None, "the weight's sizes are dynamic")
    return number or 0


def static_shape(node: Node) -> tuple[int, ...]:
    return tuple(map(_number, shape(node)))


@functools.cache
def _prime_for(factor: str) -> int:
    return int(sympy.nextprime(SYMBOLIC + (zlib.crc32(factor.encode()) << 8)))


def generic_shape(node: Node) -> tuple[int, ...]:
    def generic(size: Any) -> int:
        powers = sympy.Mul.make_args(as_sympy(size)) if static(size) is None else [static(size)]
        pairs = (sympy.sympify(power).as_base_exp() for power in powers)
        return math.prod(
            (int(b) if b.is_number else _prime_for(str(b))) ** int(e) for b, e in pairs
        )

    return tuple(map(generic, shape(node)))


class Gather(NamedTuple):
    """`stack[ids]`. A layout reads it as if the stack had a matrix for each id."""

    ids: Node
    digits: Digits


def is_gather(node: Any) -> bool:
    indices = argument(node, 1) if calls(node, aten.index.Tensor) else []
    return len(indices) == 1 and indices[0] is not None and is_index(indices[0])


def gathers_matrices(node: Any) -> bool:
    """A gather of less than matrices is a lookup in a table."""
    return is_gather(node) and value(first_input(node)).ndim > 2


def gather_before(node: Node) -> Node | None:
    """The nearest gather of matrices that `node` is computed from."""
    return next(filter(gathers_matrices, since_last_matmul(node)), None)


def is_move(node: Any) -> bool:
    """Whether each element of `node` is one of its source, in a way that a `Layout` follows."""
    if calls(node, operator.getitem):
        return is_view(node)
    return is_reshape(node) or calls(
        node, aten.permute, aten.expand, aten.slice, aten.select, aten.repeat
    )


@dataclass(frozen=True)
class Layout:
    """Strides count the elements of `base` in row-major order. Digits come outermost first.

    A dimension may end before its digits do.
    """

    base: Any
    shape: tuple[int, ...]
    dims: tuple[Digits, ...]
    offset: int = 0
    gather: Gather | None = None

    @classmethod
    def whole(cls, base: Any, sizes: Sequence[int]) -> Layout:
        strides = strides_in_order(sizes, range(len(sizes)))
        return cls(base, tuple(sizes), tuple(_merged([Digit(*d)]) for d in zip(sizes, strides)))

    def with_dim(self, dim: int, digits: Iterable[Digit], size: int | None = None) -> Layout:
        dims, sizes = list(self.dims), list(self.shape)
        dims[dim] = _merged(digits)
        sizes[dim] = _size(dims[dim]) if size is None else size
        return replace(self, shape=tuple(sizes), dims=tuple(dims))

    def whole_digits(self, dim: int) -> Digits:
        require(_size(self.dims[dim]) == self.shape[dim], _SCATTERED)
        return self.dims[dim]

    def reshaped(self, sizes: Sequence[int]) -> Layout:
        spanning = [dim for dim, size in enumerate(self.shape) if size > 1]
        if [self.shape[dim] for dim in spanning] == [size for size in sizes if size > 1]:
            dims = [self.dims[spanning.pop(0)] if size > 1 else () for size in sizes]
            return replace(self, shape=tuple(sizes), dims=tuple(dims))
        left = list(_merged(digit for dim in spanning for digit in self.whole_digits(dim)))
        dims = []
        for size in sizes:
            digits: list[Digit] = []
            while (wanted := size // _size(digits)) > 1:
                have, stride = left.pop(0)
                require(wanted % have == 0 or have % wanted == 0, _SCATTERED)
                if have > wanted:
                    left.insert(0, Digit(have // wanted, stride))
                    have, stride = wanted, stride * have // wanted
                digits.append(Digit(have, stride))
            dims.append(tuple(digits))
        return replace(self, shape=tuple(sizes), dims=tuple(dims))

    def permuted(self, order: Sequence[int]) -> Layout:
        sizes, dims = (tuple(items[dim] for dim in order) for items in (self.shape, self.dims))
        return replace(self, shape=sizes, dims=dims)  # type: ignore[arg-type]

    def repeated(self, sizes: Sequence[int]) -> Layout:
        """Broadcast or tiled to `sizes`."""
        layout = self.reshaped((1,) * (len(sizes) - len(self.shape)) + self.shape)
        for dim, (old, new) in enumerate(zip(layout.shape, sizes)):
            if old != new:
                layout = layout.with_dim(dim, [Digit(new // old, 0), *layout.whole_digits(dim)])
        return layout

    def sliced(self, dim: int, start: int, count: int, step: int = 1) -> Layout:
        (_, stride), *inner = self.dims[dim] or [Digit(1, 0)]
        block = _size(inner)
        require(start % block == 0 and (step == 1 or block == 1), _SCATTERED)
        outer = Digit(-(-count // block), stride * step)
        moved = replace(self, offset=self.offset + start // block * stride)
        return moved.with_dim(dim, [outer, *inner] if count > 1 else [], count)

    def moved(self, node: Node) -> Layout:
        """The layout of `node`, a move of the tensor that has this one."""
        sizes = generic_shape(node)
        if is_gather(node):
            return self._gathered(argument(node, 1)[0]).reshaped(sizes)
        if is_reshape(node):
            return self.reshaped(sizes)
        if calls(node, aten.permute):
            return self.permuted(argument(node, 1))
        if calls(node, aten.expand, aten.repeat):
            return self.repeated(sizes)
        dim, start, step = _part_taken(node)
        _number(shape(moved_from(node))[dim])
        count = sizes[dim] if len(sizes) == len(self.shape) else 1
        start = slice(start, None).indices(self.shape[dim])[0]
        return self.sliced(dim, start, count, step).reshaped(sizes)

    def _gathered(self, ids: Node) -> Layout:
        require(self.gather is None and len(self.whole_digits(0)) < 2, _SCATTERED)
        count, stride = math.prod(generic_shape(ids)), self.dims[0][0].stride if self.dims[0] else 0
        gather = Gather(ids, self.dims[0])
        return replace(self.with_dim(0, [Digit(count, stride)]), gather=gather)

    def as_stack(self) -> Layout:
        """The stack that was gathered from, given a layout with a matrix for each id."""
        if self.gather is None:
            require(not any(stride for _, stride in self.dims[0]), "an operand is not the experts'")
            return self.with_dim(0, [])
        stack = replace(self.with_dim(0, self.gather.digits), gather=None)
        require(stack._gathered(self.gather.ids).dims[0] == self.dims[0], _SCATTERED)
        return stack

    def indices(self, dim: int) -> torch.Tensor:
        """What each place along `dim` adds to an element's index in `base`."""
        total = torch.zeros(1, dtype=torch.int64, device="cpu")
        for size, stride in self.dims[dim]:
            total = (total[:, None] + torch.arange(size, device="cpu") * stride).flatten()
        return total[: self.shape[dim]]

    def without_repeats(self, dim: int) -> tuple[Layout, int, int]:
        """Each element along `dim` once, how often it was there, and how far apart."""
        digits = self.dims[dim]
        place = next((i for i, digit in enumerate(digits) if digit.stride == 0), None)
        if place is None:
            return self, 1, 1
        rest = self.with_dim(dim, digits[:place] + digits[place + 1 :])
        return rest, digits[place].size, _size(digits[place + 1 :])

    def view(self, edit: Editor, stacked: bool = False) -> Node:
        """The same elements as a view of `base`, or of each tensor in a `stacked` one."""
        require(self.gather is None, "its values are looked up in a table")
        require(all(len(d) < 2 and all(s for _, s in d) for d in self.dims), _SCATTERED)
        stack = [edit.size(self.base, 0)] if stacked else []
        strides = {dim: digits[0].stride for dim, digits in enumerate(self.dims) if digits}
        order = sorted(strides, key=strides.__getitem__, reverse=True)
        total = math.prod(map(_number, shape(self.base)[stacked:]))
        pitches = [total, *(strides[dim] for dim in order), 1]
        require(all(a % b == 0 for a, b in itertools.pairwise(pitches)), _SCATTERED)
        grid = [a // b for a, b in itertools.pairwise(pitches)]
        counts = [*(self.shape[dim] for dim in order), 1]
        node = edit.reshape(self.base, stack + (grid if grid[-1] > 1 else grid[:-1]))
        for dim, (size, count, pitch) in enumerate(zip(grid, counts, pitches[1:]), len(stack)):
            start = self.offset // pitch % size
            require(start + count <= size, _SCATTERED)
            if count < size:
                node = edit.call(aten.slice.Tensor, node, dim, start, start + count)
        order += [dim for dim in range(len(self.shape)) if dim not in strides]
        node = edit.reshape(node, stack + [self.shape[dim] for dim in order])
        places = [order.index(dim) + stacked for dim in range(len(order))]
        return edit.permute(node, [0] * stacked + places)


def moved_from(node: Node) -> Node:
    """The tensor that a move takes its elements from."""
    source = first_input(node)
    return first_input(source) if calls(node, operator.getitem) else source


def _part_taken(node: Node) -> tuple[int, int, int]:
    """The dimension, the start and the step of a slice, a selection or a part of a split."""
    if not calls(node, operator.getitem):
        dim, start, step = slice_of(node)
        return dim, _number(start), _number(step)
    split, index = first_input(node), argument(node, 1)
    if calls(split, aten.unbind):
        return argument(split, 1, "dim", 0), index, 1
    dim = argument(split, 2, "dim", 0)
    return dim, sum(_number(part.shape[dim]) for part in value(split)[:index]), 1
