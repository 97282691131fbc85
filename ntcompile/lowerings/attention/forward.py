"""The ways to run an attention, the best first."""

from __future__ import annotations

from torch import Tensor

from ntcompile.lowerings.attention.append import append
from ntcompile.lowerings.attention.library import by_sdpa, why_faster
from ntcompile.lowerings.attention.long_prefill import lower_long_sweeps
from ntcompile.lowerings.attention.prefill import lower_many_queries
from ntcompile.lowerings.attention.roll import roll
from ntcompile.lowerings.attention.split_kv import lower_few_queries
from ntcompile.ops import Attention, CachedAttention, Sdpa
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import LAST_RESORT, Candidates, DeviceInfo, Library, lowers


@lowers(Attention)
@lowers(Sdpa)
def lower(gpu: DeviceInfo, call: Attention[Tensor], outputs: list[Tensor]) -> Candidates:
    if reason := why_faster(gpu, call):
        yield by_sdpa(call, reason)
    yield from lower_long_sweeps(gpu, call, outputs)
    is_step = call.query.shape[2] < TILE and not call.dropout
    kernels = lower_few_queries if is_step else lower_many_queries
    yield from kernels(gpu, call, outputs)
    yield by_sdpa(call, LAST_RESORT)


@lowers(CachedAttention)
def lower_cached(
    gpu: DeviceInfo, call: CachedAttention[Tensor], outputs: list[Tensor]
) -> Candidates:
    first = [roll(gpu, call)] if call.rolls else []
    batch, _, tokens, _ = call.query.shape
    # A row may read a page that another row writes, so those writes need a launch of their own.
    if tokens == 1 and (call.page_table is None or batch == 1):
        yield from ([*first, *steps] for steps in lower_few_queries(gpu, call, outputs))  # type: ignore[misc]
        return
    launch, query = append(gpu, call)
    for way in lower(gpu, call.attention(query), outputs):
        if not isinstance(way, Library):
            yield [*first, launch, *way]
        elif (attend := way.function) is not None:
            yield Library(way.reason, lambda call, attend=attend: attend(call.write()))  # type: ignore[misc]
