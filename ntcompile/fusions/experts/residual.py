"""experts(x) + residual  ->  the sum as the experts' epilogue"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from torch.fx import Node

from ntcompile.fusions.gemm.products import Product, require_short
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, dtype, is_tensor, operands, producer, shape, value
from ntcompile.fx.rule import Match, Rule, Stage, require, require_supported
from ntcompile.fx.search import users, walk_while
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_exact, widened
from ntcompile.ops import Experts
from ntcompile.ops.gemm.epilogues import Add


def _take_in(total: Node, call: Experts[Node], chain: list[Node], other: Node) -> Match | None:
    result = chain[0]
    is_private = all(len(users(node)) == 1 for node in chain) and other is not result
    if not is_private and Product.of(other):
        return None  # The next layer's residual sum, which its matmul is offered.
    require(is_private, "the experts' result is also used elsewhere")
    require(all(equal(shape(n), shape(total)) for n in (result, other)), "the sum broadcasts")
    require_supported(map(value, (total, result, other)))

    def rewrite(edit: Editor) -> None:
        residual = edit.reshape(widened(other), edit.find_sizes(shape(chain[-1])))
        longer: Any = dataclasses.replace(
            call, epilogue=(*call.epilogue, Add(residual)), dtype=dtype(total)
        )
        require_short(longer.epilogue)
        edit.replace(total, *edit.op(longer))

    return Match(root=total, rewrite=rewrite)


def match(total: Node) -> Match | None:
    for result, other in itertools.permutations(filter(is_tensor, operands(total)), 2):
        chain = list(walk_while(result, is_exact))
        if call := producer(chain[-1], Experts):
            return _take_in(total, call, chain, other)
    return None


RULES = [Rule("experts_residual", Stage.FUSION, (aten.add.Tensor,), match)]
