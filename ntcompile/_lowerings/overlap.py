"""Programmatic dependent launch: a kernel starts while the one before it is still running.

No early access can race with a write, because none yields a value. Until `await_previous` returns,
a program only asks L2 to fetch lines. L2 is the card's point of coherence: a later write updates
those lines, and the real loads, which all follow the wait, see it. Every program waits, so a
kernel cannot finish before its predecessor, and waiting for one kernel waits for all before it.
"""

from __future__ import annotations

import ninetoothed.language as ntl

from .._runtime import Config
from .arithmetic import Tile

_BULK_PREFETCH = (
    "{ .reg .pred wanted; setp.gt.s32 wanted, $2, 0; "
    "@wanted cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)


def release_next(config: Config) -> None:
    if config.overlap:
        ntl.extra.cuda.gdc_launch_dependents()


def prefetch_rows(config: Config, start: Tile, stride: Tile, rows: Tile, size: int) -> None:
    """Fetch `size` bytes of each row into L2, one row a thread. The rows are 16-byte aligned."""
    threads = ntl.arange(0, 32 * config.warps)
    sizes = ntl.where(threads < rows, size, 0)
    ntl.inline_asm_elementwise(
        _BULK_PREFETCH, "=r,l,r", [start + threads * stride, sizes], ntl.int32, False, 1
    )


def await_previous(config: Config) -> None:
    if config.overlap:
        ntl.extra.cuda.gdc_wait()
