"""Which keys a query sees, and the lists of tiles that hold any."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.ops.base import Op, operator, widen
from ntcompile.ops.parts import T

TILE = 64
FULL, PARTIAL = 0, 1

# A bias this far below its row's largest leaves a key no weight, whatever its score.
NEGLIGIBLE = -1e30


@dataclass(kw_only=True)
class Masked(Op[T]):
    """The arguments that hide keys from queries.

    A query sees the band `lower <= key - query <= upper`; `from_end` aligns the last query with
    the last key first. Within the band, a bool mask replaces a score by `fill` (minus infinity if
    None) where it is false. A float mask is added to the scores, but an entry of `fill` or less
    replaces its score, even a NaN. A mask broadcasts to `[batch, heads, queries, keys]`.
    """

    mask: T | None = None
    fill: float | None = None
    lower: int | None = None
    upper: int | None = None
    from_end: bool = False

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """The least and the greatest `key - query` that is visible."""
        shift = keys - queries if self.from_end else 0
        lower = -queries if self.lower is None else self.lower + shift
        upper = keys if self.upper is None else self.upper + shift
        return min(max(lower, -queries), keys), min(max(upper, -queries), keys)

    def apply_mask(self: Masked[Tensor], scores: Tensor) -> Tensor:
        scores = widen(scores)
        if self.mask is not None and self.mask.dtype == torch.bool:
            scores = torch.where(self.mask, scores, -math.inf if self.fill is None else self.fill)
        elif self.mask is not None and self.fill is not None:
            scores = torch.where(widen(self.mask) <= self.fill, self.mask, scores + self.mask)
        elif self.mask is not None:
            scores = scores + self.mask
        queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        distance = keys - queries[:, None]
        lower, upper = self.band(*scores.shape[-2:])
        return scores.masked_fill((distance < lower) | (distance > upper), -math.inf)


@operator("block_mask")
@dataclass(kw_only=True)
class BlockMask(Masked[T]):
    """Sort the `TILE` x `TILE` tiles of a `[batch, heads, queries, keys]` mask.

    The output is `[batch, query tiles, 2, 1 + key tiles]`: for each row of tiles, a list of the
    `FULL` ones, which leave every score as it is, and a list of the `PARTIAL` ones. A list is its
    length, then its indices, then zeros. Tiles that no head can see are in neither. `by_keys`
    lists the query tiles of each column instead. A sole row of tiles is given twice.
    """

    mask: T
    by_keys: bool = False

    def allocate(self: BlockMask[Tensor]) -> list[Tensor]:
        rows, columns = ((size + TILE - 1) // TILE for size in self.mask.shape[2:])
        if self.by_keys:
            rows, columns = columns, rows
        rows = torch.sym_max(rows, 2)  # PyTorch would guard on whether a symbolic count is one.
        return [self.mask.new_empty((self.mask.shape[0], rows, 2, 1 + columns), dtype=torch.int32)]

    def reference(self: BlockMask[Tensor]) -> list[Tensor]:
        bias = self.apply_mask(torch.zeros_like(self.mask))
        hidden = (bias == -math.inf) | (bias - bias.amax(-1, keepdim=True) < NEGLIGIBLE)

        def per_tile(flags: Tensor) -> Tensor:
            padded = F.pad(flags, (0, -flags.shape[3] % TILE, 0, -flags.shape[2] % TILE))
            sums = padded.unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE)).sum((1, 3, 5))
            return sums.mT if self.by_keys else sums

        full = per_tile(bias == 0) == bias.shape[1] * TILE * TILE
        listed = torch.stack([full, ~full & (per_tile(~hidden) > 0)], 2)
        flags, indices = listed.int().sort(descending=True, stable=True)
        lists = torch.cat([flags.sum(-1, keepdim=True), indices * flags], -1)
        return [lists.expand(-1, max(lists.shape[1], 2), -1, -1).contiguous()]
