"""The three matmuls of one chunk of a loss, in the shapes that cuBLAS is fast for."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ntcompile.lowerings.gemm.kernels.cublas import addmm
from ntcompile.runtime import Steps, TorchCall

# Wide loads, and cuBLAS's fastest kernels, need aligned rows. A vocabulary of 50,257 has none.
ROW_ALIGNMENT = 64
# For a number of classes that is no multiple of this, cuBLAS takes up to seven times as long.
_CLASS_ALIGNMENT = 8


def _class_ranges(classes: int) -> list[slice]:
    """All the classes, or an aligned number of them and then the last few."""
    aligned = classes - classes % ROW_ALIGNMENT
    if classes % _CLASS_ALIGNMENT == 0 or aligned == 0:
        return [slice(classes)]
    return [slice(aligned), slice(aligned, classes)]


def _addmm(beta: int, alpha: float, output: Tensor, left: Tensor, right: Tensor) -> None:
    if output.is_cuda and output.dtype != left.dtype:
        torch.addmm(output, left, right, output.dtype, beta=beta, alpha=alpha, out=output)
    else:
        output.addmm_(left.to(output.dtype), right.to(output.dtype), beta=beta, alpha=alpha)


def _matmul(
    output: Tensor, left: Tensor, right: Tensor, accumulates: bool = False, scale: float = 1.0
) -> TorchCall:
    return TorchCall(functools.partial(_addmm, int(accumulates), scale), (output, left, right))


def padded_for_a_bias(
    weight: Tensor, bias: Tensor | None, length: int
) -> tuple[Steps, Tensor, Tensor | None]:
    """The weight and the bias for `logit_steps`, after the steps that pad them to `length` classes.

    Only for a contiguous result does cuBLAS add a bias before it rounds, as it does in eager.
    """
    classes = len(weight)
    if bias is None or classes == length:
        return [], weight, bias
    copies = weight.new_empty((length, weight.shape[1])), bias.new_empty(length)
    steps: Steps = []
    for copy, source in zip(copies, (weight, bias)):
        steps.append(TorchCall(Tensor.copy_, (copy[:classes], source)))
        steps.append(TorchCall(Tensor.zero_, (copy[classes:],)))
    return steps, *copies


def logit_steps(padded: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Steps:
    if bias is not None:
        return [TorchCall(addmm, (padded, x, weight.T, bias))]
    return [_matmul(padded[:, part], x, weight[part].T) for part in _class_ranges(len(weight))]


def x_grad_steps(grad: Tensor, logit_grad: Tensor, weight: Tensor, scale: float) -> Steps:
    return [
        _matmul(grad, logit_grad[:, part], weight[part], index > 0, scale)
        for index, part in enumerate(_class_ranges(len(weight)))
    ]


def weight_grad_steps(
    grad: Tensor, logit_grad: Tensor, x: Tensor, accumulates: bool, scale: float
) -> Steps:
    return [
        _matmul(grad[part], logit_grad[:, part].T, x, accumulates, scale)
        for part in _class_ranges(len(grad))
    ]
