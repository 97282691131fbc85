"""Write a weight out as a matrix, for a library's matmul of many rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, looped, power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.gemm.weight_tiles import (
    WeightConfig,
    bind_weight,
    coarsened,
    weight_fields,
)
from ntcompile.ops import Dequantize
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import Candidates, DeviceInfo, Kernel, Launch, Operands, lowers


@dataclass(frozen=True, kw_only=True)
class DequantizeConfig(WeightConfig):
    weight: Any = None


def arrangement(config: DequantizeConfig, tensors: Operands) -> Operands:
    """A program for each block of rows."""

    def in_steps(matrix: Arranged, columns: int) -> Arranged:
        return looped(tiled(matrix, config.block_n, config.block_k // columns), 1).squeeze(1)

    stored = {m.name: in_steps(m.arranged(tensors), m.columns) for m in config.weight.operands}
    return {"matrix": in_steps(tensors["matrix"], 1), **stored}


def application(config, matrix) -> None:
    for step in range(config.steps):
        matrix[step] = config.weight.decode(config.weight.load(step), step, config)


KERNEL = Kernel("dequantize", arrangement, application, matrix="N K")


def launch(gpu: DeviceInfo, weight: Weight[Tensor], matrix: Tensor) -> Launch:
    (n, width), binding = matrix.shape, Binding()
    block_n, block_k = (32, 256) if weight.is_transposed else (4, 1024)
    block_k = power_of_two(width, weight.min_block_k, block_k)
    fields = weight_fields(gpu, weight, matrix.dtype)
    config = coarsened(gpu, DequantizeConfig(block_n=block_n, block_k=block_k, **fields), n)
    config = replace(config, weight=bind_weight(binding, config, weight))
    return KERNEL(config, binding.tensors, matrix=matrix)


@lowers(Dequantize)
def lower(gpu: DeviceInfo, call: Dequantize[Tensor], outputs: list[Tensor]) -> Candidates:
    yield [launch(gpu, call.weight, outputs[0])]
