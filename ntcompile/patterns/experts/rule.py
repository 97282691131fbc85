"""sum(weight * down[id] @ activation(up[id] @ x) for a token's top-k)  ->  ntcompile::experts

A rule starts at the last matmul of the experts, finds the weighted sum after it, and reads back
from there. Gathered weights are worth reading in place even where that sum is none that we know.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ntcompile.fx.algebra import square_of
from ntcompile.fx.checks import require_no_gradients, require_private, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.layouts import SYMBOLIC, Digit, Layout
from ntcompile.fx.nodes import (
    FLOATS,
    GROUPED_MM_FALLBACK,
    aten,
    calls,
    dtype,
    is_tensor,
    name_of,
    value,
)
from ntcompile.fx.our_ops import producer
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.search import descendants, first_input, upstream
from ntcompile.fx.views import flat, uncast, with_rounding
from ntcompile.ops import Experts, GatedActivation
from ntcompile.ops.experts import ExpertInput
from ntcompile.ops.gemm.epilogues import Activate, Add, Square
from ntcompile.ops.gemm.gemm import Projection, gated
from ntcompile.ops.parts import map_operands
from ntcompile.patterns.activation import lone_activation
from ntcompile.patterns.dequantize.formula import build_weight, is_as_fine
from ntcompile.patterns.experts.operands import count, sources
from ntcompile.patterns.experts.projections import Reader, Stacked, is_routed_matmul
from ntcompile.patterns.experts.routing import unclamped
from ntcompile.patterns.experts.sums import WeightedSum, sum_after, without_a_sum

# Makes the first projection and says which of its rows are the gate's, if they alternate.
Build = Callable[[Editor], tuple[Projection[Node], int | None]]


def _projection(edit: Editor, stacked: Stacked, has_weight: bool = True) -> Projection[Node]:
    weight: Any = build_weight(edit, stacked.weight) if has_weight else None
    return Projection(weight, () if stacked.bias is None else (Add(_bias(edit, stacked)),))


def _stack(edit: Editor, layout: Layout) -> Node:
    return layout.without_repeats(0)[0].view(edit)


def _bias(edit: Editor, stacked: Stacked) -> Any:
    return stacked.bias and _stack(edit, stacked.bias)


def _input(edit: Editor, stacked: Stacked) -> ExpertInput[Node]:
    rounding = map_operands(stacked.rounding, lambda layout: _stack(edit, layout))
    return ExpertInput(rounding, stacked.order and edit.reshape(stacked.order, stacked.shape[::2]))


def _part(reader: Reader, half: Node) -> tuple[Node, Stacked, Digit, int]:
    """The matmul that `half` has some columns of, which those are, and the first of them."""
    *_, layout = sources(half)
    width = count(layout.base) // reader.pairs
    by_pair = layout.reshaped((reader.pairs, count(half) // reader.pairs))
    rows, columns = by_pair.dims
    is_plain = rows == Layout.whole(None, (reader.pairs, width)).dims[0] and len(columns) == 1
    require(is_plain and columns[0].stride, "the gate does not take columns of one pair's row")
    return flat(layout.base), reader.projection(layout.base), columns[0], by_pair.offset


def _gated(reader: Reader, op: GatedActivation[Node]) -> tuple[list[Stacked], Build]:
    (source, gate, gates, gate_start), (other, up, ups, up_start) = (
        _part(reader, half) for half in (op.gate, op.up)
    )
    alternate = Digit(gate.shape[1] // 2, 2)
    alternates = source is other and gates == ups == alternate and gate_start + up_start == 1
    parts = [gate.columns(gate_start, *gates), up.columns(up_start, *ups)]

    def build(edit: Editor) -> tuple[Projection[Node], int | None]:
        first, second = (_projection(edit, part, not alternates) for part in parts)
        if not alternates:
            return gated(op, first, second), None
        both = Projection(build_weight(edit, up.weight), second.epilogue)
        return gated(op, first, both), gate_start

    return parts, build


def _lone_activation(result: Node) -> tuple[Node, tuple[Any, ...]]:
    if calls(result, aten.relu):
        return first_input(result), (Activate("relu"),)
    if base := square_of(result):
        x, steps = _lone_activation(flat(base))
        return x, (*steps, Square())
    for node in upstream([result], lambda step: not is_routed_matmul(step)):
        if (found := lone_activation(node)) and uncast(found[0]) is result:
            return found[1], (found[2],)
    raise Decline(f"the experts' activation ends in {name_of(result)}, and is none that we know")


def _first_half(reader: Reader, hidden: Node) -> tuple[list[Stacked], Build]:
    hidden = flat(hidden)
    if op := producer(hidden, GatedActivation):
        return _gated(reader, op)
    x, steps = _lone_activation(hidden)
    up = reader.projection(x)
    return [up], lambda edit: (_projection(edit, up).then(*steps), None)


def _bounds(reader: Reader, down: Stacked) -> tuple[Any, str]:
    experts = down.shape[0]
    if reader.sorting is None:
        return unclamped(reader.ids, experts)  # type: ignore[arg-type]
    require(reader.limits <= {experts}, "it masks the ids of experts that exist")
    is_defined = down.is_masked or reader.sorting.is_in_bounds(experts)
    require(is_defined, "an id may be past the last expert, and nothing masks its row")
    return reader.sorting.ids, "skip"


def _repeated_rows(edit: Editor, x: Node, copies: int, sizes: list[Any]) -> Node:
    if copies > 1:
        by_token = edit.reshape(x, [-1, 1, sizes[1]])
        x = edit.expand(by_token, [-1, copies, -1])
    return edit.reshape(x, sizes)


def _match(matmul: Node, summed: WeightedSum) -> Match:
    total = summed.total
    require_no_gradients(matmul)
    require_supported(total)
    tokens, top_k, width = summed.sizes
    require(max(top_k, width) < SYMBOLIC, "its count of experts for a token is dynamic")
    reader = Reader(tokens * top_k, summed.sorting)
    down = reader.projection(summed.results)
    require(reader.matmuls[0] is matmul, "a routing weight comes from another expert")
    require(count(down.rows) == reader.pairs * down.shape[2], "a token's experts share a row")
    parts, build = _first_half(reader, down.rows)
    # An einsum gives a token's row to all of its experts at once.
    copies = 1 if summed.topk_weights else reader.pairs * parts[0].shape[2] // count(parts[0].rows)
    require(copies < SYMBOLIC, "its count of experts for a token is dynamic")
    x, *others = (reader.tokens(part, top_k * copies) for part in parts)
    require(all(same_values(x, other) for other in others), "gate and up have different inputs")
    require(parts[0].order is parts[-1].order, "gate and up are in different activation orders")
    require(parts[0].rounding == parts[-1].rounding, "gate and up round their inputs differently")
    is_aligned = all(part.shape[:2] == down.shape[::2] for part in parts)
    require(is_aligned and down.shape[1] == width, "its matmuls differ in their sizes")
    require(len(set(map(dtype, reader.matmuls))) == 1, "its matmuls differ in dtype")
    ids, bounds = _bounds(reader, down)
    root = with_rounding(total)
    root = root if dtype(root) in FLOATS else total
    require_supported(root, x, summed.topk_weights, matmul)
    require_supported(x, ids, floats=False)

    def rewrite(edit: Editor) -> None:
        rows = edit.find_sizes([value(total).numel() // width])
        up, gate_parity = build(edit)
        topk_weights = summed.topk_weights or edit.full(rows, 1.0, dtype(root), beside=root)
        call = Experts(
            x=_repeated_rows(edit, x, copies, [*rows, parts[0].shape[2]]),
            ids=edit.reshape(ids, [*rows, top_k]),
            topk_weights=edit.reshape(topk_weights, [*rows, top_k]),
            up=up,
            gate_parity=gate_parity,
            down=build_weight(edit, down.weight),
            down_bias=_bias(edit, down),
            up_input=_input(edit, parts[0]),
            down_input=_input(edit, down),
            bounds=bounds,
            dtype=dtype(total if summed.start else root),
            dot_dtype=dtype(matmul),
        )
        (result,) = edit.op(call)
        if summed.start is not None:
            result = edit.cast(edit.call(aten.add.Tensor, summed.start, result), dtype(root))
        edit.replace(root, result)

    found = Match(root=root, inputs=[x, ids, summed.topk_weights, summed.start], rewrite=rewrite)
    inside = found.interior()
    results = descendants(reader.matmuls, inside)
    require_private(results - {root}, {root, *inside}, "an expert's result is")
    for node in filter(is_tensor, sorted(results)):
        is_fine = is_as_fine(dtype(node), dtype(matmul))
        require(is_fine, f"it rounds to {dtype(node)} part of the way")
    return found


def _match_alone(matmul: Node) -> Match | None:
    try:
        require(calls(matmul, aten.bmm), "a grouped matmul copies no weights")
        return _match(matmul, without_a_sum(matmul))
    except Decline:
        return None


@rule("experts", Stage.PATTERN, aten.bmm.default, aten._grouped_mm.default, GROUPED_MM_FALLBACK)
def match(matmul: Node) -> Match | None:
    if not is_routed_matmul(matmul):
        return None
    require_supported(matmul)
    try:
        summed = sum_after(matmul)
        return _match(matmul, summed) if summed else _match_alone(matmul)
    except Decline as decline:
        if (alone := _match_alone(matmul)) is None:
            raise
        return dataclasses.replace(alone, left_out=f"{decline}, so only their matmuls are fused")
