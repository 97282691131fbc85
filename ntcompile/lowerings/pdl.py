"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Every program calls `pdl_wait`, so a kernel cannot finish before its predecessor, and waiting
for one kernel waits for all before it. Only two kinds of access come before that wait, and neither
can race with a write:

- A prefetch yields no value. L2 is the GPU's point of coherence, so a later write updates the
  fetched lines, and the real loads, which follow the wait, see it.
- A preloaded weight. Nothing in the graph writes to it, and a kernel that was launched without PDL,
  and so waited for all work before the graph, has already begun. `extern.py` decides this.

Matmuls prefetch no weights into L2. On an H200, that gained at most 0.6% and lost up to 13%.
"""

from __future__ import annotations

import ninetoothed.language as ntl

from ntcompile.ops.arithmetic import Tile
from ntcompile.runtime import Config

_BULK_PREFETCH = (
    "{ .reg .pred wanted; setp.gt.s32 wanted, $2, 0; "
    "@wanted cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)


def pdl_launch_dependents(config: Config) -> None:
    if config.pdl:
        ntl.extra.cuda.gdc_launch_dependents()


def prefetch_rows(starts: Tile, wanted: Tile, size: int) -> None:
    """Fetch `size` bytes of each `wanted` row into L2. The rows are 16-byte aligned."""
    sizes = ntl.where(wanted, size, 0)
    ntl.inline_asm_elementwise(_BULK_PREFETCH, "=r,l,r", [starts, sizes], ntl.int32, False, 1)


def pdl_wait(config: Config) -> None:
    if config.pdl:
        ntl.extra.cuda.gdc_wait()


def pdl_begin(config: Config) -> None:
    """For a kernel that has nothing to do before the wait."""
    pdl_launch_dependents(config)
    pdl_wait(config)
