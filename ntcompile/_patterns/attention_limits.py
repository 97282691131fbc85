"""The attentions that the kernels cannot take, and those that a library runs faster."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .._graph.nodes import hint
from .._ops.attention import MAX_HEAD_SIZE
from .rule import require

_LONG = 256


def require_head_sizes(*sizes: Any) -> None:
    fit = all(guard_or_false(size <= MAX_HEAD_SIZE) for size in sizes)
    require(fit, f"a head has more than {MAX_HEAD_SIZE} elements")


def slower_attention(
    result: torch.Tensor, queries: Any, keys: Any, spelled_out: bool, masked: bool
) -> str | None:
    is_long = all((hint(size) or 0) >= _LONG for size in (queries, keys))
    if is_long and not masked:
        return "PyTorch's own kernel is faster for a long SDPA that has no mask"
    return None
