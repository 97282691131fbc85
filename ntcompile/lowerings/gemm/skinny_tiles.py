"""The tiles of the products for few rows, from the shape and the card."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.ops import Linear
from ntcompile.runtime import Config, DeviceInfo

# The bytes of weights that one processor can hold in registers while it waits for its input.
_RESIDENT_BYTES = 150 << 10
# The bytes that one warp reads with one load.
_WARP_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class LinearConfig(Config):
    rows: int
    columns: int
    chunks: int
    depth: int
    unroll: int = 1
    width: int
    gate: str | None
    norm_offset: float
    tf32: bool
    second_start: int = 0
    third_start: int = 0

    @property
    def steps(self) -> int:
        return triton.cdiv(self.width, self.chunks * self.depth)

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        if self.rows == 1:
            tiles = {"columns": (1, 2, 4, 8, 16, 32), "depth": (256, 512, 1024, 2048)}
            return {**tiles, "chunks": (1, 2, 4, 8), "num_warps": (2, 4, 8)}
        tiles = {"columns": (16, 32, 64, 128), "depth": (32, 64, 128, 256)}
        return {**tiles, "num_stages": (2, 3, 4, 5, 6)}


def _one_row(call: Linear[Tensor], resident: bool) -> dict[str, Any]:
    width, run = call.x.shape[1], _WARP_BYTES // call.weights[0].itemsize
    if width > 16 * run:  # Long rows are few, so several warps share each.
        return {"columns": 2, "chunks": 2, "depth": 8 * run, "num_warps": 8}
    if not resident and width > 4 * run:  # Many small programs keep the memory busy to the end.
        tiles = {"columns": 4, "chunks": 1, "depth": 4 * run, "unroll": 3}
        if call.gate:
            return tiles | ({"columns": 1, "chunks": 2} if width > 8 * run else {"columns": 2})
        if call.eps is None:  # This follows an attention, whose programs would crowd early ones.
            return tiles | {"columns": 8, "pdl": False}
        return tiles | ({"depth": 8 * run, "num_warps": 8} if width >= 8 * run else {})
    chunks = power_of_two(triton.cdiv(width, run), most=4 if call.eps is not None else 8)
    if call.eps is None:
        return {"columns": 4, "chunks": chunks, "depth": run}
    # Each program repeats the norm, so few large ones do less.
    columns, num_warps = (8, 4) if call.gate or not resident else (32, 8)
    return {"columns": columns, "chunks": chunks, "depth": run, "num_warps": num_warps}


def _several_rows(gpu: DeviceInfo, call: Linear[Tensor], columns: int) -> dict[str, Any]:
    rows, width = call.x.shape
    if columns >= 64 * gpu.num_sms:
        tile_columns, chunks, depth, num_stages = 64, 1, 128, 4 if call.gate else 3
    else:
        tile_columns, chunks, depth, num_stages = 16, 4, 64, 6 if width > 4096 else 4
    lines = tile_columns * (2 if call.gate else 1) + power_of_two(rows, least=MIN_DOT)
    num_stages = min(num_stages, gpu.shared_memory // (lines * chunks * depth * call.x.itemsize))
    return {"columns": tile_columns, "chunks": chunks, "depth": depth, "num_stages": num_stages}


def choose_config(gpu: DeviceInfo, call: Linear[Tensor]) -> LinearConfig:
    (rows, width), dtype = call.x.shape, call.weights[0].dtype
    columns = sum(weight.shape[0] for weight in call.weights)
    resident = columns * width * dtype.itemsize <= _RESIDENT_BYTES * gpu.num_sms
    if gpu.interpreted:
        depth = power_of_two(width // 2, least=MIN_DOT, most=128)
        tiles = {"columns": power_of_two(columns, MIN_DOT, 2048), "chunks": 2, "depth": depth}
    else:
        tiles = _one_row(call, resident) if rows == 1 else _several_rows(gpu, call, columns)
    # Programs that start early land unevenly on the card, which a long product cannot afford.
    tiles.setdefault("pdl", gpu.has_pdl and call.preload_weights and (rows == 1 or resident))
    config = LinearConfig(
        rows=1 if rows == 1 else power_of_two(rows, least=8),
        **tiles,  # type: ignore[arg-type]
        width=width,
        gate=call.gate,
        norm_offset=call.norm_offset,
        tf32=gpu.tf32 and dtype == torch.float32,
    )
    return gpu.tuned(config)
