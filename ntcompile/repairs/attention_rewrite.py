"""Keep Inductor's own attention rewrite from the subgraphs that it would compute wrongly.

Its patterns ignore every dimension and constant that they do not capture, so they take a softmax
over any axis, any scale and any fill for SDPA's. Here they are tried with those checked. Every
softmax that is left is then respelled, so that they do not match it later.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from ntcompile._compat import inductor
from ntcompile.fx.algebra import close
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    calls_of,
    dtype,
    is_tensor,
    reduces_rows,
    shape,
    value,
)
from ntcompile.fx.scalars import as_stored, constant
from ntcompile.fx.search import first_input, skip_while, upstream
from ntcompile.fx.sizes import hint, static
from ntcompile.fx.views import holds, is_view, keeps_columns
from ntcompile.repairs import repair


def _is_default_scale(divisor: Node | float, head_size: Any) -> bool:
    number = constant(divisor)
    if number is None or static(head_size) is None:
        return False
    root = math.sqrt(hint(head_size) or 0)
    return close(number, as_stored(root, dtype(divisor)) if is_tensor(divisor) else root)  # type: ignore[arg-type]


def _is_as_assumed(node: Node, match: inductor.Match, key_matmul: Node) -> bool:
    """Whether a step has the arguments that every pattern takes for granted."""
    captured, other = match.kwargs, argument(node, 1)
    numbers = [number for name, number in captured.items() if "scale" in name]
    if calls(node, aten.amax, aten.sum):
        return reduces_rows(node) and argument(node, 2, "keepdim", False)
    if calls(node, aten.permute):
        rank = value(node).ndim
        dims = [dim % rank for dim in other]
        transposes_keys = node is skip_while(key_matmul.args[1], _is_not_permute)
        return dims == ([*range(rank - 2), rank - 1, rank - 2] if transposes_keys else [0, 2, 1, 3])
    if calls(node, aten.view) and dtype(node) != torch.bool:
        return keeps_columns(node)
    if calls(node, aten.view):  # A mask of padding.
        return shape(node)[1:3] == [1, 1]
    if calls(node, aten.div) and not calls(first_input(node), aten.exp):
        is_captured = isinstance(other, (int, float)) and other in numbers
        return is_captured or _is_default_scale(other, shape(first_input(key_matmul))[-1])
    if calls(node, aten.mul) and isinstance(other, (int, float)):
        kept = 1 - captured.get("dropout_p", 0)
        follows_dropout = calls(first_input(node), aten.mul)
        return close(other * kept, 1) if follows_dropout else other in numbers
    if calls(node, aten.add):  # A bool mask would select, and a narrower one may overflow.
        return is_tensor(other) and holds(dtype(key_matmul), dtype(other))
    if calls(node, aten.where):  # Under a finite fill, a row with no key is a mean and not zero.
        return -math.inf in map(constant, node.args[1:])
    if calls(node, aten.eq):
        return other == 0
    return True


def _is_not_permute(node: Any) -> bool:
    return not calls(node, aten.permute) and (is_view(node) or calls(node, aten.clone))


def _is_right(match: inductor.Match) -> bool:
    if not {"query", "key", "value"} <= match.kwargs.keys():
        return False
    matched = set(match.nodes)
    to_result = upstream([match.output_nodes()[0]], matched.__contains__)  # type: ignore[list-item]
    nodes = [node for node in to_result if node in matched]
    matmuls = sorted(node for node in nodes if calls(node, aten.bmm))
    return len(matmuls) == 2 and all(_is_as_assumed(node, match, matmuls[0]) for node in nodes)


def _test_for_zero_twice(graph: Graph) -> None:
    """Some patterns read `mask == 0` as `mask != 1`, so give them a mask of zeros and ones."""
    for test in calls_of(graph, aten.eq.Scalar):
        mask = first_input(test)
        if argument(test, 1) == 0 and dtype(mask) != torch.bool and value(mask).ndim == 2:
            edit = Editor(test)
            test.update_arg(0, edit.cast(edit.call(aten.ne.Scalar, mask, 0), dtype(mask)))


def _softmaxes(graph: Graph) -> list[Node]:
    return [node for node in calls_of(graph, aten.div.Tensor) if calls(first_input(node), aten.exp)]


@repair("torch", fixed_by=None)
def allow_only_where_right(graph: Graph) -> None:
    if not (
        inductor.config.pattern_matcher and any(calls_of(graph, aten.bmm)) and _softmaxes(graph)
    ):
        return
    try:
        _test_for_zero_twice(graph)
        inductor.apply_joint_patterns(graph.owning_module, _is_right)
    finally:
        for softmax in _softmaxes(graph):
            softmax.target, softmax.kwargs = aten.div.Tensor_mode, {"rounding_mode": None}
