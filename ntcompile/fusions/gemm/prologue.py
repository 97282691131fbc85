"""norm(x) @ weight.T  ->  the norm as the matmul's prologue"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.fx import Node

from ntcompile.fusions.norms import require_constant_eps
from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import calls, shape, value
from ntcompile.fx.our_ops import as_op, call_at, outputs_of
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.search import readers, skip_while
from ntcompile.fx.sizes import known
from ntcompile.fx.views import is_reshape
from ntcompile.ops import Gemm, Normalize
from ntcompile.ops.gemm.prologues import Prologue


def _reads_only_as_x(call: Gemm[Any] | None, normed: Node) -> bool:
    if call is None or call.prologue is not None:
        return False
    x, *others = (skip_while(operand, is_reshape) for operand in call.operands)
    return x is normed and normed not in others


def _as_prologue(
    edit: Editor, norm: Normalize[Node], call: Gemm[Node], is_shared: bool
) -> tuple[Any, Prologue[Node]]:
    """The matmul's new x, and its prologue."""
    terms = (norm.x, norm.residual, norm.addend)
    x, residual, addend = (term and edit.reshape(term, shape(call.x)) for term in terms)
    return x, Prologue.of(replace(norm, residual=residual, addend=addend), is_shared)


def _match_once(node: Node, norm: Normalize[Node], uses: list[Node]) -> Match:
    """The first matmul that can take the norm's place computes it, and gives what others read."""
    outputs = outputs_of(node)
    for matmul in sorted(uses):
        call: Any = as_op(matmul, Gemm)
        is_taker = _reads_only_as_x(call, outputs[0])
        if is_taker and (late := late_inputs(call.operands[1:], node)) is not None:
            break
    else:
        raise Decline("the norm is also used elsewhere, before the matmul's operands are ready")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(node, like=matmul, late=late)
        x, prologue = _as_prologue(edit, norm, call, is_shared=len(uses) > 1)
        results = edit.replace_call(matmul, replace(call, x=x, prologue=prologue))
        places = prologue.further_outputs(list(range(len(value(node)))))
        for place, result in zip(places, results[len(call.projections) :], strict=True):
            if place in outputs:
                edit.replace(outputs[place], result)

    return Match(root=node, rewrite=rewrite)


@rule("linear_norm", Stage.FUSION, Normalize)
def match(node: Node) -> Match | None:
    norm = call_at(node)
    outputs = outputs_of(node)
    matmuls = list(readers(outputs[0], is_reshape)) if 0 in outputs else []
    if not any(calls(matmul, Gemm.overload) for matmul in matmuls):
        return None
    require_constant_eps(norm)
    if norm.residual_norm is not None or None not in (norm.residual, norm.addend):
        return None  # Each program would go over its rows three times.
    gemms: list[Any] = [as_op(matmul, Gemm) for matmul in matmuls]
    takers = [call for call in gemms if _reads_only_as_x(call, outputs[0])]
    whole_rows = all(known(shape(call.x)[1] == shape(norm.x)[-1]) for call in takers)
    require(whole_rows, "the norm is over a part of each row")
    if len(takers) < len(gemms) or norm.residual is not None:
        return _match_once(node, norm, matmuls)

    def rewrite(edit: Editor) -> None:
        for matmul, call in zip(matmuls, gemms):
            x, prologue = _as_prologue(edit.at(matmul), norm, call, is_shared=False)
            edit.update(matmul, x=x, prologue=prologue)

    return Match(root=node, rewrite=rewrite)
