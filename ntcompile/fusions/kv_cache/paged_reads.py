"""attention(q, k_pool[table], v_pool[table])  ->  attention(q, k_pool, v_pool, page_table=table)

The pages may have any size and any layout. A table of single slots is one of pages of size one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fusions.kv_cache.slots import Indexing
from ntcompile.fx.checks import require_no_gradients
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import SYMBOLIC, Digit, Layout, generic_shape, is_move, moved_from
from ntcompile.fx.nodes import argument, aten, calls, shape, value
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal, hint, known, unify
from ntcompile.ops import Attention
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.base import strides_in_order

# The stride between two entries of the table. No stride within a page comes near it.
_ENTRY = SYMBOLIC**2
_SCATTERED = "its keys or values are not whole pages in the table's order"


@dataclasses.dataclass
class _Read:
    """`page` is the `[heads, page size, size]` that the attention reads of each page of `pool`."""

    pool: Node
    indexing: Indexing
    page: Layout
    # The table's rows and columns. A single row serves the whole batch.
    sizes: list[Any]

    def pages(self, edit: Editor) -> Node:
        dims = self.indexing.dims
        order = [*dims, *(dim for dim in range(value(self.pool).ndim) if dim not in dims)]
        pool = edit.permute(self.pool, order)
        sizes = [math.prod(self.indexing.sizes), *shape(pool)[len(dims) :]]
        stack = edit.reshape(pool, sizes)
        return dataclasses.replace(self.page, base=stack).view(edit, stacked=True)


def _gather_and_moves(node: Node) -> tuple[Node, list[Node]] | None:
    moves: list[Node] = []
    while is_move(node):
        moves.insert(0, node)
        node = moved_from(node)
    return (node, moves) if calls(node, aten.index.Tensor) else None


def _as_gathered(gather: Node, indexing: Indexing) -> Layout:
    """The gather's result, with the entries of the table set apart by their strides."""
    table = indexing.result_dims
    page = [size for dim, size in enumerate(shape(gather)) if dim not in table]
    within: list[Any] = [hint(size) for size in page]
    require(None not in within and unify(page, within), "the size of its pages is dynamic")
    sizes = generic_shape(gather)
    entries = [sizes[dim] for dim in table]
    strides = strides_in_order(within, range(len(within)))
    strides[table.start : table.start] = [
        _ENTRY * math.prod(entries[dim + 1 :]) for dim in range(len(entries))
    ]
    digits = (() if size == 1 else (Digit(size, step),) for size, step in zip(sizes, strides))
    return Layout(gather, sizes, tuple(digits))


def _moved(layout: Layout, move: Node) -> Layout:
    """Unlike `Layout.moved`, it can cut the keys off at a dynamic length."""
    if calls(move, aten.slice) and not argument(move, 2) and argument(move, 4, "step", 1) == 1:
        dim, sizes = argument(move, 1, "dim", 0), generic_shape(move)
        return layout if sizes == layout.shape else layout.sliced(dim, 0, sizes[dim])
    return layout.moved(move)


def _read(gather: Node, moves: list[Node], batch: Any) -> _Read:
    indexing = Indexing.of(gather)
    layout = _as_gathered(gather, indexing)
    for move in moves:
        layout = _moved(layout, move)
    rows, heads, keys, elements = layout.dims
    places = keys[1:] if keys and keys[0].stride == _ENTRY else keys
    within = (heads, places, elements)
    is_whole = all(len(d) < 2 and all(0 < step < _ENTRY for _, step in d) for d in within)
    require(is_whole and layout.offset < _ENTRY, _SCATTERED)

    sizes = [1, math.prod(indexing.shape)]
    if any(stride for _, stride in rows):
        entries = math.prod(generic_shape(gather)[dim] for dim in indexing.result_dims)
        columns, left_over = divmod(entries, layout.shape[0])
        by_row = not left_over and rows == (Digit(layout.shape[0], columns * _ENTRY),)
        require(by_row, "its table has no row for each row of the batch")
        sizes = [batch, sizes[1] // batch]
    page_shape = tuple(digits[0].size if digits else 1 for digits in within)
    return _Read(
        first_input(gather), indexing, Layout(None, page_shape, within, layout.offset), sizes
    )


@rule("paged_attention", Stage.FUSION, Attention, FusedAttention)
def match(node: Node) -> Match | None:
    call = call_at(node)
    found = _gather_and_moves(call.key), _gather_and_moves(call.value)
    if not (found[0] and found[1]):
        return None
    require_no_gradients(node)
    require(not call.dropout, "its attention has dropout")
    batch, keys = shape(call.query)[0], shape(call.key)[2]
    key, values = _read(*found[0], batch), _read(*found[1], batch)
    is_shared = key.indexing.is_same_as(values.indexing) and equal(key.sizes, values.sizes)
    require(is_shared, "the keys and the values may have different page tables")
    require(key.page.shape[1] == values.page.shape[1], "the two pools have different page sizes")

    def rewrite(edit: Editor) -> None:
        table = edit.reshape(key.indexing.flat(edit, node), key.sizes)
        table = edit.expand(table, [batch, key.sizes[1]])
        mask = call.mask
        if mask is None and not known(keys == key.sizes[1] * key.page.shape[1]):
            mask = edit.full([1], True, torch.bool, beside=table)
        if mask is not None:
            mask = edit.expand(mask, [*shape(mask)[:-1], keys])
        pools = {"key": key.pages(edit), "value": values.pages(edit)}
        edit.update(node, **pools, page_table=table, mask=mask)

    return Match(root=node, rewrite=rewrite)
