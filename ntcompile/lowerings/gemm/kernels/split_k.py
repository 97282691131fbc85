"""A quantised matmul of some tens of rows. The weight is decoded in registers, on its way to the
tensor cores.

Decoding takes a program so long that an SM needs several. So the sum is split among programs, and
the kernel of the epilogue adds their parts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, Arranged, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.gemm.kernels.cublas import Sums
from ntcompile.lowerings.gemm.weight_tiles import (
    WeightConfig,
    add_dot,
    bind_weight,
    weight_fields,
)
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.runtime import DeviceInfo, Kernel, Operands

_PROGRAMS_PER_SM = 2
_LEAST_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class SplitConfig(WeightConfig):
    block_m: int
    splits: int
    weight: Any = None

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_n": (64, 128), "num_warps": (4, 8), "num_stages": (2, 3, 4, 5)}


def arrangement(config: SplitConfig, tensors: Operands) -> Operands:
    """The grid is the tiles along N, then those along M, then the splits."""
    sums = tiled(tensors["sums"], config.block_n, config.block_m).permute((1, 2, 0))

    def in_steps(matrix: Arranged, rows: int, columns: int) -> Arranged:
        return looped(tiled(matrix, rows, config.block_k // columns), 1)

    arranged = {"x": in_steps(tensors["x"], config.block_m, 1).unsqueeze(0)}
    for matrix in config.weight.operands:
        tiles = in_steps(matrix.arranged(tensors), config.block_n, matrix.columns)
        arranged[matrix.name] = tiles[: sums.shape[0]].unsqueeze(2)
    return {"sums": sums} | {name: broadcast(tiles, sums.shape) for name, tiles in arranged.items()}


def application(config, sums, x) -> None:
    pdl_wait(config)
    first = ntl.program_id(0) % config.splits * (config.steps // config.splits)
    acc = ntl.zeros((config.block_n, config.block_m), ntl.float32)
    for index in range(config.steps // config.splits):
        step = first + index
        acc = add_dot(
            config, config.weight, config.weight.load(step), step, ntl.trans(x[step]), acc
        )
    pdl_launch_dependents(config)  # Any sooner, their programs would take the room of ours.
    sums = acc


KERNEL = Kernel("gemm_split", arrangement, application, sums="SPLITS N m", x="m K")


def multiply(gpu: DeviceInfo, _: Tensor, x: Tensor, projection: Projection[Tensor]) -> Sums:
    weight = projection.weight
    (n, width), block_m = weight.shape, power_of_two(len(x), MIN_DOT, 128)
    block_n, block_k = 128, max(128, weight.min_block_k)
    programs, steps = (
        triton.cdiv(n, block_n) * triton.cdiv(len(x), block_m),
        triton.cdiv(width, block_k),
    )
    most = min(_PROGRAMS_PER_SM * gpu.num_sms // programs, steps // _LEAST_STEPS)
    config = SplitConfig(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        splits=max((count for count in range(1, most + 1) if steps % count == 0), default=1),
        num_warps=8,
        num_stages=4,
        pdl=gpu.has_pdl,
        **weight_fields(gpu, weight, x.dtype),
    )
    config = gpu.tuned("split", config)
    sums = x.new_empty((config.splits, len(x), n), dtype=torch.float32)
    config = replace(config, weight=bind_weight(binding := Binding(), config, weight))
    return Sums([KERNEL(config, binding.tensors, sums=sums.mT, x=x)], sums, projection.epilogue)
