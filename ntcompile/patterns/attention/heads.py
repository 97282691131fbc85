"""The batches and heads that the attention op takes."""

from __future__ import annotations

from typing import Any

import torch

from ntcompile.fx.rule import require
from ntcompile.fx.sizes import hint, known, unify
from ntcompile.ops.attention.attention import MAX_HEAD_SIZE, MAX_INFERENCE_HEAD_SIZE


def require_head_sizes(*sizes: Any, is_training: bool = False) -> None:
    """This adds no guard: the op leaves a later call with larger heads to PyTorch."""
    widest = max(hint(size) or 0 for size in sizes)
    limit = MAX_HEAD_SIZE if is_training else MAX_INFERENCE_HEAD_SIZE
    require(
        widest <= limit, f"a head has more than {limit} elements{', in training' * is_training}"
    )


def require_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    grouped: bool,
    is_training: bool = False,
) -> None:
    """With `grouped`, PyTorch has checked that the KV heads divide the query heads."""
    require(2 <= query.ndim == key.ndim == value.ndim <= 4, "it has over four dimensions, or a mix")
    agree = unify(query.shape[:-3], key.shape[:-3]) and unify(key.shape[:-1], value.shape[:-1])
    require(agree, "its batches are broadcast")
    if query.ndim > 2 and not grouped and not known(key.shape[-3] == 1):
        require(unify(query.shape[-3:-2], key.shape[-3:-2]), "its query heads are broadcast")
    require_head_sizes(query.shape[-1], value.shape[-1], is_training=is_training)
