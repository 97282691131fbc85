"""A gate of which only one side is a matmul  ->  that matmul's epilogue"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ntcompile.fusions.gemm.outputs import GemmOutput
from ntcompile.fx.checks import require_same_precision, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, shape, tensor_pairs
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import exact, uncast, widened
from ntcompile.ops import GatedActivation
from ntcompile.ops.gemm.epilogues import Activate, Multiply, SigmoidGate


def _lone_matmul(side: Node, other: Node, gate: Node) -> GemmOutput | None:
    matmul = GemmOutput.of(side)
    is_lone = matmul and matmul.is_alone and matmul.output is not exact(other)
    return matmul if matmul and is_lone and matmul.feeds_only([gate]) else None


@rule("linear_gate", Stage.FUSION, GatedActivation)
def match_activated(node: Node) -> Match | None:
    """activation(x @ weight.T) * up"""
    op = call_at(node)
    is_plain = (op.gate_max, op.up_min, op.up_max, op.up_shift) == (None, None, None, 0)
    if not is_plain or (matmul := _lone_matmul(op.gate, op.up, node)) is None:
        return None

    def rewrite(edit: Editor) -> None:
        up: Any = edit.reshape(op.up, shape(matmul.output))
        matmul.extend(edit, outputs_of(node)[0], Activate(op.activation, op.slope), Multiply(up))

    return Match(root=node, rewrite=rewrite)


def _with_sigmoid(product: Node, result: Node, logits: Node) -> Match | None:
    matmul = _lone_matmul(result, logits, product)
    # With many rows Inductor may fuse the gate into the next step.
    if not (matmul and matmul.has_few_rows and equal(shape(result), shape(product))):
        return None
    rows, width = shape(matmul.output)
    *leading, last = shape(result) or [None]
    is_column = known(last == width) and equal(shape(logits), [*leading, 1])
    if not (is_column or equal(shape(logits), shape(result))):
        return None

    def rewrite(edit: Editor) -> None:
        gate = SigmoidGate(edit.reshape(logits, [rows, 1 if is_column else width]))
        matmul.extend(edit, product, gate)

    found = Match(root=product, inputs=[result, logits], rewrite=rewrite)
    require_supported(product, logits)
    require_same_precision(found)
    return found


@rule("linear_gate", Stage.FUSION, aten.mul.Tensor)
def match_sigmoid(product: Node) -> Match | None:
    """(x @ weight.T) * sigmoid(logits), with a logit for each element or for each row"""
    for result, factor in tensor_pairs(product):
        if calls(sigmoid := uncast(factor), aten.sigmoid):
            return _with_sigmoid(product, result, widened(first_input(sigmoid)))
    return None
