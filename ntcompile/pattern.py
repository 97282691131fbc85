"""A user's own formula and kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """Run `kernel` wherever a model computes `formula`. Pass it in the `ntops.patterns` option.

    Both functions take tensors like `example_inputs`, and return one new tensor. The formula is
    plain PyTorch. It matches at the examples' dtypes and ranks, at any sizes, and with the operands
    of sums and products in either order. Gradients are the formula's.
    """

    name: str
    formula: Callable[..., Tensor]
    kernel: Callable[..., Tensor]
    example_inputs: Sequence[Tensor] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise TypeError(f"a pattern's name is a string that is not empty, not {self.name!r}")
        for role in ("formula", "kernel"):
            if not callable(getattr(self, role)):
                raise TypeError(f"the {role} of pattern {self.name!r} is not callable")
        examples = self.example_inputs
        is_sequence = isinstance(examples, (list, tuple)) and len(examples) > 0
        if not (is_sequence and all(isinstance(example, Tensor) for example in examples)):
            raise TypeError(f"the example inputs of pattern {self.name!r} are no list of tensors")
