"""The norms and the rotation that the queries and the new keys come from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, same_values, view_chain
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_last_dim, shape, value
from ntcompile.fx.our_ops import producer
from ntcompile.fx.search import first_input, users, walk_while
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import is_reshape
from ntcompile.ops import Normalize, Rope


def _moves_rows(node: Node) -> bool:
    if not (is_reshape(node) or calls(node, aten.permute)) or not shape(node):
        return False
    stays_last = not calls(node, aten.permute) or is_last_dim(node, argument(node, 1)[-1])
    return stays_last and equal(shape(node)[-1:], shape(first_input(node))[-1:])


@dataclasses.dataclass
class Heads:
    """A tensor with a head in each row, and the way from it to [batch, heads, tokens, size]."""

    node: Node
    arrange: Callable[[Editor, Node], Node]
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


def _rotation(edit: Editor, query: Heads, key: Heads) -> tuple[Heads, Heads, dict[str, Any]] | None:
    if not ((first := _unrotated(query)) and (second := _unrotated(key))):
        return None
    (unrotated_query, rope), (unrotated_key, other) = first, second
    layouts = {layout for r in (rope, other) for layout in (r.interleaved_in, r.interleaved_out)}
    widths = {static(shape(r.inputs[0])[-1]) for r in (rope, other)}
    same_types = dtype(unrotated_query.node) == dtype(unrotated_key.node) == dtype(query.node)
    if len(layouts) > 1 or len(widths) > 1 or not same_types:
        return None
    is_partial = not equal(shape(rope.inputs[0])[-1:], shape(unrotated_query.node)[-1:])
    if is_partial and None in widths:
        return None
    fields: dict[str, Any] = {
        "interleaved": rope.interleaved_in,
        "rotated": widths.pop() if is_partial else None,
    }
    for name in ("cos", "sin"):
        tables = getattr(rope, name), getattr(other, name)
        ours, theirs = (
            _table(edit, tables[0], unrotated_query),
            _table(edit, tables[1], unrotated_key),
        )
        if ours is None or theirs is None or not same_values(*tables):
            return None
        layout = Geometry.of(ours)
        if not layout.matches(Geometry.of(theirs)._replace(base=layout.base)):
            return None
        fields[name] = ours
    return unrotated_query, unrotated_key, fields


def take_in(edit: Editor, query: Heads, key: Heads) -> dict[str, Any]:
    """The op's fields from the queries and the new keys on, with all that it can take in."""
    compute_dtype = dtype(query.node)
    fields: dict[str, Any] = {}
    if rotation := _rotation(edit, query, key):
        query, key, fields = rotation
    for name, operand, heads in (("query", "query", query), ("key", "new_key", key)):
        made = heads.before_views()
        call = made and producer(made.node, Normalize)
        if made and call and call.is_plain and not call.residual and dtype(call.x) == compute_dtype:
            fields[f"{name}_norm"], heads = call.norm, Heads(call.x, made.arrange)
        fields[operand] = heads.arrange(edit, heads.node)
    return fields
