"""Matmuls by cuBLAS, or by a kernel that only sums, each followed by one kernel for its epilogue.

For many rows, our own matmul with the gate as its epilogue was slower at six of seven shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.arranging import looped, tiled
from ntcompile.lowerings.binding import Binding, apply_epilogue, load_operands
from ntcompile.lowerings.gemm.kernels import dequantize, gathered
from ntcompile.lowerings.gemm.kernels.output import (
    OutputConfig,
    arrange_output,
    counting_fields,
    output_tile,
    store_tile,
)
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Gemm, MatmulNnz
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.gemm.epilogues import Add, Epilogue, LowRank
from ntcompile.ops.gemm.gathered import GatheredLowRank
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.weights import Dense
from ntcompile.ops.parts import map_operands
from ntcompile.runtime import DeviceInfo, Kernel, Operands, Steps, TorchCall

Epilogues = tuple[Epilogue[Tensor], ...]


class Sums(NamedTuple):
    """A matmul's steps, its result, and what is left of its epilogue."""

    steps: Steps
    # A matrix, or a stack of parts that are still to be added.
    values: Tensor
    epilogue: Epilogues


# Given a matrix that it may write to, x and a projection.
Multiply = Callable[[Tensor, Tensor, Projection[Tensor]], Sums]


def arrangement(config: OutputConfig, tensors: Operands) -> Operands:
    stacks = {name: tensors.pop(name) for name in ("parts", "inner_parts") if name in tensors}
    return arrange_output(config, tensors) | {
        name: looped(tiled(stack, config.block_m, config.block_n), 0).squeeze(0)
        for name, stack in stacks.items()
    }


def _total(sums: Tile, parts: Tile) -> Tile:
    if parts is None:
        return None if sums is None else f32(sums)
    total = parts[0]
    for index in ntl.static_range(1, parts.shape[0]):
        total += parts[index]
    return total


def application(config, y, kept, sums, inner_sums, parts, inner_parts) -> None:
    pdl_begin(config)
    load_operands(config.epilogue)
    values = apply_epilogue(config.epilogue, _total(sums, parts), _total(inner_sums, inner_parts))
    store_tile(config, values, y if sums is None else sums, y, kept)


KERNEL = Kernel(
    "gemm_epilogue",
    arrangement,
    application,
    **dict.fromkeys(("y", "kept", "sums", "inner_sums"), "m n"),
    **dict.fromkeys(("parts", "inner_parts"), "_ m n"),
)


def _mm(output: Tensor, a: Tensor, b: Tensor) -> None:
    torch.mm(a, b, out=output)


def addmm(output: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> None:
    torch.addmm(bias, a, b, out=output)


def _scaled_mm(scale: float, output: Tensor, a: Tensor, b: Tensor) -> None:
    output.addmm_(a.to(b.dtype), b, beta=0, alpha=scale)


def _multiply(
    output: Tensor, a: Tensor, b: Tensor, epilogue: Epilogues, reason: str | None
) -> tuple[TorchCall, Epilogues]:
    """The matmul with any bias that cuBLAS can add, and what is left of the epilogue."""
    bias: Any = epilogue[0].addend if epilogue and isinstance(epilogue[0], Add) else None
    if isinstance(bias, Tensor) and (bias.shape, bias.dtype) == (b.shape[1:], a.dtype):
        return TorchCall(addmm, (output, a, b, bias), reason), epilogue[1:]
    return TorchCall(_mm, (output, a, b), reason), epilogue


def by_cublas(
    gpu: DeviceInfo, reason: str | None, output: Tensor, x: Tensor, projection: Projection[Tensor]
) -> Sums:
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
    return Sums([*steps, matmul], output, epilogue)


def _finish_projection(
    gpu: DeviceInfo, y: Tensor, x: Tensor, projection: Projection[Tensor], multiply: Multiply
) -> Steps:
    output = y if y.dtype == x.dtype else x.new_empty(y.shape)
    steps, sums, epilogue = multiply(output, x, projection)
    inner_sums = None
    if (inner := projection.inner) is not None:
        inner_steps, inner_sums, left = multiply(x.new_empty(y.shape), x, inner)
        steps += inner_steps
        rest = Projection(inner.weight, left)
        epilogue = map_operands(epilogue, lambda v: rest if v is inner else v, Projection)
    if not epilogue and sums is y:
        return steps
    binding, is_split = Binding(), sums.ndim == 3
    tile: Any = output_tile(gpu, y) | {"pdl": is_split and gpu.has_pdl}
    config = OutputConfig(**tile, epilogue=binding.epilogue(epilogue, y.shape[1]))
    names = ("parts", "inner_parts") if is_split else ("sums", "inner_sums")
    return [*steps, KERNEL(config, binding.tensors, y=y, **dict(zip(names, (sums, inner_sums))))]


def gemm_steps(
    gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor], multiply: Multiply
) -> Steps:
    """`call` has no prologue."""
    steps: Steps = []
    x = call.x
    if x.dtype != call.compute_dtype:
        x = x.new_empty(x.shape, dtype=call.compute_dtype)
        steps.append(TorchCall(Tensor.copy_, (x, call.x)))

    def written_out(operand: Any) -> Any:
        if not isinstance(operand, LowRank):
            return operand
        update = operand.right.new_empty((len(operand.left), operand.right.shape[-2]))
        if isinstance(operand, GatheredLowRank):
            steps.append(gathered.write_update(gpu, operand, update))
        else:
            product = functools.partial(_scaled_mm, operand.scale)
            steps.append(TorchCall(product, (update, operand.left, operand.right.T)))
        return update

    for y, projection in zip(outputs, call.projections):
        projection = map_operands(projection, written_out, LowRank)
        steps += _finish_projection(gpu, y, x, projection, multiply)
    return steps


def counted_steps(call: MatmulNnz[Tensor], outputs: list[Tensor], reason: str) -> Steps:
    y, binding = outputs[0], Binding()
    sums = y if y.dtype == call.a.dtype else call.a.new_empty(y.shape)
    step, epilogue = _multiply(sums, call.a, call.b, call.epilogue, reason)
    fields = counting_fields(binding, replace(call, epilogue=epilogue), outputs)
    config = OutputConfig(block_m=32, block_n=128, **fields)
    kept = outputs[-1] if call.keep_rounded else None
    return [step, KERNEL(config, binding.tensors, y=y, kept=kept, sums=sums)]
