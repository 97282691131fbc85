"""total = x + residual; rms_norm(total)  ->  one launch that gives both"""

from __future__ import annotations

import dataclasses

from torch.fx import Graph

from ntcompile.fx.editing import Editor, hoist
from ntcompile.fx.nodes import (
    FLOATS,
    as_op,
    aten,
    calls,
    calls_of,
    dtype,
    is_tensor,
    operands,
    outputs_of,
    shape,
    value,
)
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import same_strides
from ntcompile.ops import RmsNorm


def fuse(graph: Graph) -> None:
    for node in calls_of(graph, RmsNorm.overload):
        norm = as_op(node, RmsNorm)
        if norm is None or not calls(norm.x, aten.add.Tensor) or not (parts := operands(norm.x)):
            continue
        total, normed = norm.x, outputs_of(node)[0]
        alike = all(
            is_tensor(part) and equal(shape(part), shape(total)) and dtype(part) in FLOATS
            for part in parts
        )
        same_layout = same_strides(shape(total), value(total).stride(), value(normed).stride())
        same_block = total.meta.get("ac_graph_id") == node.meta.get("ac_graph_id")
        # The sum may be used before the norm, so the op goes where the sum was.
        if alike and same_layout and same_block and hoist([norm.weight], total):
            edit = Editor(total, like=node)
            outputs = edit.op(dataclasses.replace(norm, x=parts[0], residual=parts[1]))
            total.replace_all_uses_with(outputs[1])
            edit.replace(normed, outputs[0])
