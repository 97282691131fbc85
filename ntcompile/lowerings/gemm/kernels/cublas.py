"""Matmuls by cuBLAS, each followed by one kernel for all of its epilogue.

For many rows, our own matmul with the gate as its epilogue was slower at six of seven shapes.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ntcompile.lowerings.binding import Binding, apply_epilogue, load_operands
from ntcompile.lowerings.gemm.kernels import dequantize
from ntcompile.lowerings.gemm.kernels.output import (
    OutputConfig,
    arrange_output,
    counting_fields,
    output_tile,
    store_tile,
)
from ntcompile.ops import Gemm, MatmulNnz
from ntcompile.ops.arithmetic import f32
from ntcompile.ops.gemm.epilogues import Add, Epilogue, LowRank
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.weights import Dense
from ntcompile.ops.parts import map_operands
from ntcompile.runtime import DeviceInfo, Kernel, Steps, TorchCall

Epilogues = tuple[Epilogue[Tensor], ...]


def application(config, y, kept, sums, inner_sums) -> None:
    load_operands(config.epilogue)
    inner = None if inner_sums is None else f32(inner_sums)
    values = apply_epilogue(config.epilogue, f32(sums), inner)
    store_tile(config, values, sums, y, kept)


KERNEL = Kernel(
    "gemm_epilogue",
    arrange_output,
    application,
    **dict.fromkeys(("y", "kept", "sums", "inner_sums"), "m n"),
)


def _mm(output: Tensor, a: Tensor, b: Tensor) -> None:
    torch.mm(a, b, out=output)


def addmm(output: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> None:
    torch.addmm(bias, a, b, out=output)


def _scaled_mm(scale: float, output: Tensor, a: Tensor, b: Tensor) -> None:
    output.addmm_(a.to(b.dtype), b, beta=0, alpha=scale)


def _multiply(
    output: Tensor, a: Tensor, b: Tensor, epilogue: Epilogues, reason: str
) -> tuple[TorchCall, Epilogues]:
    """The matmul with any bias that cuBLAS can add, and what is left of the epilogue."""
    bias: Any = epilogue[0].addend if epilogue and isinstance(epilogue[0], Add) else None
    if isinstance(bias, Tensor) and (bias.shape, bias.dtype) == (b.shape[1:], a.dtype):
        return TorchCall(addmm, (output, a, b, bias), reason), epilogue[1:]
    return TorchCall(_mm, (output, a, b), reason), epilogue


def _project(
    gpu: DeviceInfo, output: Tensor, x: Tensor, projection: Projection[Tensor], reason: str
) -> tuple[Steps, Epilogues]:
    steps: Steps = []
    weight = projection.weight
    if type(weight) is Dense and weight.matrix.dtype == x.dtype:
        matrix = weight.matrix
    elif isinstance(weight, Dense):
        matrix = torch.empty_like(weight.matrix, dtype=x.dtype)
        steps.append(TorchCall(Tensor.copy_, (matrix, weight.matrix)))
    else:
        matrix = x.new_empty(weight.shape)
        steps.append(dequantize.launch(gpu, weight, matrix))
    matmul, epilogue = _multiply(output, x, matrix.T, projection.epilogue, reason)
    return [*steps, matmul], epilogue


def _finish_projection(
    gpu: DeviceInfo, y: Tensor, x: Tensor, projection: Projection[Tensor], reason: str
) -> Steps:
    sums = y if y.dtype == x.dtype else x.new_empty(y.shape)
    steps, epilogue = _project(gpu, sums, x, projection, reason)
    inner_sums = None
    if (inner := projection.inner) is not None:
        inner_sums = x.new_empty(y.shape)
        inner_steps, left = _project(gpu, inner_sums, x, inner, reason)
        steps += inner_steps
        rest = Projection(inner.weight, left)
        epilogue = map_operands(epilogue, lambda v: rest if v is inner else v, Projection)
    if not epilogue and sums is y:
        return steps
    binding = Binding()
    config = OutputConfig(**output_tile(gpu, y), epilogue=binding.epilogue(epilogue, y.shape[1]))
    operands = {"y": y, "sums": sums, "inner_sums": inner_sums}
    return [*steps, KERNEL(config, binding.tensors, **operands)]


def gemm_steps(gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor], reason: str) -> Steps:
    """`call` has no prologue."""
    steps: Steps = []
    x = call.x
    if x.dtype != call.compute_dtype:
        x = x.new_empty(x.shape, dtype=call.compute_dtype)
        steps.append(TorchCall(Tensor.copy_, (x, call.x)))

    def written_out(operand: Any) -> Any:
        if not isinstance(operand, LowRank):
            return operand
        update = operand.right.new_empty((len(operand.left), len(operand.right)))
        multiply = functools.partial(_scaled_mm, operand.scale)
        steps.append(TorchCall(multiply, (update, operand.left, operand.right.T)))
        return update

    for y, projection in zip(outputs, call.projections):
        projection = map_operands(projection, written_out, LowRank)
        steps += _finish_projection(gpu, y, x, projection, reason)
    return steps


def counted_steps(call: MatmulNnz[Tensor], outputs: list[Tensor], reason: str) -> Steps:
    y, binding = outputs[0], Binding()
    sums = y if y.dtype == call.a.dtype else call.a.new_empty(y.shape)
    step, epilogue = _multiply(sums, call.a, call.b, call.epilogue, reason)
    fields = counting_fields(binding, replace(call, epilogue=epilogue), outputs)
    config = OutputConfig(block_m=32, block_n=128, **fields)
    kept = outputs[-1] if call.keep_rounded else None
    return [step, KERNEL(config, binding.tensors, y=y, kept=kept, sums=sums)]
