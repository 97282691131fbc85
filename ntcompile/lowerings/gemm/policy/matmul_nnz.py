"""The candidates for a matmul with counts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.gemm.kernels import cublas, persistent, tiled
from ntcompile.lowerings.gemm.kernels.output import counting_fields
from ntcompile.ops import MatmulNnz
from ntcompile.runtime import Candidates, DeviceInfo, TorchCall, has_aligned_rows, lowers

# The time of a tile of 256 rows, in tiles of 128.
_TALL_COST = 1.75
_LARGE_MATMUL = 1 << 26
_SHORT_SUM = 1024
_BUSY = 0.85


def _tile(gpu: DeviceInfo, m: int, n: int) -> tuple[int, int]:
    """The largest tile that keeps most SMs busy."""
    block_m, block_n = (power_of_two(size, least=2 * MIN_DOT, most=128) for size in (m, n))
    while max(block_m, block_n) > 32:
        # Below 64 x 128 a tile is hardly faster, so that one may leave more SMs idle.
        enough = 0.4 if (block_m, block_n) == (64, 128) else 0.75
        if triton.cdiv(m, block_m) * triton.cdiv(n, block_n) >= enough * gpu.num_sms:
            break
        if block_m >= block_n:
            block_m //= 2
        else:
            block_n //= 2
    return block_m, block_n


def _tiled_config(gpu: DeviceInfo, call: MatmulNnz[Tensor], **fields: Any) -> tiled.TiledConfig:
    (m, k), itemsize = call.a.shape, call.a.itemsize
    block_m, block_n = _tile(gpu, m, call.b.shape[1])
    blocked = itemsize == 4 and not gpu.tf32
    block_k, num_stages = 128 // itemsize, 3
    if itemsize == 2 and gpu.has_async_mma and block_m * block_n < 128 * 128:
        # With one program on an SM, only its own loads can hide their latency.
        block_k, num_stages = (64, 6) if block_m * block_n == 64 * 128 else (128, 4)
    return tiled.TiledConfig(
        block_m=block_m,
        block_n=block_n,
        block_k=MIN_DOT if blocked else power_of_two(k, MIN_DOT, most=block_k),
        blocked=blocked,
        tf32=gpu.tf32 and itemsize == 4,
        num_warps=8 if block_m * block_n >= 128 * 128 else 4,
        num_stages=num_stages,
        **fields,
    )


def _waves(gpu: DeviceInfo, y: Tensor, block_m: int) -> int:
    """How many tiles the busiest program of the persistent kernel computes."""
    tiles = triton.cdiv(y.shape[0], block_m) * triton.cdiv(y.shape[1], 128)
    return triton.cdiv(tiles, gpu.num_sms)


def _persistent_configs(
    gpu: DeviceInfo, call: MatmulNnz[Tensor], y: Tensor, tiles: tiled.TiledConfig
) -> Iterator[persistent.PersistentConfig]:
    b_transposed = has_aligned_rows(call.b.T)
    addressable = persistent.can_address(gpu, call.a, y, call.b.T if b_transposed else call.b)
    if not (addressable and tiles.block_m == tiles.block_n == 128 and y.itemsize == 2):
        return
    config = persistent.PersistentConfig(
        **vars(tiles), programs=gpu.num_sms, b_transposed=b_transposed
    )
    if _TALL_COST * _waves(gpu, y, 256) <= _waves(gpu, y, 128) and not call.keep_rounded:
        yield replace(config, block_m=256, num_stages=3)
    yield from (replace(config, num_stages=num_stages) for num_stages in (4, 2))


def _why_cublas(gpu: DeviceInfo, call: MatmulNnz[Tensor], y: Tensor) -> str | None:
    depth, waves = call.a.shape[1], _waves(gpu, y, 128)
    # Over a long sum the counts save little, and cuBLAS has more ways to share it out.
    fills_the_gpu = waves > 1 and y.numel() >= _BUSY * waves * gpu.num_sms * 128 * 128
    if depth > _SHORT_SUM and not fills_the_gpu:
        return "cuBLAS is faster for a long sum whose tiles do not fill the GPU"
    if y.numel() * depth < _LARGE_MATMUL:
        return None
    if call.a.itemsize == 4 and not gpu.tf32:
        return "cuBLAS is faster for a large matmul in full float32"
    if any(max(matrix.stride()) * matrix.itemsize % 32 for matrix in (call.a, call.b)):
        return "cuBLAS is faster for a large matmul whose rows are no multiple of 32 bytes"
    return None


@lowers(MatmulNnz)
def lower(gpu: DeviceInfo, call: MatmulNnz[Tensor], outputs: list[Tensor]) -> Candidates:
    y, binding = outputs[0], Binding()
    clear = [TorchCall(Tensor.zero_, (sums,)) for sums in outputs[1 : 1 + len(call.counts)]]
    if reason := _why_cublas(gpu, call, y):
        yield [*clear, *cublas.counted_steps(call, outputs, reason)]

    tiles = _tiled_config(gpu, call, **counting_fields(binding, call, outputs))
    kept = outputs[-1] if call.keep_rounded else None
    operands = {"y": y, "kept": kept, "a": call.a, "b": call.b}
    for config in _persistent_configs(gpu, call, y, tiles):
        config = gpu.tuned("persistent", config)
        config = replace(config, ragged=len(y) % config.block_m != 0)
        yield [*clear, persistent.KERNEL(config, binding.tensors, **operands)]
    for num_stages in (tiles.num_stages, 2):
        plain = gpu.tuned("tiled", replace(tiles, num_stages=num_stages))
        yield [*clear, tiled.KERNEL(plain, binding.tensors, **operands)]
    if not reason:
        yield [*clear, *cublas.counted_steps(call, outputs, "our kernel does not fit this GPU")]
