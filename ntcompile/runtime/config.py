from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A kernel's compile-time constants. Each kernel adds its tiles and its switches."""

    num_warps: int = 4
    num_stages: int = 1
    # A cap on each thread's registers, so that more programs share an SM.
    registers: int | None = None
    # Launch while the previous kernel still runs. The application must call `pdl_wait`.
    pdl: bool = False
    # The name under which its fields are tuned, if they are.
    launch: str = dataclasses.field(default="", compare=False)

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        """The values worth measuring for each field that changes speed alone."""
        return {}
