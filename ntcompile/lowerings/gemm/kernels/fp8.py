"""Matmuls of many rows whose input and weights are both fp8, by PyTorch's scaled matmul."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ntcompile.lowerings.gemm.kernels import cublas, rounding
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.quantised import Float8
from ntcompile.ops.gemm.scales import Rescaled
from ntcompile.runtime import DeviceInfo, Steps, TorchCall, has_aligned_rows

_BLOCK = 128
# cuBLAS has scales for blocks from this release on, and only for sm_90.
_HAS_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def _fits(weight: Any, group: int) -> bool:
    if not (type(weight) is Rescaled and type(weight.codes) is Float8) or weight.is_number:
        return False
    (n, k), scales = weight.shape, weight.operand
    is_plain = weight.operation == "mul" and scales.dtype == torch.float32
    if not (is_plain and scales.is_contiguous() and has_aligned_rows(weight.codes.codes)):
        return False
    if not group:
        return weight.block_n <= 1 and not weight.block_k and n % 16 == 0
    return weight.block_n == weight.block_k == group and n % _BLOCK == k % (4 * _BLOCK) == 0


def can_multiply(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    how: Any = call.rounding
    is_fp8 = gpu.has_fp8 and how.is_float and how.zero is None and how.is_symmetric
    if not (is_fp8 and call.compute_dtype == torch.bfloat16):
        return False
    has_blocks = _HAS_BLOCKS and gpu.arch == 90 and how.group == _BLOCK and len(call.x) % 4 == 0
    return (has_blocks or not how.group) and all(_fits(w, how.group) for w in call.weights)


def _scaled_mm(output: Tensor, x: Tensor, scales: Tensor, codes: Tensor, own: Tensor) -> None:
    if scales.shape[1] == 1:
        own = own.expand(len(codes), 1).contiguous()
    torch.ops.aten._scaled_mm.out(x, codes.T, scales, own.T, out_dtype=output.dtype, out=output)


def gemm_steps(gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor]) -> Steps:
    """`call` has no prologue."""
    how: Any = call.rounding
    rows, width = call.x.shape
    codes = call.x.new_empty((rows, width), dtype=torch.float8_e4m3fn)
    shape = rows, width // (how.group or width)
    scales = call.x.new_empty_strided(shape, (1, rows if how.group else 1), dtype=torch.float32)

    def multiply(output: Tensor, _: Tensor, projection: Projection[Tensor]) -> cublas.Sums:
        matmul = TorchCall(_scaled_mm, (output, codes, scales, *projection.weight.operands))
        return cublas.Sums([matmul], output, projection.epilogue)

    first = rounding.launch(gpu, how, call.x, codes, scales)
    return [first, *cublas.gemm_steps(gpu, call, outputs, multiply)]
