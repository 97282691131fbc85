"""Repairs of PyTorch's bugs. `tests/repairs/` fails once one of them is needless."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# For each repair, the first torch that is known not to need it, if there is one.
FIXED_BY: dict[str, str | None] = {}


def repair(fixed_by: str | None) -> Callable[[Any], Any]:
    def record(function: Any) -> Any:
        FIXED_BY[function.__name__] = fixed_by
        return function

    return record
