"""rms_norm(x - mean(x))  ->  layer_norm(x)"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import as_op, outputs_of, shape, value
from ntcompile.fx.rule import Match, Rule, Stage, require, require_no_gradients, require_supported
from ntcompile.fx.search import users
from ntcompile.fx.sizes import known
from ntcompile.ops import LayerNorm, RmsNorm
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.patterns.layer_norm import uncentred


def match(node: Node) -> Match | None:
    norm: Any = as_op(node, RmsNorm)
    if (x := uncentred(norm.x)) is None:
        return None
    require_no_gradients(node)
    require(users(norm.x) == [node], "the centred values are also used elsewhere")
    require(not known(shape(x)[-1] > MAX_WHOLE_ROW), f"its rows are longer than {MAX_WHOLE_ROW}")
    require_supported([value(x)])

    def rewrite(edit: Editor) -> None:
        call = LayerNorm(**dataclasses.replace(norm, x=x).arguments())
        edit.replace(outputs_of(node)[0], *edit.op(call))

    return Match(root=node, rewrite=rewrite)


RULES = [Rule("centred_norm", Stage.FUSION, (RmsNorm.overload,), match)]
