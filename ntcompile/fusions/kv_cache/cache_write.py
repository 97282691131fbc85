"""An attention over a static cache takes in the work on its new tokens:

    k_cache[:, :, position] = rope(rms_norm(k))
    v_cache[:, :, position] = rms_norm(v)
    attention(rope(rms_norm(q)), k_cache, v_cache)    ->  ntcompile::cached_attention

The norms and the rotation are optional, and the caches may be pools of pages.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from ntcompile._compat.fx import auto_functionalized_v2
from ntcompile.fusions.kv_cache import paged_writes, writes
from ntcompile.fusions.kv_cache.preparation import Heads, take_in
from ntcompile.fusions.kv_cache.versions import (
    Version,
    Versions,
    are_disjoint,
    input_of,
    own_inputs,
)
from ntcompile.fx.checks import require_no_gradients
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import dims_in, view_chain
from ntcompile.fx.nodes import aten, calls, is_size, shape
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import known, spanning_dims, unify
from ntcompile.ops import Attention, CachedAttention
from ntcompile.ops.attention.fused import FusedAttention

_UPDATES = (aten.index_put, aten.scatter)
_ANOTHER_READER = "the written cache has another reader"


def _is_written(version: Version | None) -> bool:
    return version is not None and any(not calls(u, aten.index) for u in version.updates)


def _roles(cache: Version, updated: Version) -> list[int | None] | None:
    """The attention's dimension for each of an update's, if they are the same elements."""
    dims = dims_in(cache.geometry, updated.geometry)
    if dims is None or known(cache.region.shape[2] == 1):
        return None
    spanning = spanning_dims(cache.region.shape)
    return [dict(zip(dims, spanning)).get(dim) for dim in range(updated.region.ndim)]


def _write_to(
    cache: Version, versions: Versions, call: Attention[Node]
) -> tuple[writes.Write, list[Node]]:
    if call.page_table is not None:
        batch, _, count, _ = shape(call.query)
        return paged_writes.read(cache, versions, batch, count)
    found: dict[Node, Any] = {u: _roles(cache, versions.of(u)) for u in cache.updates}  # type: ignore[arg-type]
    own = [update for update, roles in found.items() if roles]
    require(own, "it attends to another part of the cache than is written")
    require(all(found[u] == found[own[-1]] for u in own), "the cache is written more than once")
    return writes.read(own, found[own[-1]]), own


def _stores_to(user: Node, tensor: Node) -> bool:
    return calls(user, aten.copy_) and first_input(user) is tensor


def _final_states(
    base: Node, updates: set[Node], attention: Node, versions: Versions
) -> list[Node]:
    """The nodes for all of `base` after the updates. Until then, only the attention may read it."""
    states, finals = [base], []
    for node in states:
        version: Any = versions.of(node)
        if is_final := set(version.updates) == updates and version.is_whole:
            finals.append(node)
        for user in node.users:
            if _stores_to(user, base) and node is base:
                continue
            if user is attention or user in states or (is_final and user > attention):
                continue
            later = versions.of(user)
            if later is not None and later.base is base and set(later.updates) <= updates:
                states.append(user)
            else:
                require(version.updates, "the cache is also read before the write")
                require(is_size(user) and not finals, _ANOTHER_READER)
    others = dataclasses.replace(call_at(attention), key=None, value=None).operands
    require(not any(operand in states for operand in others), _ANOTHER_READER)
    source = input_of(base)
    is_stored = any(_stores_to(user, source) for user in source.users)
    require(finals and is_stored, "the cache is not written in place")
    return finals


def _view_arguments(edit: Editor, name: str, cache: Version, bases: list[Node]) -> dict[str, Any]:
    """How the functional form of an op names a tensor that it writes."""
    arguments: dict[str, Any] = {f"_{name}_base_index": bases.index(cache.base)}
    if cache.is_whole:
        return arguments
    geometry = cache.geometry
    return arguments | {
        f"_{name}_size": edit.find_sizes(geometry.shape),
        f"_{name}_stride": edit.find_sizes(geometry.strides),
        f"_{name}_storage_offset": edit.find_sizes([geometry.offset])[0],
    }


@rule("cache_write", Stage.FUSION, Attention, FusedAttention)
def match(node: Node) -> Match | None:
    call = call_at(node)
    versions = Versions()
    key, values = versions.of(call.key), versions.of(call.value)
    if not (_is_written(key) or _is_written(values)):
        is_updated = any(calls(view_chain(t)[-1], *_UPDATES) for t in (call.key, call.value))
        require(not is_updated, "what it writes to is no view of one of the graph's inputs")
        return None
    require_no_gradients(node)
    require(not call.dropout, "its attention has dropout")
    require(
        _is_written(key) and _is_written(values), "only one of the keys and the values is written"
    )
    assert key is not None and values is not None
    bases = list(dict.fromkeys([key.base, values.base]))
    is_own = all(input_of(base) in own_inputs(node.graph) for base in bases)
    require(is_own, "the cache comes into the graph as a view of a larger tensor")
    is_apart = len(bases) == 2 or are_disjoint(key.geometry, values.geometry)
    require(is_apart, "the keys and the values may overlap")

    (new_keys, key_updates), (new_values, value_updates) = (
        _write_to(c, versions, call) for c in (key, values)
    )
    updates = {*key_updates, *value_updates}
    require(updates >= {*key.updates, *values.updates}, "another part of the cache is written too")
    require(new_keys.has_the_position_of(new_values), "the two positions may differ")
    count = new_keys.size_of(2)
    require(unify([shape(call.query)[2]], [count]), "it has more or fewer queries than new tokens")
    require(known(count == 1) or not new_keys.rolls, "the cache rolls for several tokens")
    finals = [
        _final_states(base, {u for u in updates if versions.of(u).base is base}, node, versions)  # type: ignore[union-attr]
        for base in bases
    ]

    def rewrite(edit: Editor) -> None:
        tokens = (
            Heads(new.tokens, new.as_heads, int(new.has_a_head_in_each_row))
            for new in (new_keys, new_values)
        )
        arguments = CachedAttention(
            **vars(call) | take_in(edit, Heads(call.query), *tokens),
            position=new_keys.positions(edit),
            consecutive=new_keys.consecutive,
            rolls=new_keys.rolls,
        ).arguments()
        for name, cache in (("key", key), ("value", values)):
            del arguments[name]
            arguments |= _view_arguments(edit, name, cache, bases)
        # The functional form of an op that writes in place. Inductor passes the caches themselves.
        functional = edit.call(
            auto_functionalized_v2, CachedAttention.overload, **arguments, _all_bases=bases
        )
        output, *written = edit.items(functional)
        edit.replace(outputs_of(node)[0], output)
        for nodes, state in zip(finals, written):
            for final in reversed(nodes):
                edit.substitute(final, state)

    return Match(root=node, rewrite=rewrite)
