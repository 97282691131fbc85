"""The tiles of the products for few rows, from the shape and the GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor
from triton.language import TRITON_MAX_TENSOR_NUMEL

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.lowerings.gemm import scaled_sums
from ntcompile.lowerings.gemm.weight_tiles import WeightConfig
from ntcompile.ops import Gemm
from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.gemm.quantised import Quantised
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import DeviceInfo

# The bytes of weights that one SM can hold in registers while it waits for its input.
_RESIDENT_BYTES = 150 << 10
# The registers of an SM, and those that a thread needs for x and for two rounds' codes.
_SM_REGISTERS, _ROUND_REGISTERS = 1 << 16, 128
# Up to this many rows each multiply the weights element by element, with their prologue inside.
MAX_SEPARATE_ROWS = 2
# The bytes that one warp reads with one load.
_WARP_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class SkinnyConfig(WeightConfig):
    block_m: int
    unroll: int = 1
    # The tiles of outputs that a program takes in turn. With several, each is one step.
    rounds: int = 1
    # Past the last column a norm may give any value, and so may a code of zero.
    masks_x: bool = False
    # The call's parts, bound to the launch's operands.
    streams: Any = None

    @property
    def is_batched(self) -> bool:
        """Whether each chunk is a product of its own on the tensor cores."""
        return self.chunks > 1 and not self.scales_sums

    @property
    def tile_shape(self) -> tuple[int, ...]:
        if self.block_m == 1:
            return self.block_n, self.chunks, self.block_k
        if self.is_batched:
            return self.chunks, self.block_n, self.block_k
        return self.tile_rows, self.block_k

    def columns_by_chunk(self, step: Tile) -> Tile:
        starts = (step * self.chunks + ntl.arange(0, self.chunks)) * self.block_k
        return starts[:, None] + ntl.arange(0, self.block_k)[None, :]

    def columns(self, step: Tile) -> Tile:
        columns = self.columns_by_chunk(step)
        if self.block_m == 1:
            return columns[None, :, :]
        return columns if self.chunks == 1 else columns[:, None, :]

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        if self.scales_sums and self.block_m > 1:
            return {"block_n": (16, 32, 64), "num_stages": (2, 3, 4, 5, 6)}
        if self.rounds > 1:
            return {"block_n": (2, 4, 8)}
        if self.block_m == 1:
            tiles = {"block_n": (1, 2, 4, 8, 16, 32), "block_k": (256, 512, 1024, 2048)}
            return {**tiles, "chunks": (1, 2, 4, 8), "num_warps": (2, 4, 8)}
        tiles = {"block_n": (16, 32, 64, 128), "block_k": (32, 64, 128, 256)}
        return {**tiles, "num_stages": (2, 3, 4, 5, 6)}


def _is_gated(call: Gemm[Tensor]) -> bool:
    return len(call.weights) > len(call.projections)


def _is_transposed(weight: Weight[Tensor]) -> bool:
    stored = weight.operands[0]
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


def _one_dense_row(gpu: DeviceInfo, call: Gemm[Tensor], n: int, resident: bool) -> dict[str, Any]:
    tiles = _one_row(call, call.weights[0].operands[0].itemsize, resident)
    if n <= gpu.num_sms:  # As in an adapter. Only its latency counts, so it is spread out.
        return tiles | {"block_n": 1 if tiles["block_n"] <= 2 else min(tiles["block_n"], 8)}
    # Wider tiles share out what each program does once: a second row, or an adapter.
    if _is_gated(call) and not resident and len(call.x) > 1:
        return tiles | {"block_n": max(tiles["block_n"], 2)}
    is_busy = len(call.x) > 1 or (_is_gated(call) and call.has_adapter)
    return tiles | {"block_n": min(tiles["block_n"] * (1 + is_busy), 32)}


def _one_row_across(gpu: DeviceInfo, n: int, itemsize: int) -> dict[str, Any]:
    """For a weight that is stored as (K, N): the widest tile that leaves most SMs a program."""
    block_n = power_of_two(
        n * 4 // (3 * gpu.num_sms) // 2 + 1, least=32 // itemsize, most=128 // itemsize
    )
    # With more programs than SMs, two must fit in one's registers.
    tile_bytes, unroll = (16 << 10, 3) if n > block_n * gpu.num_sms else (32 << 10, 1)
    block_k = tile_bytes // itemsize // block_n
    return {"block_n": block_n, "chunks": 1, "block_k": block_k, "num_warps": 8, "unroll": unroll}


def _one_row_of_codes(call: Gemm[Tensor], weight: Quantised) -> dict[str, Any]:
    """Each thread has several rows of the weight, which share the work on its columns of x."""
    width, per_load, num_warps = call.x.shape[1], weight.columns_per_load, 4
    if _is_transposed(weight):
        per_word = weight.shape[1] // weight.operands[0].shape[1]
        block_n, block_k, fold = 32 // weight.operands[0].itemsize, 128 * per_word, per_word
    else:
        is_busy = len(call.x) > 1 or _is_gated(call) or call.prologue is not None
        block_n, block_k, fold = 4 if is_busy or per_load <= 16 else 8, 64 * per_load, per_load
        if per_load > 16 and len(call.x) > 1 and _is_gated(call):  # Or its registers spill.
            block_n = 2
        if width > 8 * block_k:  # Long rows are few, so more warps share each.
            block_k, num_warps = 2 * block_k, 8
    block_k = power_of_two(width, max(weight.min_block_k, fold), block_k)
    tiles = {"block_n": block_n, "chunks": 1, "block_k": block_k, "fold": fold}
    return tiles | {"num_warps": num_warps, "masks_x": call.prologue is not None}


def _one_row_of_sums(
    gpu: DeviceInfo, call: Gemm[Tensor], weight: Quantised, n: int
) -> dict[str, Any]:
    """With less to do for each code, a thread has room for more rows and for longer steps."""
    width, per_load, normed = call.x.shape[1], weight.columns_per_load, call.prologue is not None
    block_k, registers = 64 * per_load, None
    if per_load > 16:
        block_n = 4 if _is_gated(call) else 8
        if normed and width <= 2 * block_k:  # One step. The second pass would take every register.
            block_k, registers = 2 * block_k, 168
    elif normed:
        block_n = 8 if _is_gated(call) else 16
    else:
        block_n, block_k = (8, 2 * block_k) if width > 8 * block_k else (4, block_k)
    block_n = power_of_two(n // (4 * gpu.num_sms) + 1, least=2, most=block_n)
    block_k = power_of_two(width, max(weight.min_block_k, per_load), block_k)
    tiles = {"block_n": block_n, "chunks": 1, "block_k": block_k, "fold": per_load}
    return tiles | {"masks_x": normed, "scales_sums": True, "registers": registers}


def _with_rounds(gpu: DeviceInfo, call: Gemm[Tensor], weight: Quantised) -> dict[str, Any]:
    """Each thread loads one piece of a row, and there are as many programs as the GPU holds."""
    width, per_load = call.x.shape[1], weight.columns_per_load
    block_k = power_of_two(width)
    block_n = 2 if _is_gated(call) and weight.group % 128 else 4  # Scales take registers too.
    if gpu.interpreted:
        block_n = TRITON_MAX_TENSOR_NUMEL // block_k
    num_warps = block_k // (32 * per_load)
    # Wider codes are bound by memory as it is.
    if per_load <= 16 or call.has_adapter or not 1 <= num_warps <= 8 or 4 * width < 3 * block_k:
        return {}
    tiles = sum(triton.cdiv(part.weight.shape[0], block_n) for part in call.projections)
    per_sm = 1 if gpu.interpreted else _SM_REGISTERS // (_ROUND_REGISTERS * 32 * num_warps)
    if (rounds := triton.cdiv(tiles, per_sm * gpu.num_sms)) < 2:
        return {}
    shape = {"block_n": block_n, "block_k": block_k, "rounds": rounds}
    return shape | {"num_warps": num_warps, "registers": _ROUND_REGISTERS}


def _several_rows_of_sums(gpu: DeviceInfo, m: int, n: int) -> dict[str, Any]:
    """wgmma takes 64 rows of the weight, and at least 16 of x. Chunks make up either."""
    chunks = (1 if n >= 64 * gpu.num_sms and not gpu.interpreted else 2) * (2 if m <= 8 else 1)
    tiles = {"block_n": 64 // chunks, "chunks": chunks, "block_k": scaled_sums.DOT_RUN}
    # Two programs that start early on one SM would leave another without any.
    late = {"pdl": False} if n <= tiles["block_n"] * gpu.num_sms else {}
    return tiles | {"num_stages": 4, "scales_sums": True} | late


def _several_rows(gpu: DeviceInfo, call: Gemm[Tensor], itemsize: int, n: int) -> dict[str, Any]:
    (m, width), gated = call.x.shape, _is_gated(call)
    if n >= 64 * gpu.num_sms:
        block_n, chunks, block_k, num_stages = 64, 1, 128, 4 if gated else 3
    else:
        block_n, chunks, block_k, num_stages = 16, 4, 64, 6 if width > 4096 else 4
        # Whole sectors of a row of the weight.
        if _is_transposed(call.weights[0]) and n >= 24 * gpu.num_sms:
            block_n, num_stages = 32, 4
    early = {}
    if quantised := [weight for weight in call.weights if isinstance(weight, Quantised)]:
        block_k, itemsize = 128, 1
        if call.compute_dtype == torch.float32:  # The error of a step's sum grows with its length.
            block_k = 32
        elif quantised[0].columns_per_load <= 16 and (chunks == 1 or width > 8192):
            block_k, num_stages = 256, 3 if chunks == 1 else 4
        block_k = max(block_k, *(weight.min_block_k for weight in quantised))
    elif n <= block_n * gpu.num_sms and not gated:
        # So few programs keep the memory busy only with deep pipelines and an early start.
        num_stages, early = 8, {"pdl": gpu.has_pdl and call.preload_weights}
    line = block_n * (2 if gated else 1) * itemsize + power_of_two(m, MIN_DOT) * call.x.itemsize
    num_stages = max(min(num_stages, gpu.shared_memory // (line * chunks * block_k)), 1)
    tiles = {"block_n": block_n, "chunks": chunks, "block_k": block_k, "num_stages": num_stages}
    return tiles | early


def choose_config(gpu: DeviceInfo, call: Gemm[Tensor]) -> SkinnyConfig:
    m, width = call.x.shape
    each_row = m <= MAX_SEPARATE_ROWS
    stored = [weight.operands[0] for weight in call.weights]
    n, itemsize = sum(weight.shape[0] for weight in call.weights), stored[0].itemsize
    quantised = [weight for weight in call.weights if isinstance(weight, Quantised)]
    resident = sum(matrix.nbytes for matrix in stored) <= _RESIDENT_BYTES * gpu.num_sms
    if each_row and quantised:
        widest = max(quantised, key=lambda weight: weight.min_block_k)
        if m == 1 and scaled_sums.suits_one_row(call):  # Two rows share their decoding.
            tiles = _one_row_of_sums(gpu, call, widest, n) | _with_rounds(gpu, call, widest)
        else:
            tiles = _one_row_of_codes(call, widest)
        if gpu.interpreted and "rounds" not in tiles:
            tiles["block_n"] = power_of_two(n, most=256)
    elif scaled_sums.suits_several_rows(call) and (gpu.has_wgmma or gpu.interpreted):
        tiles = _several_rows_of_sums(gpu, m, n)
    elif gpu.interpreted:
        least = max([MIN_DOT, *(weight.min_block_k for weight in quantised)])
        block_k = power_of_two(width // 2, least, most=128)
        tiles = {"block_n": power_of_two(n, MIN_DOT, 2048), "chunks": 2, "block_k": block_k}
    elif each_row and _is_transposed(call.weights[0]):
        tiles = _one_row_across(gpu, n, itemsize)
    elif each_row:
        tiles = _one_dense_row(gpu, call, n, resident)
    else:
        tiles = _several_rows(gpu, call, itemsize, n)
    # Programs that start early land unevenly on the SMs, which a long product cannot afford.
    tiles.setdefault("pdl", gpu.has_pdl and call.preload_weights and (each_row or resident))
    config = SkinnyConfig(
        block_m=1 if each_row else power_of_two(m, least=8),
        **tiles,  # type: ignore[arg-type]
        width=width,
        dot_dtype=str(call.compute_dtype),
        has_fp8=gpu.has_fp8,
        has_ptx=not gpu.interpreted,
        tf32=gpu.tf32 and call.compute_dtype == torch.float32,
    )
    return gpu.tuned(config)
