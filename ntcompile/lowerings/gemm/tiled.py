"""A product that counts each column's entries while the tile is still in registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arithmetic import Tile, dot, f32, rounded
from ntcompile.lowerings.arranging import (
    MIN_DOT,
    as_pointer,
    broadcast,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.gemm import persistent
from ntcompile.lowerings.gemm.persistent import corner, count_tiles, descriptor
from ntcompile.ops import MatmulNnz
from ntcompile.runtime import (
    Candidates,
    Clear,
    Config,
    DeviceInfo,
    Kernel,
    Library,
    Operands,
    has_aligned_rows,
    lowers,
)

# The time of a tile of 256 rows, in tiles of 128.
_TALL_COST = 1.75
_LARGE_MATMUL = 1 << 26


@dataclass(frozen=True, kw_only=True)
class MatmulConfig(Config):
    rows: int
    columns: int
    depth: int
    activation: str | None
    counted: str
    tf32: bool
    # Sum each step apart. One long float32 chain has several times the error of cuBLAS.
    blocked: bool
    # The persistent kernel's grid, and whether `b` is stored as a Linear's weight is.
    programs: int = 0
    b_transposed: bool = False
    # Whether the last tile has rows past the end, which must not be counted.
    ragged: bool = True

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        tiles = (32, 64, 128, 256)
        schedule = {"num_warps": (4, 8), "num_stages": (2, 3, 4, 5, 6)}
        return {"rows": tiles, "columns": tiles, "depth": (32, 64, 128), **schedule}


def _activate(config: MatmulConfig, sums: Tile, a: Tile, y: Tile) -> tuple[Tile, Tile]:
    """The stored values before and after squaring."""
    if config.activation is not None:
        sums = ntl.maximum(sums, 0.0, propagate_nan=ntl.PropagateNan.ALL)
    rectified = rounded(sums, a)
    if config.activation == "relu_squared":
        return rectified, rounded(f32(rectified) * f32(rectified), y)
    return rectified, rectified


def _counted(config: MatmulConfig, stored: Tile) -> Tile:
    if config.counted == "nonzero":
        return f32(stored) != 0
    return (f32(stored) if config.counted == "positive" else ntl.abs(f32(stored))) > 0


def _add_counts(counts: Tile, columns: Tile, flags: Tile, axis: int) -> None:
    sums = ntl.cast(ntl.sum(ntl.cast(flags, ntl.int32), axis), ntl.int64)
    inside = columns < counts.source.shape[0]
    ntl.atomic_add(counts.source.data_ptr() + columns, sums, mask=inside, sem="relaxed")


def arrangement(config: MatmulConfig, tensors: Operands) -> Operands:
    y = tiled(tensors["y"], config.rows, config.columns)
    arranged = {
        "y": y,
        "counts": as_pointer(tensors["counts"]),
        "a": broadcast(looped(tiled(tensors["a"], config.rows, config.depth), 1), y.shape),
        "b": broadcast(looped(tiled(tensors["b"], config.depth, config.columns), 0), y.shape),
    }
    if "relu" in tensors:
        arranged["relu"] = tiled(tensors["relu"], config.rows, config.columns)
    if "bias" in tensors:
        arranged["bias"] = broadcast(tiled(tensors["bias"], config.columns), y.shape)
    return arranged


def application(config, y, counts, relu, a, b, bias) -> None:
    sums = ntl.zeros((config.rows, config.columns), ntl.float32)
    for step in range(a.shape[0]):
        if config.blocked:  # Subtracting, because Triton folds an addition back into the product.
            sums -= dot(-a[step], b[step], None, False)
        else:
            sums = dot(a[step], b[step], sums, config.tf32)
    if bias is not None:
        sums += f32(bias)[None, :]
    rectified, stored = _activate(config, sums, a, y)
    y = stored
    if relu is not None:
        relu = rectified
    inside = y.offsets(0)[:, None] < y.source.shape[0]
    if config.counted != "nothing":
        _add_counts(counts, y.offsets(1), _counted(config, stored) & inside, 0)


def persistent_application(config, y, counts, relu, a, b, bias) -> None:
    a_tiles = descriptor(a, 1, config.rows, config.depth)
    if config.b_transposed:
        b_tiles = descriptor(b, 0, config.columns, config.depth)
    else:
        b_tiles = descriptor(b, 1, config.depth, config.columns)
    y_tiles = descriptor(y, 1, config.rows, config.columns)
    if relu is not None:
        relu_tiles = descriptor(relu, 1, config.rows, config.columns)

    down, across = count_tiles(config, y)
    for tile in ntl.range(ntl.program_id(0), down * across, config.programs, flatten=True):
        row, column = corner(config, tile, down, across)
        # Accumulated transposed, a column's count is a sum within one warp.
        sums = ntl.zeros((config.columns, config.rows), ntl.float32)
        for step in range(ntl.cdiv(a.source.shape[1], config.depth)):
            depth = step * config.depth
            if config.b_transposed:
                weights = b_tiles.load([column, depth])
            else:
                weights = b_tiles.load([depth, column]).T
            sums = dot(weights, a_tiles.load([row, depth]).T, sums, config.tf32)

        columns = column + ntl.arange(0, config.columns)
        if bias is not None:
            biases = bias.source.data_ptr() + columns * bias.source.stride(0)
            sums += f32(ntl.load(biases, mask=columns < y.source.shape[1], other=0))[:, None]
        rectified, stored = _activate(config, sums, a, y)
        y_tiles.store([row, column], stored.T)
        if relu is not None:
            relu_tiles.store([row, column], rectified.T)
        flags = _counted(config, stored)
        if config.ragged:
            flags &= ntl.arange(0, config.rows)[None, :] < y.source.shape[0] - row
        if config.counted != "nothing":
            _add_counts(counts, columns, flags, 1)


_SHAPES = {"y": "m n", "counts": "n", "relu": "m n", "a": "m k", "b": "k n", "bias": "n"}
KERNEL = Kernel("matmul_nnz", arrangement, application, **_SHAPES)
PERSISTENT_KERNEL = Kernel(
    "matmul_nnz_persistent", persistent.arrangement, persistent_application, **_SHAPES
)


def _tile(gpu: DeviceInfo, m: int, n: int) -> tuple[int, int]:
    """The largest tile that keeps most of the card busy."""
    rows, columns = (power_of_two(size, least=2 * MIN_DOT, most=128) for size in (m, n))
    while not gpu.interpreted and max(rows, columns) > 32:
        # Below 64 x 128 a tile is hardly faster, so that one may leave more processors idle.
        enough = 0.4 if (rows, columns) == (64, 128) else 0.75
        if triton.cdiv(m, rows) * triton.cdiv(n, columns) >= enough * gpu.num_sms:
            break
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    return rows, columns


def _default_config(gpu: DeviceInfo, call: MatmulNnz[Tensor]) -> MatmulConfig:
    (m, k), itemsize = call.a.shape, call.a.itemsize
    rows, columns = _tile(gpu, m, call.b.shape[1])
    blocked = itemsize == 4 and not (gpu.tf32 or gpu.interpreted)
    depth, num_stages = 128 // itemsize, 3
    if itemsize == 2 and gpu.has_async_mma and rows * columns < 128 * 128:
        # With one program a processor, only its own loads can hide their latency.
        depth, num_stages = (64, 6) if rows * columns == 64 * 128 else (128, 4)
    return MatmulConfig(
        rows=rows,
        columns=columns,
        depth=MIN_DOT if blocked else power_of_two(k, MIN_DOT, most=depth),
        blocked=blocked,
        activation=call.activation,
        counted=call.counted,
        tf32=gpu.tf32 and itemsize == 4,
        num_warps=8 if rows * columns >= 128 * 128 else 4,
        num_stages=num_stages,
    )


def _waves(gpu: DeviceInfo, y: Tensor, rows: int) -> int:
    """How many tiles the busiest program of the persistent kernel computes."""
    tiles = triton.cdiv(y.shape[0], rows) * triton.cdiv(y.shape[1], 128)
    return triton.cdiv(tiles, gpu.num_sms)


@lowers(MatmulNnz)
def lower(gpu: DeviceInfo, call: MatmulNnz[Tensor], outputs: list[Tensor]) -> Candidates:
    y, counts = outputs[:2]
    if call.a.itemsize == 4 and not gpu.tf32 and y.numel() * call.a.shape[1] >= _LARGE_MATMUL:
        yield Library("cuBLAS is faster for a large product in full float32")
    kernel, config = KERNEL, _default_config(gpu, call)
    b_transposed = has_aligned_rows(call.b.T)
    reachable = persistent.reaches(gpu, call.a, y, call.b.T if b_transposed else call.b)
    large = config.rows == config.columns == 128
    if reachable and large and y.itemsize == 2:
        kernel = PERSISTENT_KERNEL
        config = replace(config, programs=gpu.num_sms, b_transposed=b_transposed, num_stages=4)
        if _TALL_COST * _waves(gpu, y, 256) <= _waves(gpu, y, 128) and not call.keep_relu:
            config = replace(config, rows=256, num_stages=3)
    config = gpu.tuned(config)
    config = replace(config, ragged=y.shape[0] % config.rows != 0)
    operands = {"y": y, "counts": counts, "a": call.a, "b": call.b, "bias": call.bias}
    yield [Clear(counts), kernel(config, **operands, relu=outputs[2] if call.keep_relu else None)]
