"""rounded(x) @ weight.T, where a module has declared the rounding  ->  one call"""

from __future__ import annotations

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import shape
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.ops import Gemm
from ntcompile.patterns.dequantize.declared import before_rounding


@rule("linear", Stage.FUSION, Gemm, fuses=False)
def match(node: Node) -> Match | None:
    call = call_at(node)
    x, rounding = before_rounding(call.x)
    if rounding is None or not all(weight.is_quantised for weight in call.weights):
        return None

    def rewrite(edit: Editor) -> None:
        edit.update(node, x=edit.reshape(x, shape(call.x)), rounding=rounding)

    return Match(root=node, rewrite=rewrite)
