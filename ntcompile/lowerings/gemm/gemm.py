"""The candidates for a `Gemm`."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ntcompile.lowerings.gemm import cublas, skinny
from ntcompile.lowerings.gemm.skinny_tiles import choose_config
from ntcompile.ops import Gemm
from ntcompile.ops.gemm import MAX_ROWS
from ntcompile.runtime import LOWERINGS, Candidates, DeviceInfo, Library, Steps, lowers

# A program reads whole rows of a weight. Longer ones want a split, which cuBLAS has.
_MAX_WIDTH = 1 << 16


def _prologue_apart(gpu: DeviceInfo, call: Gemm[Tensor]) -> tuple[Steps, Gemm[Tensor]]:
    """The prologue as a launch of its own, and the call that is left."""
    if call.prologue is None:
        return [], call
    op = call.prologue.as_op(call.x)
    results = op.allocate()
    steps = next(way for way in LOWERINGS[type(op)](gpu, op, results) if isinstance(way, list))
    return steps, replace(call, x=results[0], prologue=None)


def _why_cublas(gpu: DeviceInfo, call: Gemm[Tensor]) -> str | None:
    m, width = call.x.shape
    if m > MAX_ROWS:
        return f"cuBLAS is faster for more than {MAX_ROWS} rows"
    if m > 1 and call.compute_dtype == torch.float32:
        return "cuBLAS is faster for several rows in float32"
    if width > _MAX_WIDTH:
        return f"cuBLAS is faster for rows longer than {_MAX_WIDTH}"
    if any(weight.operands[0].stride(1) > 1 for weight in call.weights) and width > 1:
        return "cuBLAS is faster for a weight that is not laid out as nn.Linear's"
    return None


@lowers(Gemm)
def lower(gpu: DeviceInfo, call: Gemm[Tensor], outputs: list[Tensor]) -> Candidates:
    m, reason = len(call.x), _why_cublas(gpu, call)
    first, rest = _prologue_apart(gpu, call)
    if m > MAX_ROWS and any(t.shape[1] * t.itemsize % 16 for t in (rest.x, *outputs)):
        yield Library("Inductor pads a product of many rows whose sizes are odd", None)
    if reason is not None:
        yield first + cublas.gemm_steps(gpu, rest, outputs, reason)
    if m == 1:
        yield [skinny.launch(choose_config(gpu, call), call, outputs)]
    elif m <= MAX_ROWS:  # A prologue in every program would cost more than its share of the weight.
        yield [*first, skinny.launch(choose_config(gpu, rest), rest, outputs)]
    if reason is None:
        yield first + cublas.gemm_steps(gpu, rest, outputs, "our kernel does not fit this GPU")
