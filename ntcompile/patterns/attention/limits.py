"""The calls that the kernels cannot take, and those that a library runs over 5% faster.

benchmarks/single_kernels.py has a case for each slower class. Sizes are judged as first seen.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ntcompile.fx.rule import require
from ntcompile.fx.sizes import hint, unify
from ntcompile.ops.attention.attention import MAX_HEAD_SIZE
from ntcompile.runtime import tf32_allowed

_LONG = 192
_LARGE_PRODUCT = 1 << 26
# Up to this head size, our causal kernel keeps up with cuDNN's.
_SMALL_HEAD = 64


def require_head_sizes(*sizes: Any) -> None:
    fit = all(guard_or_false(size <= MAX_HEAD_SIZE) for size in sizes)
    require(fit, f"a head has more than {MAX_HEAD_SIZE} elements")


def require_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    require(2 <= query.ndim == key.ndim == value.ndim <= 4, "it has over four dimensions, or a mix")
    agree = unify(query.shape[:-3], key.shape[:-3]) and unify(key.shape[:-1], value.shape[:-1])
    require(agree, "its batches are broadcast")
    if query.ndim > 2:
        require(bool(query.shape[-3] % key.shape[-3] == 0), "its query heads are broadcast")
    require_head_sizes(query.shape[-1], value.shape[-1])


def _is_long(*sizes: Any) -> bool:
    return all((hint(size) or 0) >= _LONG for size in sizes)


def _needs_full_float32(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.float32 and not tf32_allowed()


def slower_attention(result: torch.Tensor, queries: Any, keys: Any) -> str | None:
    if _needs_full_float32(result) and _is_long(queries, keys):
        return "PyTorch is faster for a long attention in full float32"
    return None


def slower_sdpa(result: torch.Tensor, key: torch.Tensor, masked: bool, causal: bool) -> str | None:
    lengths = result.shape[-2], key.shape[-2]
    keeps_up = masked or (causal and (hint(key.shape[-1]) or 0) <= _SMALL_HEAD)
    if _is_long(*lengths) and not keeps_up:
        return "PyTorch's own kernel is faster for a long SDPA that has no mask"
    return slower_attention(result, *lengths)


def slower_product(a: torch.Tensor, b: torch.Tensor) -> str | None:
    size = math.prod(hint(size) or 0 for size in (*a.shape, b.shape[1]))
    if _needs_full_float32(a) and size >= _LARGE_PRODUCT:
        return "cuBLAS is faster for a large product in full float32"
    return None
