"""The tiles of the products for few rows, from the shape and the GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.ops import Gemm
from ntcompile.runtime import Config, DeviceInfo

# The bytes of weights that one SM can hold in registers while it waits for its input.
_RESIDENT_BYTES = 150 << 10
# Up to this many rows each multiply the weights element by element, with their prologue inside.
MAX_SEPARATE_ROWS = 2
# The bytes that one warp reads with one load.
_WARP_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class SkinnyConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    chunks: int
    unroll: int = 1
    width: int
    tf32: bool
    dot_dtype: str
    # The call's parts, bound to the launch's operands.
    streams: Any = None

    @property
    def steps(self) -> int:
        return triton.cdiv(self.width, self.chunks * self.block_k)

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        if self.block_m == 1:
            tiles = {"block_n": (1, 2, 4, 8, 16, 32), "block_k": (256, 512, 1024, 2048)}
            return {**tiles, "chunks": (1, 2, 4, 8), "num_warps": (2, 4, 8)}
        tiles = {"block_n": (16, 32, 64, 128), "block_k": (32, 64, 128, 256)}
        return {**tiles, "num_stages": (2, 3, 4, 5, 6)}


def _is_gated(call: Gemm[Tensor]) -> bool:
    return len(call.weights) > len(call.projections)


def _is_transposed(call: Gemm[Tensor]) -> bool:
    stored = call.weights[0].operands[0]
    return stored.stride(0) < stored.stride(1)


def _one_row(call: Gemm[Tensor], itemsize: int, resident: bool) -> dict[str, Any]:
    width, run = call.x.shape[1], _WARP_BYTES // itemsize
    gated, normed = _is_gated(call), call.prologue is not None
    if width > 16 * run:  # Long rows are few, so several warps share each.
        return {"block_n": 2, "chunks": 2, "block_k": 8 * run, "num_warps": 8}
    if not resident and width > 4 * run:  # Many small programs keep the memory busy to the end.
        tiles = {"block_n": 4, "chunks": 1, "block_k": 4 * run, "unroll": 3}
        if gated:
            return tiles | ({"block_n": 1, "chunks": 2} if width > 8 * run else {"block_n": 2})
        if not normed:  # This follows an attention, whose programs would crowd early ones.
            return tiles | {"block_n": 8, "pdl": False}
        return tiles | ({"block_k": 8 * run, "num_warps": 8} if width >= 8 * run else {})
    chunks = power_of_two(triton.cdiv(width, run), most=4 if normed else 8)
    if not normed:
        return {"block_n": 4, "chunks": chunks, "block_k": run}
    # Each program repeats the norm, so few large ones do less.
    block_n, num_warps = (8, 4) if gated or not resident else (32, 8)
    return {"block_n": block_n, "chunks": chunks, "block_k": run, "num_warps": num_warps}


def _one_row_across(gpu: DeviceInfo, n: int, itemsize: int) -> dict[str, Any]:
    """For a weight that is stored as (K, N): the widest tile that leaves most SMs a program."""
    block_n = power_of_two(
        n * 4 // (3 * gpu.num_sms) // 2 + 1, least=32 // itemsize, most=128 // itemsize
    )
    return {
        "block_n": block_n,
        "chunks": 1,
        "block_k": (32 << 10) // itemsize // block_n,
        "num_warps": 8,
    }


def _several_rows(gpu: DeviceInfo, call: Gemm[Tensor], itemsize: int, n: int) -> dict[str, Any]:
    (m, width), gated = call.x.shape, _is_gated(call)
    if n >= 64 * gpu.num_sms:
        block_n, chunks, block_k, num_stages = 64, 1, 128, 4 if gated else 3
    else:
        block_n, chunks, block_k, num_stages = 16, 4, 64, 6 if width > 4096 else 4
        if _is_transposed(call) and n >= 24 * gpu.num_sms:  # Whole sectors of a row of the weight.
            block_n, num_stages = 32, 4
    line = block_n * (2 if gated else 1) * itemsize + power_of_two(m, MIN_DOT) * call.x.itemsize
    num_stages = max(min(num_stages, gpu.shared_memory // (line * chunks * block_k)), 1)
    return {"block_n": block_n, "chunks": chunks, "block_k": block_k, "num_stages": num_stages}


def choose_config(gpu: DeviceInfo, call: Gemm[Tensor]) -> SkinnyConfig:
    m, width = call.x.shape
    each_row = m <= MAX_SEPARATE_ROWS
    stored = [weight.operands[0] for weight in call.weights]
    n, itemsize = sum(map(len, stored)), stored[0].itemsize
    resident = sum(matrix.nbytes for matrix in stored) <= _RESIDENT_BYTES * gpu.num_sms
    if gpu.interpreted:
        block_k = power_of_two(width // 2, least=MIN_DOT, most=128)
        tiles = {"block_n": power_of_two(n, MIN_DOT, 2048), "chunks": 2, "block_k": block_k}
    elif each_row and _is_transposed(call):
        tiles = _one_row_across(gpu, n, itemsize)
    elif each_row:
        tiles = _one_row(call, itemsize, resident)
        # Wider tiles share out what each program does once: a second row, or an adapter.
        is_busy = m > 1 or (_is_gated(call) and call.has_adapter)
        tiles["block_n"] = min(tiles["block_n"] * (1 + is_busy), 32)
    else:
        tiles = _several_rows(gpu, call, itemsize, n)
    # Programs that start early land unevenly on the SMs, which a long product cannot afford.
    tiles.setdefault("pdl", gpu.has_pdl and call.preload_weights and (each_row or resident))
    config = SkinnyConfig(
        block_m=1 if each_row else power_of_two(m, least=8),
        **tiles,  # type: ignore[arg-type]
        width=width,
        dot_dtype=str(call.compute_dtype),
        tf32=gpu.tf32 and call.compute_dtype == torch.float32,
    )
    return gpu.tuned(config)
