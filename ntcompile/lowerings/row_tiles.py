"""The tile choice of the kernels that read and write each element once."""

from __future__ import annotations

from typing import Any

from ntcompile.lowerings.arranging import power_of_two
from ntcompile.runtime import DeviceInfo

_ELEMENTS = 2048
_ELEMENTS_PER_WARP = 512
_COARSE_ELEMENTS = 4096


def row_tile(gpu: DeviceInfo, rows: int, block_n: int) -> dict[str, Any]:
    """The config fields for tiles of whole rows, or of `block_n` of each."""
    few = rows * block_n < gpu.num_sms * _ELEMENTS
    block_m = max((_ELEMENTS_PER_WARP if few else _ELEMENTS) // block_n, 1)
    num_warps = power_of_two(block_m * block_n // _ELEMENTS_PER_WARP, most=16)
    block_m = gpu.coarsened(block_m, _COARSE_ELEMENTS // block_n)
    # A short kernel is mostly launch latency, which PDL hides.
    return {"block_m": block_m, "num_warps": num_warps, "pdl": few and gpu.has_pdl}
