"""Call a user's kernel, and hold its result to what the compiled graph expects."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.fx import FakeTensorMode
from ntcompile._compat.triton import interpreting_stock_kernels
from ntcompile.ops import UserKernel
from ntcompile.ops.user_kernel import PATTERNS
from ntcompile.runtime.dispatch import Implementation
from ntcompile.runtime.registry import implement


@functools.lru_cache(maxsize=4096)
def _expected(key: str, *kinds: Any) -> tuple[torch.Size, torch.dtype, torch.device]:
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.autocast(kinds[0][2].type, enabled=False),
    ):
        fakes = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in kinds]
        return _kind(PATTERNS[key].formula(*fakes))


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _launch(inputs: list[Tensor], key: str) -> list[Tensor]:
    pattern = PATTERNS[key]
    # A kernel need not take any layout that its examples do not show.
    inputs = [
        tensor.detach().contiguous() if example.is_contiguous() else tensor.detach()
        for tensor, example in zip(inputs, pattern.example_inputs)
    ]
    with interpreting_stock_kernels():
        result = pattern.kernel(*inputs)
    expected = _expected(key, *map(_kind, inputs))
    if (found := _kind(result) if isinstance(result, Tensor) else result) != expected:
        raise ValueError(
            f"the kernel of pattern {pattern.name!r} returned {found}, where its formula gives "
            f"a tensor of {expected}"
        )
    # Inductor goes on to reuse the result's memory.
    is_new = all(result.untyped_storage() is not tensor.untyped_storage() for tensor in inputs)
    if is_new and result.is_contiguous() and not result.storage_offset():
        return [result]
    return [result.clone(memory_format=torch.contiguous_format)]


class _UserImplementation(Implementation):
    """It has no plans, so every call comes here."""

    def _run(self, arguments: tuple[Any, ...], options: Any) -> list[Tensor]:
        return _launch(*arguments)


implement(_UserImplementation(UserKernel))
