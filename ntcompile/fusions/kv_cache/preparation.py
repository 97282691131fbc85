"""The norms and the rotation that the queries and the new tokens come from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, is_dense, same_values, view_chain
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_last_dim, shape, value
from ntcompile.fx.our_ops import producer
from ntcompile.fx.search import first_input, skip_while, users, walk_while
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import is_reshape
from ntcompile.ops import Norm, Normalize, Rope
from ntcompile.ops.attention.fused import JointNorm

_OPERANDS = ("query", "new_key", "new_value")
_NORMS = ("query_norm", "key_norm", "value_norm")


def _moves_rows(node: Node) -> bool:
    if not (is_reshape(node) or calls(node, aten.permute)) or not shape(node):
        return False
    stays_last = not calls(node, aten.permute) or is_last_dim(node, argument(node, 1)[-1])
    return stays_last and equal(shape(node)[-1:], shape(first_input(node))[-1:])


@dataclasses.dataclass
class Heads:
    """A tensor with a head in each row, and the way from it to [batch, heads, tokens, size]."""

    node: Node
    arrange: Callable[[Editor, Node], Node] = lambda _, rows: rows
    # How many uses the node has in what is taken in. With none, nothing before it is.
    uses: int = 1

    def before_views(self) -> Heads | None:
        """The node that computes these rows, if nothing else uses them."""
        *views, source = chain = list(walk_while(self.node, _moves_rows))
        if [len(users(node)) for node in chain] != [self.uses] + [1] * len(views):
            return None

        def arrange(edit: Editor, rows: Node) -> Node:
            for view in reversed(views):
                if calls(view, aten.permute):
                    rows = edit.call(aten.permute.default, rows, argument(view, 1))
                elif not equal(shape(view)[:-1], shape(rows)[:-1]):
                    sizes = edit.find_sizes([*shape(view)[:-1], shape(rows)[-1]])
                    rows = edit.call(aten.reshape.default, rows, sizes)
            return self.arrange(edit, rows)

        return Heads(source, arrange)


def _whole_head(rotated: Node, rest: Node) -> Node | None:
    """The tensor whose rows begin with those of `rotated`, and go on with those of `rest`."""
    width = shape(rotated)[-1]
    for whole in view_chain(rest)[1:]:
        geometry, size = Geometry.of(whole), shape(whole)[-1:]
        if size and whole in view_chain(rotated):
            first = geometry._replace(shape=[*geometry.shape[:-1], width])
            second = geometry._replace(
                shape=[*geometry.shape[:-1], size[0] - width],
                offset=geometry.offset + width * geometry.strides[-1],
            )
            if first.matches(Geometry.of(rotated)) and second.matches(Geometry.of(rest)):
                return whole
    return None


def _unrotated(heads: Heads) -> tuple[Heads, Rope[Node]] | None:
    if (made := heads.before_views()) is None:
        return None
    if rope := producer(made.node, Rope):
        return Heads(rope.inputs[0], made.arrange), rope
    parts = first_input(made.node) if calls(made.node, aten.cat) else []
    if len(parts) != 2 or not is_last_dim(made.node, argument(made.node, 1, "dim", 0)):
        return None
    rope = producer(parts[0], Rope) if len(users(parts[0])) == 1 else None
    whole = None if rope is None else _whole_head(rope.inputs[0], parts[1])
    if rope is None or whole is None:
        return None
    return Heads(whole, made.arrange, uses=min(len(users(whole)), 2)), rope


def _table(edit: Editor, table: Node, x: Heads) -> Node | None:
    """As [batch, 1, tokens, width], if it is the same for every head."""
    sizes = edit.find_sizes([*shape(x.node)[:-1], shape(table)[-1]])
    arranged = x.arrange(edit, edit.expand(table, sizes))
    is_shared = known(shape(arranged)[1] == 1) or known(value(arranged).stride(1) == 0)
    is_view = value(arranged).untyped_storage() is value(table).untyped_storage()
    return edit.call(aten.slice.Tensor, arranged, 1, 0, 1) if is_shared and is_view else None


def _shared_table(edit: Editor, name: str, found: list[tuple[Heads, Rope[Node]]]) -> Node | None:
    """The table called `name`, if every rotation has the same one for each token."""
    given = [getattr(rope, name) for _, rope in found]
    tables = [_table(edit, table, heads) for table, (heads, _) in zip(given, found)]
    if None in tables or not all(same_values(given[0], other) for other in given):
        return None
    first, *others = (Geometry.of(table) for table in tables if table)
    return tables[0] if all(first.matches(g._replace(base=first.base)) for g in others) else None


def _rotation(edit: Editor, rotated: list[Heads]) -> tuple[list[Heads], dict[str, Any]] | None:
    """What they were before one and the same rotation, and the op's fields for it."""
    found = [pair for heads in rotated if (pair := _unrotated(heads))]
    if len(found) < len(rotated):
        return None
    before = [heads for heads, _ in found]
    kinds = {
        (r.interleaved_in, r.interleaved_out, static(shape(r.inputs[0])[-1])) for _, r in found
    }
    if len(kinds) > 1 or any(dtype(heads.node) != dtype(rotated[0].node) for heads in before):
        return None
    interleaved_in, interleaved_out, width = kinds.pop()
    is_partial = not equal(shape(found[0][1].inputs[0])[-1:], shape(before[0].node)[-1:])
    if (is_partial and width is None) or (interleaved_out and not interleaved_in):
        return None
    tables = {name: _shared_table(edit, name, found) for name in ("cos", "sin")}
    fields = {
        "interleaved": interleaved_in,
        "to_halves": interleaved_in and not interleaved_out,
        "rotated": width if is_partial else None,
    }
    return None if None in tables.values() else (before, fields | tables)


def _plain_norm(node: Node, kind: torch.dtype) -> Normalize[Node] | None:
    call = producer(node, Normalize)
    return call if call and call.is_plain and not call.residual and dtype(call.x) == kind else None


def _head_norm(heads: Heads, kind: torch.dtype) -> tuple[Heads, Norm[Node]] | None:
    made = heads.before_views()
    call = made and _plain_norm(made.node, kind)
    return (Heads(call.x, made.arrange), call.norm) if made and call else None


def _joint_norm(edit: Editor, heads: Heads, kind: torch.dtype) -> tuple[Heads, Norm[Node]] | None:
    """A norm whose rows are then cut into the heads of a token."""
    if (made := heads.before_views()) is None:
        return None
    *reshapes, normed = walk_while(made.node, is_reshape)
    call = _plain_norm(normed, kind)
    if not (call and reshapes) or any(len(users(n)) != 1 for n in (*reshapes[1:], normed)):
        return None
    arranged = Geometry.of(made.arrange(edit, made.node))
    _, count, _, size = arranged.shape
    is_row = arranged.base is normed and is_dense(normed, range(value(normed).ndim))
    is_row = is_row and equal([count * size, size, 1], [shape(normed)[-1], *arranged.strides[1::2]])
    if not is_row:
        return None
    return Heads(edit.reshape(call.x, shape(made.node)), made.arrange), JointNorm(**vars(call.norm))


def is_prepared(heads: Heads) -> bool:
    """Whether they come from a rotation or an RMSNorm that nothing else uses."""
    made = heads.before_views()
    norm = made and _plain_norm(skip_while(made.node, is_reshape), dtype(heads.node))
    return bool(norm or _unrotated(heads))


def take_in(
    edit: Editor, query: Heads, key: Heads | None = None, values: Heads | None = None
) -> dict[str, Any]:
    """The op's fields from the queries and any new tokens on, with all that it can take in."""
    kind, rotated = dtype(query.node), [query] if key is None else [query, key]
    rotated, fields = _rotation(edit, rotated) or (rotated, {})
    for name, operand, heads in zip(_NORMS, _OPERANDS, filter(None, [*rotated, values])):
        found = _head_norm(heads, kind)
        if found is None and heads is not values:
            found = _joint_norm(edit, heads, kind)
        heads, fields[name] = found or (heads, None)
        fields[operand] = heads.arrange(edit, heads.node)
    return fields
