"""x @ weight.T + residual, or experts(x) + residual  ->  the sum as that op's epilogue"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node

from ntcompile.fusions.gemm.outputs import GemmOutput, require_short
from ntcompile.fx.checks import require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, dtype, operands, shape, tensor_pairs
from ntcompile.fx.our_ops import call_at, producer
from ntcompile.fx.rule import Match, Stage, first_match, require, rule
from ntcompile.fx.search import first_input, users, walk_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import exact, is_exact, widened
from ntcompile.ops import Experts
from ntcompile.ops.gemm.epilogues import Add


def _with_residual(total: Node, output: Node, other: Node, extend: Callable[..., None]) -> Match:
    require(all(equal(shape(n), shape(total)) for n in operands(total)), "the sum broadcasts")
    require_supported(total, output, other)

    def rewrite(edit: Editor) -> None:
        extend(edit, total, Add(edit.reshape(widened(other), shape(output))))

    return Match(root=total, rewrite=rewrite)


@rule("linear_residual", Stage.FUSION, aten.add.Tensor)
def match_matmul(total: Node) -> Match | None:
    def match_pair(pair: tuple[Node, Node]) -> Match | None:
        matmul, second = map(GemmOutput.of, pair)
        if matmul is None:
            return None
        require(matmul.is_alone, "the matmul shares its launch with others")
        is_twice = second and second.output is matmul.output
        require(matmul.feeds_only([total]) and not is_twice, "the matmul is also used elsewhere")
        return _with_residual(total, matmul.output, pair[1], matmul.extend)

    return first_match(match_pair, tensor_pairs(total))


@rule("experts_residual", Stage.FUSION, aten.add.Tensor)
def match_experts(total: Node) -> Match | None:
    pairs = (pair for pair in tensor_pairs(total) if producer(exact(pair[0]), Experts))
    if (pair := next(pairs, None)) is None:
        return None
    result, other = pair
    is_private = (
        all(len(users(n)) == 1 for n in walk_while(result, is_exact)) and other is not result
    )
    if not is_private and GemmOutput.of(other):
        return None  # The next layer's residual sum, which its matmul is offered.
    require(is_private, "the experts' result is also used elsewhere")

    def extend(edit: Editor, total: Node, step: Add) -> None:
        call = call_at(first_input(exact(result)))
        require_short(epilogue := (*call.epilogue, step))
        edit.replace(total, *edit.op(replace(call, epilogue=epilogue, dtype=dtype(total))))

    return _with_residual(total, exact(result), other, extend)
