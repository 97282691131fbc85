"""Send graphs and kernels to TORCH_TRACE, and to the folder that `ntops.dump` names."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

from ntcompile._compat.torch import trace_structured
from ntcompile.runtime.cache import write_atomically


def log_artifact(name: str, render: Callable[[], str], folder: str | None) -> None:
    """`render` gives Python source, and is called only if somebody is listening."""
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": name, "encoding": "string"},
        payload_fn=render,
        expect_trace_id=False,
    )
    if folder is not None:
        text = render()
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        write_atomically(Path(folder, f"{name}_{digest}.py"), text.encode())
