"""Tiles as data: a module of tables for each architecture, and `sm_90.py` for those that have none.

A table is text, which `benchmarks/tiles.py` measures and rewrites. A call gets the first row whose
conditions all hold, as in `gated !resident rows<=8`. The cells are fields of a config, where `.` is
the default. But `loads` is `block_k` in loads of one thread, `n_bytes` is `block_n` in bytes, and
`late` is `signals_late`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ntcompile.ops.gemm.weights import LOAD_BYTES, Weight
from ntcompile.runtime import DeviceInfo

_CONDITION = re.compile(r"(!?)(\w+)(?:([<>=]+)(\d+))?")
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}


class Row(NamedTuple):
    conditions: str
    tiles: dict[str, int]

    def serves(self, facts: Mapping[str, float]) -> bool:
        return all(
            _TESTS[test or ">"](facts[fact], int(bound or 0)) != bool(negated)
            for negated, fact, test, bound in _CONDITION.findall(self.conditions)
        )


@functools.cache
def tables_of(arch: int) -> Any:
    own = f"{__name__}.sm_{arch}"
    return importlib.import_module(own if importlib.util.find_spec(own) else f"{__name__}.sm_90")


@functools.cache
def rows_of(arch: int, table: str) -> list[Row]:
    lines = getattr(tables_of(arch), table).splitlines()
    (_, header), *rows = (line.split("|") for line in lines if line and line[0] != "#")
    cells = ((when, zip(header.split(), row.split(), strict=True)) for when, row in rows)
    return [Row(when.strip(), {k: int(v) for k, v in row if v != "."}) for when, row in cells]


def columns_per_thread(weight: Weight[Tensor]) -> int:
    """Those that one load has of a row. A load along N has one word of each."""
    if not weight.is_transposed:
        return weight.columns_per_load
    return weight.shape[-1] // weight.operands[0].shape[len(weight.shape) - 1]


def look_up(gpu: DeviceInfo, table: str, weight: Weight[Tensor], **facts: float) -> dict[str, Any]:
    """The config fields in the row for a call, which has these facts besides its weight's."""
    per_thread, itemsize = columns_per_thread(weight), weight.operands[0].itemsize
    own = {
        "width": weight.shape[-1],
        "row_loads": weight.shape[-1] / per_thread,
        "ragged": weight.shape[-1].bit_count() > 1,
        "transposed": weight.is_transposed,
        "quantised": weight.is_quantised,
        "codebook": weight.always_scales_sums,
        "nibbles": weight.columns_per_load > LOAD_BYTES,
        "outputs_per_sm": facts["outputs"] / gpu.num_sms,
        "n_bytes_per_sm": facts["outputs"] * itemsize / gpu.num_sms,
    }
    tiles = dict(next(row for row in rows_of(gpu.arch, table) if row.serves(own | facts)).tiles)
    if "loads" in tiles:
        tiles["block_k"] = tiles.pop("loads") * per_thread
    if "n_bytes" in tiles:
        tiles["block_n"] = tiles.pop("n_bytes") // itemsize
    if "late" in tiles:
        tiles["signals_late"] = bool(tiles.pop("late"))
    return tiles
