"""rms_norm(x - mean(x))  ->  layer_norm(x)"""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from ntcompile.fx.checks import require_no_gradients, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import shape
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Rule, Stage, require
from ntcompile.fx.search import users
from ntcompile.fx.sizes import known
from ntcompile.ops import LayerNorm, RmsNorm
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.patterns.layer_norm import uncentred


def match(node: Node) -> Match | None:
    norm = call_at(node)
    if (x := uncentred(norm.x)) is None:
        return None
    require_no_gradients(node)
    require(users(norm.x) == [node], "the centred values are also used elsewhere")
    require(not known(shape(x)[-1] > MAX_WHOLE_ROW), f"its rows are longer than {MAX_WHOLE_ROW}")
    require_supported(x)

    def rewrite(edit: Editor) -> None:
        call = LayerNorm(**dataclasses.replace(norm, x=x).arguments())
        edit.replace(outputs_of(node)[0], *edit.op(call))

    return Match(root=node, rewrite=rewrite)


RULES = [Rule("centred_norm", Stage.FUSION, (RmsNorm.overload,), match)]
