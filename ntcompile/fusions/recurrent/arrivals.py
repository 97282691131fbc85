from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.fx import is_erased
from ntcompile.fx.editing import Editor
from ntcompile.fx.memo import shared_by_layers
from ntcompile.fx.nodes import shape, value
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.sizes import known
from ntcompile.ops.recurrent.recurrence import MAX_STEP_TOKENS, Recurrence


def is_step(call: Recurrence[Node]) -> bool:
    return known(shape(call.value)[1] <= MAX_STEP_TOKENS)


def arrivals_for(edit: Editor, call: Recurrence[Node]) -> Any:
    """Each launch leaves its counters at zero, so all layers use the same ones."""
    if not is_step(call) or call.arrivals is not None:
        return call.arrivals
    made, sizes = shared_by_layers(edit.place.graph, "arrivals"), shape(call.value)[::2]
    key = value(call.value).device, *map(as_sympy, sizes)
    if key not in made or is_erased(made[key]) or made[key] > edit.place:
        edit = edit.at(edit.place, shared=True)
        made[key] = edit.full(edit.find_sizes(sizes), 0, torch.int32, beside=call.value)
    return made[key]
