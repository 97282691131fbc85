"""The operators by which a module declares the format of its weight.

Each takes the operands and the text that `flatten` makes of its parts. They run in eager on any
device, and our rules read the parts from them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.dynamo import check
from ntcompile.ops.base import Op
from ntcompile.ops.gemm.gemm import Dequantize
from ntcompile.ops.gemm.rounding import Round
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import unflatten

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _result(call: Op[Tensor], dtype: torch.dtype) -> Tensor:
    """On a CPU the reference is faster than the interpreter."""
    device = call.operands[0].device
    has_kernel = device.type == "cuda" and dtype in _KERNEL_DTYPES
    return (call.run_on(device) if has_kernel else call.reference())[0].to(dtype).contiguous()


def _matrix(weight: Weight[Tensor], dtype: torch.dtype) -> Tensor:
    return _result(Dequantize(weight=weight, dtype=dtype), dtype)


@torch.library.custom_op("ntcompile::unpack", mutates_args=())
def _unpack(operands: list[Tensor], weights: str, dtype: torch.dtype) -> Tensor:
    """The rows of some weights of one shape, one after the other. They may be stacks."""
    result, parts = _allocate_rows(operands, weights, dtype), unflatten(operands, weights)
    for rows, weight in zip(result.chunk(len(parts), -2), parts):
        if rows.ndim == 2:
            rows.copy_(_matrix(weight, dtype))
            continue
        for index, matrix in enumerate(rows):
            matrix.copy_(_matrix(weight.of_stack(index), dtype))
    return result


@_unpack.register_fake
def _allocate_rows(operands: list[Tensor], weights: str, dtype: torch.dtype) -> Tensor:
    parts = unflatten(operands, weights)
    *stack, n, k = parts[0].shape
    return operands[0].new_empty((*stack, len(parts) * n, k), dtype=dtype)


@torch.library.custom_op("ntcompile::unpermute", mutates_args=())
def _unpermute(rows: Tensor, orders: Tensor) -> Tensor:
    """Column `j` goes to `orders[..., part, j]`, for each of some equal parts of the rows."""
    by_part = rows.unflatten(-2, (orders.shape[-2], -1))
    return by_part.take_along_dim(orders.argsort()[..., None, :], -1).flatten(-3, -2).contiguous()


@_unpermute.register_fake
def _(rows: Tensor, orders: Tensor) -> Tensor:
    return rows.new_empty(rows.shape)


@torch.library.custom_op("ntcompile::packed_linear", mutates_args=())
def _packed_linear(x: Tensor, operands: list[Tensor], weights: str, is_gradient: bool) -> Tensor:
    """`x @ weight.T`, or for a gradient `x @ weight`, so that no backward holds the matrix."""
    matrix = _matrix(*unflatten(operands, weights), x.dtype)  # type: ignore[call-arg]
    with torch.autocast(x.device.type, enabled=False):
        return (x @ (matrix if is_gradient else matrix.T)).contiguous()


@_packed_linear.register_fake
def _(x: Tensor, operands: list[Tensor], weights: str, is_gradient: bool) -> Tensor:
    (weight,) = unflatten(operands, weights)
    check(x.shape[-1] == weight.shape[not is_gradient])
    return x.new_empty((*x.shape[:-1], weight.shape[is_gradient]))


@torch.library.custom_op("ntcompile::round_input", mutates_args=())
def _round_input(x: Tensor, operands: list[Tensor], rounding: str) -> Tensor:
    call = Round(x=x.reshape(-1, x.shape[-1]), rounding=unflatten(operands, rounding))
    return _result(call, x.dtype).view(x.shape)


@_round_input.register_fake
def _(x: Tensor, operands: list[Tensor], rounding: str) -> Tensor:
    return x.new_empty(x.shape)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, operands, *ctx.others = inputs
    ctx.save_for_backward(*operands)


def _linear_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    operands, (weights, is_gradient) = list(ctx.saved_tensors), ctx.others
    result = _packed_linear(gradient, operands, weights, not is_gradient)
    return result, [None] * len(operands), None, None


def _straight_through(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return gradient, [None] * len(ctx.saved_tensors), None


_packed_linear.register_autograd(_linear_gradient, setup_context=_keep_operands)
_round_input.register_autograd(_straight_through, setup_context=_keep_operands)

UNPACK = torch.ops.ntcompile.unpack.default
UNPERMUTE = torch.ops.ntcompile.unpermute.default
PACKED_LINEAR = torch.ops.ntcompile.packed_linear.default
ROUND_INPUT = torch.ops.ntcompile.round_input.default
