"""Which kernel takes dense 16-bit weights times up to 128 rows, where the GPU has wgmma.

With more rows a matmul is bound by arithmetic, and on an H200 our kernels were no faster than
cuBLAS.
"""

from __future__ import annotations

import triton
from torch import Tensor

from ntcompile.lowerings.gemm.kernels import split_k
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.gemm import FEW_16_BIT_ROWS, FEW_ROWS
from ntcompile.ops.gemm.weights import Dense
from ntcompile.runtime import DeviceInfo, has_aligned_rows

# The outputs of a program: those of one warp group, and of two.
_NARROW_TILE, _WIDE_TILE = 64, 128
# A vocabulary has more wide tiles for each SM than this, and nothing to fuse.
_MOST_WAVES = 2
_SECTOR = 32


def _is_plain(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    if not gpu.has_wgmma or call.has_adapter or any(type(w) is not Dense for w in call.weights):
        return False
    stored = [w.operands[0].T if w.is_transposed else w.operands[0] for w in call.weights]
    is_alike = all(t.dtype == call.compute_dtype and has_aligned_rows(t) for t in (call.x, *stored))
    # With many rows, L2 is the limit, and a row that starts within a sector takes more of it.
    fills_sectors = len(call.x) <= FEW_ROWS or call.x.shape[1] * call.x.itemsize % _SECTOR == 0
    return is_alike and fills_sectors and call.x.itemsize == 2


def _programs(call: Gemm[Tensor], tile: int) -> int:
    return sum(triton.cdiv(part.weight.shape[0], tile) for part in call.projections)


def is_split(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    """Whether the sums of one narrow weight are worth splitting among programs.

    Otherwise each SM takes few outputs, and reads more of x than of the weight.
    """
    rows, width = call.x.shape
    programs = _programs(call, _NARROW_TILE)
    if len(call.weights) > 1 or 2 * programs > gpu.num_sms or not _is_plain(gpu, call):
        return False
    if rows > FEW_ROWS:
        return rows <= split_k.MAX_ROWS
    if rows > 16:
        return width > 1024
    return rows > 8 and width > 4096 and 3 * programs <= gpu.num_sms


def is_whole(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    """Whether the kernel for few rows beats cuBLAS on more than `FEW_ROWS` of them."""
    rows, programs = len(call.x), _programs(call, _WIDE_TILE)
    if rows > split_k.MAX_ROWS or not _is_plain(gpu, call):
        return False
    if rows <= FEW_16_BIT_ROWS:
        return programs <= _MOST_WAVES * gpu.num_sms
    # Only sharing a launch gains here, and a second wave of programs would lose that.
    return len(call.weights) > 1 and programs <= gpu.num_sms
