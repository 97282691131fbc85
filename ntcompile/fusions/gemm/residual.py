"""x @ weight.T + residual  ->  the sum as the product's epilogue"""

from __future__ import annotations

import itertools

from torch.fx import Node

from ntcompile.fusions.gemm.products import Product
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, is_tensor, operands, shape, value
from ntcompile.fx.rule import Decline, Match, Rule, Stage, require, require_supported
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import widened
from ntcompile.ops.gemm.epilogues import Add


def _take_in(total: Node, product: Product, other: Node) -> Match:
    require(product.is_alone, "the product shares its launch with others")
    is_twice = (second := Product.of(other)) and second.output is product.output
    require(product.feeds_only([total]) and not is_twice, "the product is also used elsewhere")
    require(all(equal(shape(n), shape(total)) for n in operands(total)), "the sum broadcasts")
    require_supported(map(value, (total, product.output, other)))

    def rewrite(edit: Editor) -> None:
        residual = edit.reshape(widened(other), edit.find_sizes(shape(product.output)))
        product.extend(edit, total, Add(residual))

    return Match(root=total, rewrite=rewrite)


def match(total: Node) -> Match | None:
    near_miss = None
    for result, other in itertools.permutations(filter(is_tensor, operands(total)), 2):
        if product := Product.of(result):
            try:
                return _take_in(total, product, other)
            except Decline as decline:
                near_miss = decline
    if near_miss is not None:
        raise near_miss
    return None


RULES = [Rule("linear_residual", Stage.FUSION, (aten.add.Tensor,), match)]
