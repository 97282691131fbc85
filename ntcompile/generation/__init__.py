"""A decode loop for transformers models that replays one CUDA graph for each token."""

from __future__ import annotations

from typing import Any

from ntcompile.dependencies import require_module


def generate(model: Any, input_ids: Any = None, **kwargs: Any) -> Any:
    """`model.generate(input_ids, **kwargs)`, with prefill and decode compiled by ntops.

    It needs no cache or compile settings. A request that the loop does not serve, such as a beam
    search, goes to transformers' own loop with a warning that says why.
    """
    require_module("transformers", extra="models")
    from ntcompile.generation.entry import serve

    return serve(model, input_ids, kwargs)
