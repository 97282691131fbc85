"""Attention by PyTorch's SDPA, and the calls that it runs over 5% faster.

benchmarks/single_kernels.py has a case for each class.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.ops import Attention, Sdpa
from ntcompile.runtime import DeviceInfo, Library

_LONG = 192
# Up to this head size, our causal kernel keeps up with cuDNN's.
_SMALL_HEAD = 64
# A wider head is padded to twice this.
_WIDEST_TILE = 512
# Drawing the dropout's words and one more launch take a slow host about 0.1 ms, which our kernels
# gain on this many scores.
_FEW_SCORES = 1 << 26


def why_faster(gpu: DeviceInfo, call: Attention[Tensor]) -> str | None:
    """Symbolic sizes get a guard for each test, so a size is tested only where it decides."""
    scores = math.prod(call.query.shape[:3]) * call.num_keys
    if isinstance(call, Sdpa) and call.dropout and scores < _FEW_SCORES:
        return "with dropout and this few scores, our launches cost the host more than they save"
    if call.from_unmasked_sdpa and (call.upper is None or call.key.shape[3] > _SMALL_HEAD):
        reason = "PyTorch's own kernel is faster for a long SDPA that has no mask"
    elif call.query.dtype == torch.float32 and not gpu.tf32:
        reason = "PyTorch is faster for a long attention in full float32"
    elif min(call.key.shape[3], call.value.shape[3]) > _WIDEST_TILE:
        reason = f"PyTorch is faster for a long attention with heads of over {_WIDEST_TILE}"
    else:
        return None
    return reason if call.query.shape[2] >= _LONG and call.num_keys >= _LONG else None


def by_sdpa(call: Attention[Tensor], reason: str) -> Library:
    return Library(reason, _sdpa if _is_sdpa(call) else None)


def _is_sdpa(call: Attention[Tensor]) -> bool:
    extras = (call.softcap, call.sinks, call.fill, call.query_noise)
    if call.keep_statistics or any(extra is not None for extra in extras):
        return False
    if call.empty_is_nan:  # SDPA gives zeros to a query that sees nothing.
        return call.mask is None and _is_causal(call) is not None
    # Under a float mask, SDPA's kernels differ on a row that is all `finfo.min`.
    return call.mask is None or call.mask.dtype == torch.bool


def _is_causal(call: Attention[Tensor]) -> bool | None:
    """SDPA's `is_causal` for the call's band, or None if it takes a mask."""
    queries, keys = call.query.shape[2], call.num_keys
    lower, upper = call.band(queries, keys)
    if lower > 1 - queries:
        return None
    if upper >= keys - 1:
        return False
    return True if upper == 0 and call.mask is None else None


def _mask(call: Attention[Tensor], with_band: bool) -> Tensor | None:
    sizes = call.query.shape[2], call.key.shape[2]
    mask = None if call.mask is None else call.mask[(None,) * (4 - call.mask.ndim)]
    if not with_band:
        return None if mask is None else mask.expand(-1, -1, *sizes)
    lower, upper = call.band(*sizes)
    band = call.query.new_ones(sizes, dtype=torch.bool).triu_(lower).tril_(upper)
    return band if mask is None else mask & band


def _aligned(tensor: Tensor) -> Tensor:
    """SDPA's kernels fault on a tensor that starts between two vector loads."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _sdpa(call: Attention[Tensor]) -> list[Tensor]:
    call, causal = call.gathered(), _is_causal(call)
    mask = _mask(call, with_band=causal is None)
    query, key, value = map(_aligned, (call.query, call.key, call.value))
    group = call.query.shape[1] // key.shape[1]
    # The fused kernel for these calls takes no grouped heads.
    if group > 1 and (mask is not None or key.dtype == torch.float32):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    grouped = key.shape[1] != call.query.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(causal), scale=call.scale, enable_gqa=grouped
    )
    return [call.gated(output)]
