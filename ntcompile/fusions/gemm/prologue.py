"""rms_norm(x) @ weight.T  ->  the norm as the product's prologue"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import as_op, calls, outputs_of, shape
from ntcompile.fx.rule import Match, Rule, Stage, require
from ntcompile.fx.sizes import known
from ntcompile.fx.views import is_reshape, readers, skip_while
from ntcompile.lowerings.gemm.prologues import RmsNormed
from ntcompile.ops import Gemm, RmsNorm


def _reads_only_as_x(call: Gemm[Any] | None, normed: Node) -> bool:
    if call is None or call.prologue is not None:
        return False
    x, *others = (skip_while(operand, is_reshape) for operand in call.operands)
    return x is normed and normed not in others


def match(node: Node) -> Match | None:
    norm: Any = as_op(node, RmsNorm)
    normed = outputs_of(node)[0]
    products = readers(normed)
    if not any(calls(product, Gemm.overload) for product in products):
        return None
    gemms: list[Any] = [as_op(product, Gemm) for product in products]
    require(
        all(_reads_only_as_x(call, normed) for call in gemms), "the norm is also used elsewhere"
    )
    whole_rows = all(known(shape(call.x)[1] == shape(norm.x)[-1]) for call in gemms)
    require(whole_rows, "the norm is over a part of each row")

    def rewrite(edit: Editor) -> None:
        prologue = RmsNormed(weight=norm.weight, eps=norm.eps, offset=norm.offset, dtype=norm.dtype)
        for product, call in zip(products, gemms):
            here = edit.at(product)
            x = here.reshape(norm.x, here.find_sizes(shape(call.x)))
            edit.update(product, x=x, prologue=prologue)

    return Match(root=node, rewrite=rewrite)


RULES = [Rule("linear_norm", Stage.FUSION, (RmsNorm.overload,), match)]
