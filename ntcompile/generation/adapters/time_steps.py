"""Mamba2's limits on its time steps, which transformers applies to a chunk but not to one token.

The logits of a model that has such limits depend on where its text was cut.
"""

from __future__ import annotations

import math
from typing import Any

from torch import nn

from ntcompile.generation.adapters.state import modules_of
from ntcompile.generation.adapters.twins import with_twins

_ATTRIBUTE = "time_step_limit"
UNLIMITED = 0.0, math.inf


def _is_limited(module: nn.Module) -> bool:
    return tuple(vars(module).get(_ATTRIBUTE) or UNLIMITED) != UNLIMITED


def with_limits(model: Any, limits: tuple[float, float]) -> Any:
    """A twin whose limited layers have these limits. The model itself, if it has no such layer."""

    def edit(twin: nn.Module) -> None:
        if _is_limited(twin):
            vars(twin)[_ATTRIBUTE] = limits

    return with_twins(model, filter(_is_limited, modules_of(model)), edit)
