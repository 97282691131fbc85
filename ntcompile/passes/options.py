"""What the user asks of the passes."""

from __future__ import annotations

import dataclasses

from ntcompile.patterns.user.rule import UserRule


@dataclasses.dataclass(frozen=True)
class Options:
    disable: tuple[str, ...] = ()
    force: bool = False
    unshared_writes: bool = False
    verify: bool = False
    dump: str | None = None
    max_num_configs: int = 16
    patterns: tuple[UserRule, ...] = ()
    # These follow Inductor's `max_autotune` and `coordinate_descent_tuning`.
    tune: bool = False
    descent: bool = False
