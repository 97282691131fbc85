from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import Op, operator
from ntcompile.ops.parts import T
from ntcompile.pattern import Pattern

# Compiled code holds only a key, so a cached graph runs the kernel that this process was given.
PATTERNS: dict[str, Pattern] = {}


def register(pattern: Pattern) -> str:
    """The pattern's key: its name, and its place among the patterns of that name."""
    namesakes = [known for known in PATTERNS.values() if known.name == pattern.name]
    key = f"{pattern.name}#{[*namesakes, pattern].index(pattern)}"
    PATTERNS[key] = pattern
    return key


@operator("user_kernel")
@dataclass(kw_only=True)
class UserKernel(Op[T]):
    """The formula of the user's pattern whose key is `pattern`."""

    inputs: list[T]
    pattern: str

    def allocate(self: UserKernel[Tensor]) -> list[Tensor]:
        (result,) = self.reference()
        return [torch.empty_like(result, memory_format=torch.contiguous_format)]

    def reference(self: UserKernel[Tensor]) -> list[Tensor]:
        return [PATTERNS[self.pattern].formula(*self.inputs)]
