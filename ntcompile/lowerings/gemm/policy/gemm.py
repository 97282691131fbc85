"""The candidates for a `Gemm`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ntcompile.lowerings.gemm.kernels import cublas, few_rows, fp8, rounding, skip_zeros, split_k
from ntcompile.lowerings.gemm.kernels.slices import FewRowsConfig
from ntcompile.lowerings.gemm.policy import codes, halves
from ntcompile.lowerings.gemm.policy.few_rows import (
    MAX_SEPARATE_ROWS,
    choose_config,
    is_widened_router,
    repeats_prologue,
)
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.gemm import FEW_ROWS, MAX_SPARSE_ROWS
from ntcompile.ops.gemm.weights import Dense
from ntcompile.runtime import LOWERINGS, Candidates, DeviceInfo, Library, Steps, lowers

# A program reads whole rows of a weight, where cuBLAS would split long ones. Measured on an H100:
# the elements of a row that one program gets through in a microsecond, by the most rows of x,
_ROW_RATES = {1: 4200, 2: 3000, 16: 1300, FEW_ROWS: 700}
# and the microseconds that cuBLAS takes more to start, and its bytes in each further one.
_CUBLAS_START, _CUBLAS_RATE = 3.0, 2.7e6
_SMALL_WEIGHT_BYTES = 1 << 20
# Skipping zeros takes a second launch and has no PDL. A smaller weight is read whole in that time.
_SPARSE_WEIGHT_BYTES = 1 << 25
# Each program rounds x for itself, so it takes at least this many outputs.
_ROUNDING_BLOCK_N = 8


def _prologue_apart(
    gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor]
) -> tuple[Steps, Gemm[Tensor]]:
    """The prologue as a launch of its own, and the call that is left."""
    if call.prologue is None:
        return [], call
    op, further = call.prologue.as_op(call.x), outputs[len(call.projections) :]
    results = op.allocate()
    results[len(results) - len(further) :] = further
    steps = next(way for way in LOWERINGS[type(op)](gpu, op, results) if isinstance(way, list))
    return steps, replace(call, x=results[0], prologue=None)


def _why_cublas(gpu: DeviceInfo, call: Gemm[Tensor]) -> str | None:
    m, width = call.x.shape
    if m > FEW_ROWS:
        return None if halves.is_whole(gpu, call) else "cuBLAS is faster for this many rows"
    if is_widened_router(call):
        return None  # cuBLAS would need both operands copied.
    sizes = [weight.operands[0].nbytes for weight in call.weights]
    is_large = max(sizes) > _SMALL_WEIGHT_BYTES
    if m > MAX_SEPARATE_ROWS and call.compute_dtype == torch.float32 and is_large:
        return "cuBLAS is faster for several rows in float32"
    if not all(isinstance(weight, Dense) for weight in call.weights):
        return None  # cuBLAS would need the weight written out.
    rate = next(rate for rows, rate in _ROW_RATES.items() if m <= rows)
    if width / rate > _CUBLAS_START * len(sizes) + sum(sizes) / _CUBLAS_RATE:
        return "cuBLAS is faster for a weight of few, long rows"
    return None


def _rounds_in_kernel(call: Gemm[Tensor], config: FewRowsConfig) -> bool:
    """Each step must hold whole groups. An RMSNorm's factor comes later, and must scale them."""
    how: Any = call.rounding
    is_local = how.scale is None and how.is_symmetric and not how.power_of_two
    return is_local and how.group > 0 and config.block_k % how.group == 0


def _with_rounding(gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor]) -> Candidates:
    config = choose_config(gpu, call) if repeats_prologue(gpu, call) else None
    if config is not None and _rounds_in_kernel(call, config):
        if config.scales_sums and config.rounds == 1:
            config = replace(config, block_n=max(config.block_n, _ROUNDING_BLOCK_N))
        yield [few_rows.launch(replace(config, rounding=call.rounding), call, outputs)]
    first, rest = _prologue_apart(gpu, call, outputs)
    if len(call.x) > FEW_ROWS and fp8.can_multiply(gpu, rest):
        yield first + fp8.gemm_steps(gpu, rest, outputs)
    x = rest.x.new_empty(rest.x.shape)
    first.append(rounding.launch(gpu, call.rounding, rest.x, x))  # type: ignore[arg-type]
    for way in lower(gpu, replace(rest, x=x, rounding=None), outputs[: len(call.projections)]):
        if isinstance(way, list):
            yield first + way


@lowers(Gemm)
def lower(gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor]) -> Candidates:
    if call.rounding is not None:
        yield from _with_rounding(gpu, call, outputs)
        return
    first, rest = _prologue_apart(gpu, call, outputs)
    m, reason = len(call.x), _why_cublas(gpu, rest)

    def by_cublas(why: str | None) -> Steps:
        return first + cublas.gemm_steps(gpu, rest, outputs, partial(cublas.by_cublas, gpu, why))

    if codes.decodes_in_registers(gpu, rest):
        yield first + codes.steps(gpu, rest, outputs)
    if m > FEW_ROWS and any(weight.is_quantised for weight in call.weights):
        yield by_cublas(None)  # Our kernel writes the weight out, so this is no library's way.
        return
    if m > FEW_ROWS and any(t.shape[1] * t.itemsize % 16 for t in (rest.x, *outputs)):
        yield Library("Inductor pads a matmul of many rows whose sizes are odd", None)
    if call.skips_zeros and m <= MAX_SPARSE_ROWS:
        if call.weights[0].operands[0].nbytes < _SPARSE_WEIGHT_BYTES:
            yield Library("a weight this small is read whole as fast", None)
        yield skip_zeros.steps(gpu, call, outputs[0])
    if halves.is_split(gpu, rest):
        yield first + cublas.gemm_steps(gpu, rest, outputs, partial(split_k.multiply, gpu))
    if reason is not None:
        yield by_cublas(reason)
    if repeats_prologue(gpu, call):
        yield [few_rows.launch(choose_config(gpu, call), call, outputs)]
    elif m <= FEW_ROWS or reason is None:
        yield [*first, few_rows.launch(choose_config(gpu, rest, bool(first)), rest, outputs)]
    if reason is None:
        yield by_cublas("our kernel does not fit this GPU")
