"""A convolution or a recurrence updates its states where they lie:

state.copy_(step(state))
pool[write_rows] = step(pool[read_rows])
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile._compat.fx import auto_functionalized_v2
from ntcompile.fusions.kv_cache.versions import own_inputs
from ntcompile.fx.checks import require_ready
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import is_dense, memory_order, same_values
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_index, shape, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import MAX_DEPTH, first_input, users
from ntcompile.fx.sizes import equal, known, unify
from ntcompile.fx.views import exact, holds, is_transparent, view_root
from ntcompile.ops.recurrent.conv import CausalConv, CausalConvInPlace
from ntcompile.ops.recurrent.recurrence import (
    FilteredRecurrenceInPlace,
    Recurrence,
    RecurrenceInPlace,
)
from ntcompile.ops.recurrent.rows import Rows
from ntcompile.patterns.recurrent.axes import assigned


class _Pool(NamedTuple):
    """An input of the graph, and the node for all of it after the update."""

    node: Node
    final: Node
    read: Node | None
    write: Node | None


def _rows(node: Node) -> Node | None:
    """Of an `index` or an `index_put`, if it has one line of indices for the first dimension."""
    rows, *others = argument(node, 1)
    is_line = rows is not None and not any(others) and value(rows).ndim == 1 and is_index(rows)
    return rows if is_line and value(rows).device == value(node).device else None


def _copies(node: Node) -> list[Node]:
    """`node`, and those before it that have the same elements."""
    source = first_input(node) if is_transparent(node) else assigned(node)
    return [node] if source is None else [node, *_copies(source)]


def _spanning(node: Node) -> list[Any]:
    """An assignment drops its value's leading ones."""
    return list(itertools.dropwhile(lambda size: known(size == 1), shape(node)))


def _pool(old: Node | None, new: Node | None) -> _Pool | None:
    """None unless `new` takes the place of `old` in an input."""
    if old is None or new is None:
        return None
    gathered = exact(old)
    read = _rows(gathered) if calls(gathered, aten.index.Tensor) else None
    pool = gathered if read is None else first_input(gathered)
    stores = [user for user in pool.users if calls(user, aten.copy_) and first_input(user) is pool]
    if pool.op != "placeholder" or len(stores) != 1:
        return None
    chain, write = _copies(final := argument(stores[0], 1)), None
    if read is not None:
        put = chain[-1]
        if not calls(put, aten.index_put) or first_input(put) is not pool:
            return None
        write, chain = _rows(put), chain + _copies(argument(put, 2))
        if write is None or argument(put, 3, "accumulate", False):
            return None
    if chain[-1] is not new:
        return None
    require(
        all(len(users(node)) == 1 for node in (*chain[1:], new)),
        "the new state is also used elsewhere",
    )
    require(dtype(final) == dtype(pool), "the new state has another type than the old")
    is_exact = all(holds(dtype(node), dtype(pool)) for node in chain)
    require(is_exact, "the new state is rounded on its way to the pool")
    is_alike = all(equal(shape(gathered), shape(node)) for node in (old, new))
    is_alike = is_alike and (write is None or unify(shape(write), shape(new)[:1]))
    is_alike = is_alike and (
        write is None or equal(*(_spanning(n) for n in (argument(put, 2), new)))
    )
    require(is_alike, "the state is stored in another shape than it is used in")
    order = memory_order(value(pool))
    has_rows = is_dense(pool, order) and (order[0] == 0 or known(shape(pool)[0] == 1))
    require(has_rows and pool in own_inputs(pool.graph), "the state is a view of a larger tensor")
    return _Pool(pool, final, read, write)


def _is_same_index(left: Node | None, right: Node | None) -> bool:
    return left is right or same_values(left, right, MAX_DEPTH)


@rule("state_in_place", Stage.FUSION, CausalConv, Recurrence)
def match(node: Node) -> Match | None:
    call, outputs = call_at(node), outputs_of(node)
    op: Any = CausalConvInPlace
    if isinstance(call, Recurrence):
        op = RecurrenceInPlace if call.filter is None else FilteredRecurrenceInPlace
    if len(value(node)) != 1 + len(op.mutates) or 0 not in outputs:
        return None
    found = [_pool(getattr(call, name), outputs.get(i)) for i, name in enumerate(op.mutates, 1)]
    if not any(found):
        return None
    require(all(found), "only one of its two states is stored where it came from")
    pools: list[Any] = found
    bases, (_, _, read, write) = [pool.node for pool in pools], pools[0]
    is_shared = all(_is_same_index(p.read, read) and _is_same_index(p.write, write) for p in pools)
    require(is_shared, "its two states lie in different rows")
    rows = Rows(read, None if _is_same_index(read, write) else write)
    arguments = op(**call.fields_of(type(call)) | dict.fromkeys(op.mutates), rows=rows)
    is_apart = {*bases}.isdisjoint(map(view_root, arguments.operands)) and len({*bases}) == len(
        bases
    )
    require(is_apart, "another operand is a part of the state")
    late = require_ready([write], node, "the rows that it writes are computed from its result")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(node, late=late)
        given = {k: v for k, v in arguments.arguments().items() if k not in op.mutates}
        given |= {f"_{name}_base_index": index for index, name in enumerate(op.mutates)}
        functional = edit.call(auto_functionalized_v2, op.overload, **given, _all_bases=bases)
        output, *written = edit.items(functional)
        edit.replace(outputs[0], output)
        for pool, state in zip(pools, written):
            edit.substitute(pool.final, state)

    return Match(root=node, rewrite=rewrite)
