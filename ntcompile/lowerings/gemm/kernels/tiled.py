"""A matmul with a program for each tile, which counts the tile while it is in registers."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl

from ntcompile.lowerings.arranging import broadcast, looped, tiled
from ntcompile.lowerings.binding import apply_epilogue, load_operands
from ntcompile.lowerings.gemm.kernels.output import OutputConfig, arrange_output, store_tile
from ntcompile.ops.arithmetic import dot
from ntcompile.runtime import Kernel, Operands

SHAPES = {"y": "m n", "kept": "m n", "a": "m k", "b": "k n"}


@dataclass(frozen=True, kw_only=True)
class TiledConfig(OutputConfig):
    block_k: int
    tf32: bool
    # Sum each step apart. One long float32 chain has several times the error of cuBLAS.
    blocked: bool = False

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        tiles = (32, 64, 128, 256)
        schedule = {"num_warps": (4, 8), "num_stages": (2, 3, 4, 5, 6)}
        return {"block_m": tiles, "block_n": tiles, "block_k": (32, 64, 128), **schedule}


def arrangement(config: TiledConfig, tensors: Operands) -> Operands:
    a = looped(tiled(tensors.pop("a"), config.block_m, config.block_k), 1)
    b = looped(tiled(tensors.pop("b"), config.block_k, config.block_n), 0)
    arranged = arrange_output(config, tensors)
    grid = arranged["y"].shape
    return arranged | {"a": broadcast(a, grid), "b": broadcast(b, grid)}


def application(config, y, kept, a, b) -> None:
    acc = ntl.zeros((config.block_m, config.block_n), ntl.float32)
    for step in range(a.shape[0]):
        if config.blocked:  # Subtracting, because Triton folds an addition back into the dot.
            acc -= dot(-a[step], b[step], None, False)
        else:
            acc = dot(a[step], b[step], acc, config.tf32)
    load_operands(config.epilogue)
    store_tile(config, apply_epilogue(config.epilogue, acc), a, y, kept)


KERNEL = Kernel("matmul_nnz", arrangement, application, **SHAPES)
