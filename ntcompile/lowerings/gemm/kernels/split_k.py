"""A matmul of some tens of rows, and of too few outputs to give each SM a program.

The sum is split among programs, and the kernel of the epilogue adds their parts.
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
from ntcompile.lowerings.tiles import look_up
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.runtime import DeviceInfo, Kernel, Operands

MAX_ROWS = 128
# The epilogue's kernel adds the parts one by one.
_MAX_SPLITS = 16


@dataclass(frozen=True, kw_only=True)
class SplitConfig(WeightConfig):
    block_m: int
    steps_per_split: int
    weight: Any = None

    @property
    def splits(self) -> int:
        return triton.cdiv(self.steps, self.steps_per_split)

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
    first = ntl.program_id(0) % config.splits * config.steps_per_split
    acc = ntl.zeros((config.block_n, config.block_m), ntl.float32)
    for step in range(first, ntl.minimum(first + config.steps_per_split, config.steps)):
        tile = config.weight.load(step)
        acc = add_dot(config, config.weight, tile, step, ntl.trans(x[step]), acc)
    # Any sooner, their programs would take the room of ours. And as they start after the wait, this
    # launch is a barrier for the weights that they preload.
    pdl_launch_dependents(config)
    sums = acc


KERNEL = Kernel("gemm_split", arrangement, application, sums="SPLITS N m", x="m K")


def multiply(gpu: DeviceInfo, _: Tensor, x: Tensor, projection: Projection[Tensor]) -> Sums:
    weight, block_m = projection.weight, power_of_two(len(x), least=MIN_DOT)
    n, width = weight.shape
    tiles = look_up(gpu, "SPLIT", weight, rows=len(x), outputs=n)
    wanted = tiles.pop("per_sm") * gpu.num_sms // triton.cdiv(n, tiles["block_n"])
    columns = max(triton.cdiv(width, min(max(wanted, 1), _MAX_SPLITS)), tiles.pop("least_columns"))
    config = SplitConfig(
        **tiles,
        block_m=block_m,
        steps_per_split=triton.cdiv(columns, tiles["block_k"]),
        num_warps=tiles["block_n"] // 16,
        pdl=gpu.has_pdl,
        **weight_fields(gpu, weight, x.dtype),
    )
    config = gpu.tuned("split", config)
    sums = x.new_empty((config.splits, len(x), n), dtype=torch.float32)
    config = replace(config, weight=bind_weight(binding := Binding(), config, weight))
    return Sums([KERNEL(config, binding.tensors, sums=sums.mT, x=x)], sums, projection.epilogue)
