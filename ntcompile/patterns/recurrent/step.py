"""One token of a linear recurrence  ->  ntcompile::recurrence

    S = decay * S + outer(key, write * value - erase * key @ S)
    output = read * query @ S + skip * value

With the term that erases it is the gated delta rule, and without it the selective scan. A rule
starts at the sum that reads the new state, and multiplies out what that state is made of.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from ntcompile.fx.algebra import either_order
from ntcompile.fx.checks import (
    require_no_gradients,
    require_ready,
    require_same_precision,
    require_supported,
)
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import Layout
from ntcompile.fx.nodes import aten, calls, dtype, is_tensor, shape, value
from ntcompile.fx.rule import Match, Stage, first_match, require, rule
from ntcompile.fx.search import follow_single_user, search, upstream, users
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.fx.views import holds, is_elementwise, is_transparent
from ntcompile.ops.recurrent.recurrence import MAX_KEY_SIZE, Recurrence
from ntcompile.patterns.recurrent.axes import (
    BATCH,
    HEAD,
    KEY,
    SUMMED,
    VALUE,
    Axes,
    along,
    assigned,
    axes_in,
    computed,
    is_same,
    on_axis,
    reshaped,
)
from ntcompile.patterns.recurrent.terms import Operands, Reader, Term

DELTA_RULE, SCAN = "gated_delta_rule", "selective_scan"
_SUMS = (aten.add.Tensor, aten.sub.Tensor, aten.baddbmm)


def _states_read(readout: Node) -> Iterator[Node]:
    """The sums of matrices that it may read."""

    def is_between(node: Node) -> bool:
        return (
            node is readout
            or calls(node, aten.copy)
            or (is_elementwise(node) and not calls(node, *_SUMS))
        )

    for node in upstream([readout], is_between, budget=24):
        is_sum = calls(node, *_SUMS) and value(node).ndim in (3, 4)
        if is_sum and value(node).is_floating_point() and len(spanning_dims(shape(node)[-2:])) == 2:
            yield node


def _between(first: Node, last: Node) -> set[Node]:
    """What is computed from `first`, up to `last`."""
    return set(search([first], lambda node: (u for u in node.users if u <= last))) - {first}


def _keeps_elements(node: Node) -> bool:
    return is_transparent(node) or assigned(node) is not None


def _as_used(result: Node) -> Node:
    """`result` in the shape and the type in which the program goes on with it."""
    chain = follow_single_user(result, _keeps_elements)
    for earlier, later in itertools.pairwise(chain):
        if later.args[assigned(later) is not None] is not earlier:
            return earlier
        if not holds(dtype(later), dtype(earlier)):
            return later if holds(dtype(earlier), dtype(later)) else earlier
    return chain[-1]


class _Update(NamedTuple):
    """The terms of a new state, and what they multiply."""

    terms: dict[str, Term]
    state: Layout
    key: Layout
    value: Layout


def _is_product(term: Term, sums: int, *tensors: Layout) -> bool:
    has_all = all(any(is_same(x, wanted) for x in term.tensors) for wanted in tensors)
    return has_all and (term.sums, len(term.tensors)) == (sums, len(tensors))


def _update(reader: Reader, new: Layout, erases: bool) -> _Update | None:
    rough = reader.terms(new)
    states = [state for term in rough for state in term.with_axes(KEY, VALUE)]
    if not states or not any(term.with_axes(KEY) and term.with_axes(VALUE) for term in rough):
        return None
    state = states[0]
    terms = reader.terms(new, _between(computed(state).base, new.base))
    if any(term.sums for term in terms) != erases:
        return None
    decays = [term for term in terms if term.with_axes(KEY, VALUE)]
    writes = [term for term in terms if term not in decays and not term.sums]
    erasures = [term for term in terms if term not in decays and term.sums]
    is_plain = (len(decays), len(writes), len(erasures)) == (1, 1, erases)
    require(is_plain, "its state's update has other terms than a decay, a write and an erasure")
    require(_is_product(decays[0], 0, state), "its decay differs within a head")
    keys, values = writes[0].with_axes(KEY), writes[0].with_axes(VALUE)
    is_outer = keys and values and _is_product(writes[0], 0, keys[0], values[0])
    require(is_outer, "what it writes is not one key times one value")
    found = {"decay": decays[0], "write": writes[0]}
    if erases:
        recalled = (on_axis(x, KEY, SUMMED) for x in (keys[0], state))
        is_own = _is_product(erasures[0], 1, keys[0], *recalled)
        require(is_own, "what it erases is not what the state holds under the key that it writes")
        found["erase"] = erasures[0].times(Term(-1.0))
    return _Update(found, state, keys[0], values[0])


def _with_skip(reader: Reader, output: Layout, values: Layout) -> tuple[Node, dict[str, Term]]:
    """The result, which may add the values to what is read."""
    root = _as_used(output.base)
    for total in users(root) if len(users(root)) == 1 else ():
        for result, other in either_order(total, aten.add):
            layout = result is root and is_tensor(other) and reshaped(output, other)
            terms = reader.terms(layout) if layout and equal(shape(other), shape(root)) else []
            if len(terms) == 1 and _is_product(terms[0], 0, values):
                return _as_used(total), {"skip": terms[0]}
    return root, {}


def _match(readout: Node, erases: bool, reading: tuple[Node, bool]) -> Match | None:
    node, transposed = reading
    dims = (BATCH, HEAD)[4 - value(node).ndim :] + ((VALUE, KEY) if transposed else (KEY, VALUE))
    new, axes = along(node, *dims), Axes({axis: (node, dim) for dim, axis in enumerate(dims)})
    reader = Reader(axes)
    if (output := reshaped(new.with_dim(dims.index(KEY), []), readout)) is None:
        return None
    read, *others = reader.terms(output, _between(node, readout))
    queries = read.with_axes(SUMMED)
    if (
        others
        or not queries
        or not _is_product(read, 1, queries[0], *read.with_axes(SUMMED, VALUE)[:1])
    ):
        return None
    if [computed(x) for x in read.with_axes(SUMMED, VALUE)] != [on_axis(new, KEY, SUMMED)]:
        return None
    if (update := _update(reader, new, erases)) is None:
        return None
    require_no_gradients(readout)
    root, skip = _with_skip(reader, output, update.value)
    vectors = {"query": on_axis(queries[0], SUMMED, KEY), "key": update.key}
    layouts = (*vectors.values(), update.value, update.state)
    require(all(map(axes.is_viewable, layouts)), "its heads do not line up with those of its state")
    require(axes_in(update.state) == axes_in(new), "its state is broadcast")
    is_short = not known(axes.size(KEY) > MAX_KEY_SIZE)
    require(is_short, f"its keys have more than {MAX_KEY_SIZE} elements")
    terms = update.terms | {"read": read} | skip
    gates = {name: Reader(axes, vectors).coefficient(term) for name, term in terms.items()}
    operands = Operands(axes, **vectors, value=update.value, gates=gates)
    inputs = [*operands.nodes, update.state.base]
    late = require_ready(inputs, node, "its query is computed from its new state")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(node, like=root, late=late)
        state = axes.view(edit, update.state, (BATCH, HEAD, KEY, VALUE), axes.size(HEAD))
        call = Recurrence(
            **operands.fields(edit),
            state=edit.permute(state, (0, 1, 3, 2)) if transposed else state,
            transposed=transposed,
            dtype=dtype(root),
            state_dtype=dtype(node),
            order=[0, 1, 2, 3],
        )
        for old, result in zip((root, node), edit.op(call)):
            edit.replace(old, result)

    found = Match(root=root, inputs=inputs, rewrite=rewrite)
    require_supported(root, node, *inputs)
    require_same_precision(found)
    return found


def _match_step(erases: bool, readout: Node) -> Match | None:
    readings = ((node, flag) for node in _states_read(readout) for flag in (False, True))
    return first_match(functools.partial(_match, readout, erases), readings)


match_delta_rule, match_scan = (
    rule(name, Stage.PATTERN, aten.sum, aten.bmm)(
        functools.partial(_match_step, name == DELTA_RULE)
    )
    for name in (DELTA_RULE, SCAN)
)
