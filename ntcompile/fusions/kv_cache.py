"""One decode step's attention takes in the work on its new token:

    k_cache[:, :, position] = rope(rms_norm(k))
    v_cache[:, :, position] = v
    attention(rope(rms_norm(q)), k_cache, v_cache)    ->  ntcompile::cached_attention

The norms and the rotation are optional.
"""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from ntcompile._compat.fx import auto_functionalized_v2
from ntcompile.fx.editing import Editor
from ntcompile.fx.indices import formula
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import (
    argument,
    as_op,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    outputs_of,
    producer,
    shape,
    users,
    value,
)
from ntcompile.fx.rule import Match, Rule, Stage, require, require_no_gradients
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


def _written(tensor: Node) -> Node:
    return simplest(skip_while(tensor, is_identity))


def _is_read_early(write: Node, tensor: Node, attention: Node) -> bool:
    """Whether the written cache has a use up to the attention, but to become its `tensor`."""
    chain = set(walk_while(tensor, lambda view: view is not write))
    operands_of_attention: list[Node] = []
    map_arg(attention.args, operands_of_attention.append)  # type: ignore[arg-type]
    return sum(map(operands_of_attention.count, chain)) > 1 or any(
        user not in chain and user is not attention and (user < attention or view is not write)
        for view in chain
        for user in view.users
    )


def _as_write(tensor: Node, attention: Node) -> _Write:
    """`tensor` as a graph input with one position overwritten, in place."""
    node = _written(tensor)
    require(calls(node, aten.index_put), "only one of the keys and the values is written by index")
    require(not argument(node, 3, "accumulate", False), "it adds to the cache")
    cache, indices, token = (argument(node, index) for index in range(3))
    require(cache in _own_inputs(node.graph), "the cache is not a whole tensor of its own")
    by_position = list(indices[:2]) == [None, None] and len(indices) == 3
    require(by_position, "the cache is not indexed by one position for all rows and heads")
    batch, heads, _, size = shape(cache)
    position = indices[2]
    require(equal(shape(position), [1]), "it writes more than one token")
    require(dtype(position) in (torch.int32, torch.int64), "the position is no integer")
    require(value(position).device == value(cache).device, "the position is on another device")
    require(equal(shape(token), [batch, heads, 1, size]), "the new token is broadcast")
    stores = [u for u in users(cache) if calls(u, aten.copy_) and u.args == (cache, node)]
    require(len(stores) == 1, "the cache is not written in place, once")
    require(len(users(cache)) == 2, "the cache is also read before the write")
    require(not _is_read_early(node, tensor, attention), "the written cache has another reader")
    return _Write(node, cache, position, token)


def _stored_index(position: Node) -> Node:
    """The tensor that holds the index. `arange(1) + length` needs no kernel to compute it."""
    position = skip_while(position, is_reshape)
    for zero, index in itertools.permutations(
        operands(position) if calls(position, aten.add) else [], 2
    ):
        same_kind = is_tensor(index) and value(index).device == value(position).device
        origin = [0] * value(position).ndim
        if same_kind and dtype(index) == dtype(position) and formula(zero, origin) == 0:
            return skip_while(index, is_reshape)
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


@per_graph
def _own_inputs(graph: Graph) -> set[Node]:
    """Inductor would clone any other for our write, and it clones one with an offset wrongly."""
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    dense = [node for node in inputs if value(node).layout == torch.strided]
    sharers = Counter(value(node).untyped_storage() for node in dense)
    return {
        node
        for node in dense
        if sharers[value(node).untyped_storage()] == 1 and known(value(node).storage_offset() == 0)
    }


def match(node: Node) -> Match | None:
    call: Any = as_op(node, Attention)
    if not any(calls(_written(tensor), aten.index_put) for tensor in (call.key, call.value)):
        return None
    require_no_gradients(node)
    require(known(shape(call.query)[2] == 1), "it attends with more than one token")
    key, values = _as_write(call.key, node), _as_write(call.value, node)
    require(key.cache is not values.cache, "the keys and the values share a cache")
    position = _stored_index(key.position)
    require(same_values(position, _stored_index(values.position)), "the two positions may differ")

    def rewrite(edit: Editor) -> None:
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
            edit.substitute(write.node, cache)

    return Match(root=node, rewrite=rewrite)


RULES = [Rule("cache_write", Stage.FUSION, (Attention.overload,), match)]
