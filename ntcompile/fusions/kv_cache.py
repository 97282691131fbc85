"""One decode step's attention takes in the work on its new token:

    k_cache[:, :, position] = rope(rms_norm(k))
    v_cache[:, :, position] = v
    attention(rope(rms_norm(q)), k_cache, v_cache)    ->  ntcompile::cached_attention

The norms and the rotation are optional.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Graph, Node

from ntcompile.fx.editing import Editor, erase
from ntcompile.fx.indices import formula
from ntcompile.fx.nodes import (
    argument,
    as_op,
    aten,
    calls,
    calls_of,
    dtype,
    is_tensor,
    operands,
    outputs_of,
    producer,
    shape,
    users,
    value,
)
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import (
    is_identity,
    is_reshape,
    same_values,
    simplest,
    skip_while,
    walk_while,
)
from ntcompile.ops import Attention, CachedAttention, RmsNorm, Rope


class _Write(NamedTuple):
    node: Node
    cache: Node
    position: Node
    token: Node


def _as_write(tensor: Node, attention: Node) -> _Write | None:
    """`tensor` as a graph input with one position overwritten, in place."""
    node = simplest(skip_while(tensor, is_identity))
    if not calls(node, aten.index_put) or argument(node, 3, "accumulate", False):
        return None
    cache, indices, token = (argument(node, index) for index in range(3))
    if cache.op != "placeholder" or list(indices[:2]) != [None, None] or len(indices) != 3:
        return None
    batch, heads, _, size = shape(cache)
    position = indices[2]
    writes_one_token = (
        equal(shape(position), [1])
        and dtype(position) in (torch.int32, torch.int64)
        and value(position).device == value(cache).device
        and equal(shape(token), [batch, heads, 1, size])
    )
    stores = [
        user for user in users(cache) if calls(user, aten.copy_) and user.args == (cache, node)
    ]
    in_place = len(stores) == 1 and len(users(cache)) == 2
    reads_later = all(
        user >= attention or user in set(walk_while(tensor, lambda view: view is not node))
        for user in users(node)
    )
    return (
        _Write(node, cache, position, token)
        if writes_one_token and in_place and reads_later
        else None
    )


def _stored_index(position: Node) -> Node:
    """The tensor that holds the index. `arange(1) + length` needs no kernel to compute it."""
    position = skip_while(position, is_reshape)
    pair = operands(position) if calls(position, aten.add) else []
    for zero, index in (pair, pair[::-1]) if pair else ():
        same_kind = is_tensor(index) and value(index).device == value(position).device
        if same_kind and dtype(index) == dtype(position) and formula(zero, [0]) == 0:
            return _stored_index(index)
    return position


def _made_by(heads: Node, op: Any) -> Any:
    """The call of `op` that makes `heads`, one head a row, for no other use."""
    chain = list(walk_while(heads, is_reshape))
    private = all(len(users(node)) == 1 for node in chain)
    call = (
        producer(chain[-1], op)
        if private and equal(shape(chain[-1])[-1:], shape(heads)[-1:])
        else None
    )
    return call


def _rotation(query: Node, key: Node) -> tuple[Node, Node, Rope[Any]] | None:
    first, second = _made_by(query, Rope), _made_by(key, Rope)
    if first is None or second is None:
        return None
    layouts = {layout for r in (first, second) for layout in (r.interleaved_in, r.interleaved_out)}
    same = same_values(first.cos, second.cos) and same_values(first.sin, second.sin)

    def varies_by_batch_only(table: Node, x: Node) -> bool:
        sizes = [1] * (value(x).ndim - value(table).ndim) + shape(table)
        by_batch = known(sizes[0] == 1) or known(sizes[0] == shape(query)[0])
        return (
            len(sizes) > 1
            and by_batch
            and all(known(size == 1) for size in sizes[1:-1])
            and (known(sizes[0] == 1) or known(shape(x)[0] == shape(query)[0]))
        )

    inputs = (*first.inputs, *second.inputs)
    fits = all(varies_by_batch_only(t, x) for t in (first.cos, first.sin) for x in inputs)
    same_types = all(dtype(x) == dtype(query) for x in inputs)
    return (
        (inputs[0], inputs[1], first)
        if same and fits and same_types and len(layouts) == 1
        else None
    )


def _preparation(edit: Editor, query: Node, key: Node) -> dict[str, Any]:
    """The op's fields from the query and the new key on, with all that it can take in."""
    fields: dict[str, Any] = {}
    heads = {"query": query, "key": key}
    if rotation := _rotation(query, key):
        heads["query"], heads["key"], rope = rotation
        fields["interleaved"] = rope.interleaved_in
        for name, table in (("cos", rope.cos), ("sin", rope.sin)):
            width = shape(table)[-1]
            fields[name] = edit.reshape(
                table, edit.find_sizes([value(table).numel() // width, 1, 1, width])
            )
    for name, tensor in heads.items():
        norm = _made_by(tensor, RmsNorm)
        if (
            norm
            and dtype(norm.x) == dtype(query)
            and fields.setdefault("norm_offset", norm.offset) == norm.offset
        ):
            fields |= {f"{name}_eps": norm.eps, f"{name}_weight": norm.weight}
            heads[name] = norm.x
    return fields | {
        "query": edit.reshape(heads["query"], edit.find_sizes(shape(query))),
        "new_key": edit.reshape(heads["key"], edit.find_sizes(shape(key))),
    }


def _inputs_that_own_their_memory(graph: Graph) -> set[Node]:
    """Inductor would clone any other for our write, and it clones one with an offset wrongly."""
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    dense = [node for node in inputs if value(node).layout == torch.strided]
    sharers = Counter(value(node).untyped_storage() for node in dense)
    return {
        node
        for node in dense
        if sharers[value(node).untyped_storage()] == 1 and known(value(node).storage_offset() == 0)
    }


def fuse(graph: Graph) -> None:
    owners = _inputs_that_own_their_memory(graph)
    for node in calls_of(graph, Attention.overload):
        call = as_op(node, Attention)
        if call is None or call.keep_statistics or not known(shape(call.query)[2] == 1):
            continue
        key, values = _as_write(call.key, node), _as_write(call.value, node)
        if key is None or values is None or key.cache is values.cache:
            continue
        position = _stored_index(key.position)
        if position is not _stored_index(values.position) or {key.cache, values.cache} - owners:
            continue
        edit = Editor(node)
        fields = call.arguments() | _preparation(edit, call.query, key.token)
        arguments = CachedAttention(**fields, new_value=values.token, position=position).arguments()
        del arguments["key"], arguments["value"]
        # The functional form of an op that writes in place. Inductor passes the caches themselves.
        functional = edit.call(
            auto_functionalized_v2,
            CachedAttention.overload,
            **arguments,
            _key_base_index=0,
            _value_base_index=1,
            _all_bases=[key.cache, values.cache],
        )
        output, *caches = edit.items(functional)
        edit.replace(outputs_of(node)[0], output)
        for write, cache in zip((key, values), caches):
            write.node.replace_all_uses_with(cache)
            erase(write.node)
