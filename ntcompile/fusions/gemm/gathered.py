"""(stack[ids] * x[:, None]).sum(-1), where the weights are narrow  ->  ntcompile::gathered_gemm"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fusions.norms import require_constant_eps
from ntcompile.fx.checks import require_no_gradients, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_rows, same_values
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    reduces_rows,
    shape,
    tensor_pairs,
    value,
)
from ntcompile.fx.our_ops import call_at, outputs_of, producer
from ntcompile.fx.rule import Match, Stage, first_match, require, rule
from ntcompile.fx.search import BUDGET, first_input, readers, skip_while, users, walk_while
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import exact, is_reshape, is_widening, widened
from ntcompile.ops import Normalize
from ntcompile.ops.gemm.gathered import GatheredGemm
from ntcompile.ops.gemm.gemm import MAX_PROJECTIONS, MAX_RANK
from ntcompile.ops.norm import MAX_WHOLE_ROW


def _product(total: Node, weights: Node, x: Node) -> Match | None:
    if not calls(gather := widened(weights), aten.index):
        return None
    stack, (ids, *others) = first_input(gather), argument(gather, 1)
    is_by_row = is_tensor(ids) and value(ids).ndim == 1 and dtype(ids) in (torch.int32, torch.int64)
    if others or not (is_by_row and stack.op == "placeholder" and value(stack).ndim == 3):
        return None
    rows, outputs, width = shape(gather)
    is_narrow = known(outputs <= MAX_RANK) or known(width <= MAX_RANK)
    if not (is_narrow and known(rows > 0) and equal(shape(x), [rows, 1, width])):
        return None
    steps = (*walk_while(weights, is_widening), first_input(total))
    require(all(len(users(node)) == 1 for node in steps), "its weights are also used elsewhere")
    require(None not in map(static, shape(stack)), "the weights' sizes are dynamic")
    require(dtype(total) == dtype(steps[-1]) == torch.float32, "it does not multiply in float32")
    require_no_gradients(total)
    require_supported(stack, exact(x))
    require_supported(stack, ids, floats=False)

    def rewrite(edit: Editor) -> None:
        call = GatheredGemm(x=edit.reshape(exact(x), [rows, width]), ids=ids, stacks=(stack,))
        edit.replace(total, *edit.op(call))

    return Match(root=total, rewrite=rewrite)


@rule("gathered_linear", Stage.FUSION, aten.sum.dim_IntList)
def match_product(total: Node) -> Match | None:
    if not (calls(product := first_input(total), aten.mul) and reduces_rows(total)):
        return None
    return first_match(lambda pair: _product(total, *pair), tensor_pairs(product))


@rule("linear_group", Stage.FUSION, GatheredGemm)
def match_group(node: Node) -> Match | None:
    call = call_at(node)

    def is_open_sibling(other: Node) -> bool:
        if not (calls(other, GatheredGemm.overload) and other < node):
            return False
        group = call_at(other)
        is_alike = same_rows(group.x, call.x) and same_values(group.ids, call.ids)
        is_open = len(group.stacks) < MAX_PROJECTIONS
        return is_alike and is_open and equal(shape(group.stacks[0]), shape(call.stacks[0]))

    # An input may have thousands of readers.
    neighbours = itertools.islice(readers(skip_while(call.x, is_reshape), is_reshape), BUDGET)
    if (first := next(filter(is_open_sibling, neighbours), None)) is None:
        return None

    def rewrite(edit: Editor) -> None:
        edit, group = edit.at(first), call_at(first)
        joined = replace(group, stacks=group.stacks + call.stacks)
        edit.replace(outputs_of(node)[0], edit.replace_call(first, joined)[-1])

    return Match(root=node, rewrite=rewrite)


@rule("linear_norm", Stage.FUSION, GatheredGemm)
def match_norm(node: Node) -> Match | None:
    """It computes the norm for the base matmuls too, so an adapter adds no launch there."""
    call = call_at(node)
    normed = skip_while(call.x, is_reshape)
    if call.norm is not None or (norm := producer(normed, Normalize)) is None:
        return None
    place, width = first_input(normed), shape(call.x)[1]
    is_lone = len(value(place)) == 1 and not (norm.first or norm.addend or norm.last_scale)
    is_whole = known(width == shape(norm.x)[-1]) and known(width <= MAX_WHOLE_ROW)
    if not (is_lone and is_whole) or (late := late_inputs([call.ids], place)) is None:
        return None
    require_constant_eps(norm)

    def rewrite(edit: Editor) -> None:
        edit = edit.at(place, like=node, late=late)
        x: Any = edit.reshape(norm.x, shape(call.x))
        results = edit.replace_call(node, replace(call, x=x, norm=norm.norm))
        edit.replace(normed, results[-1])

    return Match(root=node, rewrite=rewrite)
