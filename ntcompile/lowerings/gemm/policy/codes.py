"""Quantised weights times up to 128 rows, where wgmma takes them straight from registers."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.lowerings.gemm.kernels import cublas, few_rows, split_k
from ntcompile.lowerings.gemm.kernels.slices import FewRowsConfig
from ntcompile.lowerings.gemm.policy.few_rows import MAX_SEPARATE_ROWS
from ntcompile.lowerings.gemm.weight_tiles import coarsened, weight_fields
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.gemm import FEW_ROWS
from ntcompile.runtime import DeviceInfo, Steps

_BLOCK_N = 64
# Where the kernel for few rows scales sums, it is as fast up to these rows, or up to this width.
_SCALED_ROWS, _SCALED_WIDTH = 8, 8192


def _is_narrow(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    """Whether it is one weight, whose tiles of outputs would leave many SMs idle."""
    weight, *others = call.weights
    return not others and 3 * weight.shape[0] <= 2 * _BLOCK_N * gpu.num_sms


def decodes_in_registers(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    """Whether `steps` is faster than the tables for few rows, and than writing the weights out."""
    rows, width = call.x.shape
    quantised: list[Any] = [weight for weight in call.weights if weight.is_quantised]
    is_possible = quantised and gpu.has_wgmma and call.compute_dtype != torch.float32
    if not is_possible or not MAX_SEPARATE_ROWS < rows <= split_k.MAX_ROWS:
        return False
    if rows > FEW_ROWS:
        return True
    if all(weight.scales_sums(on_tensor_cores=True) for weight in call.weights):
        return _is_narrow(gpu, call) and rows > _SCALED_ROWS and width > _SCALED_WIDTH
    return all(weight.innermost.is_in_dot_order for weight in quantised)


def steps(gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor]) -> Steps:
    """`call` has no prologue."""
    if _is_narrow(gpu, call):
        return cublas.gemm_steps(gpu, call, outputs, partial(split_k.multiply, gpu))
    config = FewRowsConfig(
        block_m=power_of_two(len(call.x), least=MIN_DOT),
        block_n=_BLOCK_N,
        block_k=128,
        num_stages=4,
        pdl=gpu.has_pdl and call.preload_weights,
        **weight_fields(gpu, call.weights[0], call.compute_dtype),
    )
    config = gpu.tuned("gemm", coarsened(gpu, config, call.weights[0].shape[0]))
    return [few_rows.launch(config, call, outputs)]
