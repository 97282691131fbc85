"""F.cross_entropy(x @ weight.T, labels)  ->  ntcompile::linear_cross_entropy

The op has a backward of its own, so it goes into Dynamo's graph, before autograd has traced theirs.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.fx import switches_grad_mode
from ntcompile.fx.checks import require_plain_autograd, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import is_dense
from ntcompile.fx.nodes import aten, dtype, shape, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.sizes import equal
from ntcompile.ops import LinearCrossEntropy
from ntcompile.ops.cross_entropy import TRAINABLE, taken_in_forward
from ntcompile.patterns.cross_entropy.logits import NOT_A_BIAS
from ntcompile.patterns.cross_entropy.losses import LOSSES, Loss, read_loss


def _operands(edit: Editor, found: Loss) -> list[Any]:
    """x as a row for each loss, the weight as (N, K), and the bias."""
    logits, matmul = found.logits, found.logits.steps[0]

    def as_read(operand: Node, reader: Node) -> Node:
        # The program may write to it before the loss. Inductor drops the copy again.
        return edit.at(reader).call(aten.to.dtype, operand, dtype(matmul), False, True)

    x, weight = as_read(logits.x, matmul), as_read(logits.weight, matmul)
    width = edit.size(x, -1)
    # Through rows and back, so that its gradient is dense in its own order, as a matmul's is.
    rows = edit.call(aten.reshape.default, x, [-1, width])
    x = edit.call(aten.reshape.default, rows, edit.find_sizes(shape(x)))
    for move in logits.moves:
        x = move.apply(edit, x)
    x = edit.call(aten.movedim.int, x, logits.class_dim, -1)
    if found.rows is not None:
        x = edit.call(operator.getitem, x, found.rows)
        x = edit.expand(x, [*edit.find_sizes(shape(edit.place)), width])
    bias = logits.bias and as_read(logits.bias, logits.bias_step or matmul)
    return [
        edit.call(aten.reshape.default, x, [-1, width]),
        edit.call(aten.t.default, weight) if logits.is_transposed else weight,
        bias and edit.call(aten.reshape.default, bias, [-1]),
    ]


def _labels(edit: Editor, found: Loss, classes: Any) -> Node:
    """One for each loss."""
    labels = edit.call(aten.to.dtype, found.labels, torch.int64)
    if found.rows is not None:
        labels = edit.expand(labels, shape(edit.place))
    labels = edit.call(aten.reshape.default, labels, [-1])
    return labels if found.wrap is None else found.wrap(edit, labels, classes)


def _assert_in_bounds(edit: Editor, labels: Node, is_counted: Node | None, classes: Any) -> None:
    is_wrong = edit.call(
        aten.logical_or.default,
        edit.call(aten.lt.Scalar, labels, 0),
        edit.call(aten.ge.Scalar, labels, classes),
    )
    if is_counted is not None:
        is_wrong = edit.call(aten.logical_and.default, is_wrong, is_counted)
    is_fine = edit.call(aten.logical_not.default, edit.call(aten.any.default, is_wrong))
    edit.call(aten._assert_async.msg, is_fine, "a label of cross_entropy is out of bounds")


def _mean(edit: Editor, total: Node, is_counted: Node) -> Node:
    """With no label to count it is NaN, and its gradients are still zeros."""
    count = edit.call(aten.sum.default, is_counted)
    mean = edit.call(aten.div.Tensor, total, edit.call(aten.clamp_min.default, count, 1))
    return edit.call(aten.where.ScalarOther, edit.call(aten.gt.Scalar, count, 0), mean, math.nan)


@rule("linear_cross_entropy", Stage.PRESERVE, *LOSSES)
def match(loss: Node) -> Match | None:
    if (found := read_loss(loss)) is None:
        return None
    logits, labels, reduction = found.logits, found.labels, found.reduction
    matmul = logits.steps[0]
    classes = shape(matmul)[-1]
    require(not value(labels).is_floating_point(), "its targets are not class indices")
    require(dtype(labels) == torch.int64 or found.is_negated, f"its labels are {dtype(labels)}")
    if logits.bias is not None:
        row = [value(logits.bias).numel(), *shape(logits.bias)[-1:]]
        require(equal(row, [classes, classes]), NOT_A_BIAS)
    tensors = [node for node in (logits.x, logits.weight, logits.bias) if node is not None]
    require_plain_autograd(loss, map(value, (*tensors, labels)))
    require_supported(loss, *logits.steps, *tensors)
    require_supported(loss, labels, floats=False)
    logits.require_private(loss)
    between = (node for node in loss.graph.nodes if matmul < node < loss)
    require(not any(map(switches_grad_mode, between)), "gradients are off for a part of it")
    trains = value(loss).requires_grad
    # Autograd lays its gradient out by those gaps, which our copy of it does not have.
    has_gaps = not any(is_dense(logits.weight, order) for order in ((0, 1), (1, 0)))
    require(not (has_gaps and value(logits.weight).requires_grad), "its trained weight has gaps")

    def rewrite(edit: Editor) -> None:
        x, weight, bias = _operands(edit, found)
        flat = _labels(edit, found, edit.size(weight, 0))
        ignores = found.ignore_index is not None
        ignore_index = -1 if found.ignore_index is None else found.ignore_index
        is_counted = edit.call(aten.ne.Scalar, flat, ignore_index)
        _assert_in_bounds(edit, flat, is_counted if ignores else None, edit.size(weight, 0))
        trained = [name for name, n in zip(TRAINABLE, tensors) if trains and value(n).requires_grad]
        call = LinearCrossEntropy(
            x=x,
            weight=weight,
            bias=bias,
            labels=flat,
            scale=logits.scale,
            softcap=logits.softcap,
            ignore_index=ignore_index,
            label_smoothing=found.smoothing,
            summed=reduction != "none",
            wanted=taken_in_forward(trained, summed=reduction != "none"),
        )
        result = edit.op(call)[0]
        if reduction == "mean":
            result = _mean(edit, result, is_counted)
        if found.is_negated:
            result = edit.call(aten.neg.default, result)
        result = edit.call(aten.reshape.default, result, edit.find_sizes(shape(loss)))
        result = edit.call(aten.to.dtype, result, dtype(loss), False, True)
        result.meta = dict(loss.meta)
        edit.substitute(loss, result)
        edit.remove(loss)

    return Match(root=loss, rewrite=rewrite)


@rule("linear_cross_entropy", Stage.PATTERN, LinearCrossEntropy)
def match_traced(node: Node) -> Match:
    """Autograd is done with the op, so it keeps the gradients that the backward reads."""
    call = call_at(node)
    read = {index: old for index, old in sorted(outputs_of(node).items()) if index}

    def rewrite(edit: Editor) -> None:
        wanted = " ".join(call.wanted.split()[index - 1] for index in read)
        loss, *grads = edit.op(dataclasses.replace(call, wanted=wanted))
        new = {0: loss, **dict(zip(read, grads))}
        for index, old in outputs_of(node).items():
            edit.replace(old, new[index])

    return Match(root=node, rewrite=rewrite)
