"""The ways to run an attention, the best first."""

from __future__ import annotations

from torch import Tensor

from ntcompile.lowerings.attention.append import append
from ntcompile.lowerings.attention.latent import expand, lower_absorbed
from ntcompile.lowerings.attention.library import by_sdpa, why_faster
from ntcompile.lowerings.attention.long_prefill import lower_long_sweeps
from ntcompile.lowerings.attention.prefill import lower_many_queries
from ntcompile.lowerings.attention.roll import roll
from ntcompile.lowerings.attention.split_kv import lower_few_queries
from ntcompile.ops import Attention, CachedAttention, Sdpa
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.attention.masking import TILE
from ntcompile.runtime import LAST_RESORT, Candidates, DeviceInfo, Library, Steps, lowers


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


@lowers(FusedAttention)
@lowers(CachedAttention)
def lower_fused(gpu: DeviceInfo, call: FusedAttention[Tensor], outputs: list[Tensor]) -> Candidates:
    writes = isinstance(call, CachedAttention)
    first: Steps = [roll(gpu, call)] if isinstance(call, CachedAttention) and call.rolls else []
    batch, _, tokens, _ = call.query.shape
    # Writes that another row may read need a launch of their own.
    may_share = isinstance(call, CachedAttention) and not call.unshared_writes
    is_inline = tokens == 1 and not (may_share and call.page_table is not None and batch > 1)
    if not is_inline and (writes or call.prepares_query):
        launch, query = append(gpu, call)
        first, call = [*first, launch], call.after_preparing(query)
    if call.latent is None:
        ways = lower(gpu, call, outputs)
    elif tokens < TILE:
        ways = lower_absorbed(gpu, call, call.latent, outputs)
    else:
        steps, attention = expand(call, call.latent)
        first, ways = first + steps, lower(gpu, attention, outputs)
    for way in ways:
        if not isinstance(way, Library):
            yield first + way
        elif (attend := way.function) is not None:
            yield Library(way.reason, lambda call, attend=attend: attend(call.unfused()))  # type: ignore[misc]
