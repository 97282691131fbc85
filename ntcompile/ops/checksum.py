from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import Op, operator
from ntcompile.ops.parts import T

CHUNK = 1 << 16


def scrambled(words: Any, places: Any) -> Any:
    """For int32 tensors, or for tiles in a kernel. At each place, no two words give the same."""
    mixed = (words ^ places * 0x3C6EF372) * 0x21F0AAAD
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x735A2D97
    return mixed ^ ((mixed >> 15) & 0x1FFFF)


@operator("checksum")
@dataclass(kw_only=True)
class Checksum(Op[T]):
    """An int64 for each `CHUNK` of a vector of integers, which depends on their order too."""

    words: T

    def allocate(self: Checksum[Tensor]) -> list[Tensor]:
        return [self.words.new_empty(-(-len(self.words) // CHUNK), dtype=torch.int64)]

    def reference(self: Checksum[Tensor]) -> list[Tensor]:
        places = torch.arange(CHUNK, dtype=torch.int32, device=self.words.device)
        chunks = self.words.split(CHUNK)
        return [
            torch.stack([scrambled(chunk.int(), places[: len(chunk)]).sum() for chunk in chunks])
        ]
