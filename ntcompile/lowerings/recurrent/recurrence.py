from __future__ import annotations

from torch import Tensor

from ntcompile.lowerings.recurrent.chunks import chunk_by_chunk
from ntcompile.lowerings.recurrent.step import token_by_token
from ntcompile.ops.recurrent.recurrence import (
    MAX_STEP_TOKENS,
    FilteredRecurrenceInPlace,
    Recurrence,
    RecurrenceInPlace,
)
from ntcompile.runtime import Candidates, DeviceInfo, lowers


@lowers(Recurrence)
@lowers(RecurrenceInPlace)
@lowers(FilteredRecurrenceInPlace)
def lower(gpu: DeviceInfo, call: Recurrence[Tensor], outputs: list[Tensor]) -> Candidates:
    if call.value.shape[1] > MAX_STEP_TOKENS and call.filter is None:
        yield from chunk_by_chunk(gpu, call, outputs)
    yield token_by_token(gpu, call, outputs)
