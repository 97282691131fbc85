"""A call that PyTorch runs in place of a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops import Op


def run_reference(call: Op[Tensor]) -> list[Tensor]:
    """The op's reference, copied because its results may share memory."""
    pairs = zip(call.allocate(), call.reference(), strict=True)
    return [output.copy_(result) for output, result in pairs]


@dataclasses.dataclass(frozen=True)
class Library:
    """A candidate in plain PyTorch, and why it ranks where it does.

    `function` takes the call and returns new tensors, in any layout. It is None where only the
    graph that the op would replace is faster: that keeps the op out of the graph, and a plan
    passes over it.
    """

    reason: str
    function: Callable[[Any], list[Tensor]] | None = run_reference

    def load(self, call: Op[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
        """A function from a call's tensors to its outputs. `call` holds their placeholders."""
        function = self.function
        assert function is not None
        layouts = [(output.shape, output.stride(), output.dtype) for output in call.allocate()]

        def run(inputs: list[Tensor]) -> list[Tensor]:
            remaining = iter(inputs)
            with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
                results = function(call.map(lambda _: next(remaining)))
                return [_in_layout(r, *layout) for r, layout in zip(results, layouts, strict=True)]

        return run


def _in_layout(
    result: Tensor, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    if (result.shape, result.dtype, result.storage_offset()) == (shape, dtype, 0):
        if result.stride() == strides:
            return result
        if all(size == 1 or a == b for size, a, b in zip(shape, result.stride(), strides)):
            return result.as_strided(shape, strides)
    return result.new_empty_strided(shape, strides, dtype=dtype).copy_(result)
