"""Turn a row of a padded batch into a request."""

from __future__ import annotations

import numpy as np

from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.request import Request, Stretch


def request_for(
    interface: CausalLM,
    tokens: np.ndarray,
    mask: np.ndarray,
    positions: np.ndarray | None,
    new_tokens: int,
) -> Request:
    """Padding on the left is dropped, unless the model counts it in its positions."""
    padding = int(np.argmax(mask != 0)) if interface.is_packed else 0
    length = len(tokens) - padding
    request = Request(tokens[padding:].tolist(), length + new_tokens)
    if interface.hides_padding and len(hidden := np.flatnonzero(mask[padding:] == 0)):
        request.hidden = hidden
    if positions is not None and not np.array_equal(positions[padding:], np.arange(length)):
        request.positions = positions[padding:].astype(np.int64)
    return request


def stretch_for(interface: CausalLM, length: int, new_tokens: int) -> Stretch | None:
    """For the texts of a call whose positions reach `length` in the prompt, if RoPE may change."""
    limits = {table.limit for table in interface.rope_tables}
    if not limits or length + new_tokens - 1 <= min(limits):
        return None
    is_gradual = len(limits) > 1 or any(table.kind == "dynamic" for table in interface.rope_tables)
    return Stretch(min(limits), length, is_gradual)


def require_known_tokens(tokens: np.ndarray, count: int, what: str) -> None:
    """On a GPU, the embedding's own check would end the process."""
    if len(outside := tokens[(tokens < 0) | (tokens >= count)]):
        raise ValueError(f"{what} has the id {outside[0]}, but the model's are 0 to {count - 1}")
