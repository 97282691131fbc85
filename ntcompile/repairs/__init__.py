"""Repairs of other projects' bugs. `tests/repairs/` fails once one of them is needless."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# For each repair, the project that has the bug, and its first release without it, if there is one.
FIXED_BY: dict[str, tuple[str, str | None]] = {}


def repair(project: str, fixed_by: str | None) -> Callable[[Any], Any]:
    def record(function: Any) -> Any:
        FIXED_BY[function.__name__] = project, fixed_by
        return function

    return record
