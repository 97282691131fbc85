"""Check indices on the host. On a GPU, one that is out of bounds would end the process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ALONG_A_DIMENSION = torch.index_select, Tensor.index_select, torch.gather, Tensor.gather


def _subscripts(table: Tensor, key: Any) -> Iterator[tuple[Any, int]]:
    parts = [part for part in (key if type(key) is tuple else (key,)) if part is not None]
    is_mask = [getattr(part, "dtype", None) == torch.bool for part in parts]
    spans = [part.ndim if masks else 1 for part, masks in zip(parts, is_mask)]
    dimension = 0
    for part, masks, span in zip(parts, is_mask, spans):
        if isinstance(part, Tensor) and not masks:
            yield part.where(part >= 0, ~part), table.shape[dimension]
        dimension += span + (table.ndim - sum(spans) if part is Ellipsis else 0)


def _indices(function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices that a call reads by, with the size that they must stay below."""
    if function is torch.nn.functional.embedding:
        yield args[0], len(args[1])
    elif function in _ALONG_A_DIMENSION:
        named = dict(zip(("input", "dim", "index"), args)) | kwargs
        yield named["index"], named["input"].shape[named["dim"]]
    elif function is Tensor.__getitem__:
        yield from _subscripts(*args)


class CheckedIndices(TorchFunctionMode):
    """For the probe, which gives a model positions and caches that it may not expect."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for indices, size in _indices(function, args, kwargs or {}):
            if ((indices < 0) | (indices >= size)).any():
                raise IndexError(f"an index is not from 0 to {size - 1}")
        return function(*args, **kwargs or {})
