"""Give Inductor the matmuls that we leave, as `coordinate_descent_tuning` would have traced them.

That setting turns a matmul of one row or column into a sum while the graph is traced. No rule would
find it there, so the backend traces without it.
"""

from __future__ import annotations

from torch.fx import Node, map_arg

from ntcompile._compat import inductor
from ntcompile._compat.fx import faking
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, shape, value
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.sizes import known


@rule("descent", Stage.CLEAN_UP, aten.mm.default, aten.bmm.default)
def match(matmul: Node) -> Match | None:
    if not any(known(size == 1) for size in shape(matmul)[-2:]):
        return None
    operands = map_arg(matmul.args, value)
    with faking(operands), inductor.config.patch(coordinate_descent_tuning=True):
        traced = inductor.trace(matmul.target, operands).graph  # type: ignore[arg-type]
    if any(calls(node, matmul.target) for node in traced.nodes):
        return None

    def rewrite(edit: Editor) -> None:
        edit.replace(matmul, edit.inline(traced, matmul.args))

    return Match(root=matmul, rewrite=rewrite)
