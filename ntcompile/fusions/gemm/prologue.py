"""norm(x) @ weight.T  ->  the norm as the matmul's prologue"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.fx import Node

from ntcompile.fusions.norms import require_constant_eps
from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import calls, shape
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


def _match_shared(node: Node, norm: Normalize[Node], matmuls: list[Node]) -> Match:
    """The first matmul that can take the norm's place computes it, also for the other readers."""
    require(norm.residual is None, "the norm is also used elsewhere")
    normed = outputs_of(node)[0]
    for matmul in sorted(matmuls):
        call: Any = as_op(matmul, Gemm)
        late = late_inputs(call.operands[1:], node) if _reads_only_as_x(call, normed) else None
        if late is not None:
            break
    else:
        raise Decline("the norm is also used elsewhere, before the matmul's operands are ready")

    def rewrite(edit: Editor) -> None:
        edit = edit.at(node, like=matmul, late=late)
        shared = Prologue(norm=norm.norm, is_shared=True)
        x = edit.reshape(norm.x, shape(call.x))
        edit.replace(normed, edit.replace_call(matmul, replace(call, x=x, prologue=shared))[-1])

    return Match(root=node, rewrite=rewrite)


@rule("linear_norm", Stage.FUSION, Normalize)
def match(node: Node) -> Match | None:
    norm = call_at(node)
    outputs = outputs_of(node)
    matmuls = list(readers(outputs[0], is_reshape)) if 0 in outputs else []
    if not any(calls(matmul, Gemm.overload) for matmul in matmuls):
        return None
    require_constant_eps(norm)
    gemms: list[Any] = [as_op(matmul, Gemm) for matmul in matmuls]
    takers = [call for call in gemms if _reads_only_as_x(call, outputs[0])]
    whole_rows = all(known(shape(call.x)[1] == shape(norm.x)[-1]) for call in takers)
    require(whole_rows, "the norm is over a part of each row")
    if len(takers) < len(gemms):
        return _match_shared(node, norm, matmuls)
    if norm.residual is not None:
        require(len(gemms) == 1, "several launches would each compute the sum before the norm")
        later = all(user > matmuls[0] for user in outputs[1].users) if 1 in outputs else True
        require(later, "the sum before the norm is used before the matmul")

    def rewrite(edit: Editor) -> None:
        for matmul, call in zip(matmuls, gemms):
            here = edit.at(matmul)
            x, residual = (n and here.reshape(n, shape(call.x)) for n in (norm.x, norm.residual))
            prologue = Prologue(norm=norm.norm, first=norm.first, residual=residual)
            if residual is None:
                edit.update(matmul, x=x, prologue=prologue)
                continue
            *_, total = here.replace_call(matmul, replace(call, x=x, prologue=prologue))
            if 1 in outputs:
                here.replace(outputs[1], total)

    return Match(root=node, rewrite=rewrite)
