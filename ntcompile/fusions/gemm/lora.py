"""x @ weight.T + (t @ b.T) * scale, where t is narrow  ->  the adapter as the product's epilogue"""

from __future__ import annotations

import itertools

from torch.fx import Node

from ntcompile.fusions.gemm.products import Product
from ntcompile.fx.algebra import scaled
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, is_tensor, operands, shape, value
from ntcompile.fx.rule import (
    Match,
    Rule,
    Stage,
    require,
    require_private,
    require_same_precision,
    require_supported,
)
from ntcompile.fx.sizes import equal, known
from ntcompile.lowerings.gemm.epilogues import Add
from ntcompile.lowerings.gemm.weights import Dense
from ntcompile.ops.gemm import MAX_RANK, LowRank


def _is_adapter(adapter: Product, base: Product) -> bool:
    (projection,), rank = adapter.call.projections, shape(adapter.call.x)[1]
    is_bare = isinstance(projection.weight, Dense) and not projection.epilogue
    is_narrow = known(rank <= MAX_RANK) and known(4 * rank <= shape(base.call.x)[1])
    return is_bare and is_narrow and equal(shape(adapter.output), shape(base.output))


def match(total: Node) -> Match | None:
    for result, other in itertools.permutations(filter(is_tensor, operands(total)), 2):
        if (base := Product.of(result)) is None:
            continue
        scale, update = scaled(other)
        adapter = Product.of(update)
        if adapter and _is_adapter(adapter, base) and scale.is_number and scale.is_finite:
            break
    else:
        return None

    def rewrite(edit: Editor) -> None:
        (matrix,) = adapter.call.weights[0].operands
        base.extend(edit, total, Add(LowRank(adapter.call.x, matrix, float(scale))))

    found = Match(root=total, inputs=[result, update], rewrite=rewrite)
    inside = {total, *found.interior()}
    require(base.feeds_only([total]), "the product is also used without its adapter")
    require(adapter.feeds_only(inside), "the adapter's result is also used elsewhere")
    require_private(found.interior(), inside, "the adapter's result is")
    require(all(equal(shape(n), shape(total)) for n in (result, update)), "the sum broadcasts")
    require_supported([value(total)])
    require_same_precision(found)
    return found


RULES = [Rule("linear_lora", Stage.FUSION, (aten.add.Tensor,), match)]
