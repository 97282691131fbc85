"""With one or two tokens, a shared expert takes no launch of its own.

Its first matmul joins the router's, which is too small to keep the memory busy. Its second joins
that of the other experts.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ntcompile.fusions.gemm.group import join
from ntcompile.fusions.gemm.outputs import GemmOutput, matmuls_of
from ntcompile.fx.geometry import same_rows
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import item_of, shape, value
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import exact
from ntcompile.ops import Experts, Gemm, Route
from ntcompile.ops.experts import MAX_ROUTED_TOKENS, SharedExpert
from ntcompile.ops.gemm.epilogues import Add
from ntcompile.ops.gemm.gemm import MAX_PROJECTIONS
from ntcompile.ops.gemm.weights import Dense


def _is_simple(call: Gemm[Node]) -> bool:
    """Whether its weights take the same tiles as any others. Few rows multiply in float32."""
    weights = [weight.map(value) for weight in call.weights]
    is_dense = all(isinstance(weight, Dense) and not weight.is_transposed for weight in weights)
    is_few = known(shape(call.x)[0] <= MAX_ROUTED_TOKENS)
    return is_few and is_dense and call.prologue is None and not call.has_adapter


@rule("experts_shared", Stage.FUSION, Route)
def match_up(node: Node) -> Match | None:
    router = item_of(exact(call_at(node).logits), None, Gemm.overload)
    if router is None or not _is_simple(own := call_at(router)):
        return None
    for matmul in matmuls_of(own.x):
        call = call_at(matmul)
        fits = len(own.projections + call.projections) <= MAX_PROJECTIONS
        if matmul is not router and fits and _is_simple(call) and same_rows(call.x, own.x):
            first, second = sorted((router, matmul))
            if (late := late_inputs(call_at(second).operands[1:], first)) is not None:
                break
    else:
        return None
    return Match(root=node, rewrite=lambda edit: join(edit, first, second, late))


@rule("experts_shared", Stage.FUSION, Experts)
def match_down(node: Node) -> Match | None:
    experts = call_at(node)
    if experts.down.map(value).is_transposed:
        return None
    for step in experts.epilogue:
        matmul = GemmOutput.of(step.addend) if isinstance(step, Add) else None
        if not (matmul and matmul.is_alone and _is_simple(matmul.call)):
            continue
        is_once = [*map(exact, experts.operands)].count(matmul.output) == 1
        is_alike = equal(shape(matmul.output), shape(step.addend))
        if is_once and is_alike and matmul.feeds_only([node]) and len(matmul.call.weights) == 1:
            break
    else:
        return None
    shared: Any = SharedExpert(matmul.call.x, *matmul.call.projections)
    rest = tuple(other for other in experts.epilogue if other is not step)
    return Match(root=node, rewrite=lambda edit: edit.update(node, shared=shared, epilogue=rest))
