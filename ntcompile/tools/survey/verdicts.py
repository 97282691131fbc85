"""What the survey says of a family."""

from __future__ import annotations

import dataclasses

AGREES, HANDED_OVER, DISAGREES, FAILS = "agrees", "handed over", "DISAGREES", "FAILS"
NOT_CHECKED = "no tiny model runs in eager"
# In float32, rounding is far below this share of the largest logit, and a mistake is far above.
TOLERANCE = 1e-4


@dataclasses.dataclass
class Row:
    family: str
    verdict: str
    fused: dict[str, int] = dataclasses.field(default_factory=dict)
    declined: list[str] = dataclasses.field(default_factory=list)
    detail: str = ""
    launches: float | None = None
    # In generation: the `AutoModelFor` class that built the model, and what it was given.
    task: str = ""
    inputs: str = ""


def summary(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]
