"""The tile choice of the kernels that read and write each element once."""

from __future__ import annotations

from typing import Any

from ntcompile.lowerings.arranging import power_of_two
from ntcompile.runtime import DeviceInfo

_ELEMENTS = 2048
_ELEMENTS_PER_WARP = 512
_INTERPRETER_ELEMENTS = 1 << 15


def row_tile(gpu: DeviceInfo, rows: int, columns: int) -> dict[str, Any]:
    """The config fields for tiles of whole rows, or of `columns` of each."""
    if gpu.interpreted:
        return {"rows": max(_INTERPRETER_ELEMENTS // columns // 8, 1)}
    few = rows * columns < gpu.num_sms * _ELEMENTS
    tile_rows = max((_ELEMENTS_PER_WARP if few else _ELEMENTS) // columns, 1)
    num_warps = power_of_two(tile_rows * columns // _ELEMENTS_PER_WARP, most=16)
    # A short kernel is mostly launch latency, which overlapping hides.
    return {"rows": tile_rows, "num_warps": num_warps, "pdl": few and gpu.has_pdl}
