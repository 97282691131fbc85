from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import Op, operator
from ntcompile.ops.parts import T

# The bits of a mark: the token is in the row's text, or it would end that text.
SEEN, ENDS = 1, 2
# The row of the tables that a batch is padded with.
NO_ROW = 0


def _uniform(keys: Tensor) -> Tensor:
    """A number in [0, 1) for each int64 key."""
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F):
        keys = (keys ^ (keys >> 31) & 0x1FFFFFFFF) * factor
    return (keys >> 16 & (1 << 48) - 1).double() / (1 << 48)


@operator("sample")
@dataclass(kw_only=True)
class Sample(Op[T]):
    """Choose a token for each row of `logits`, and append it to the text that `rows` names.

    The other tensors are tables with a row for each text. `last` is the index of its last token,
    and token `i` is kept in `recent[i % width]`. A text of fewer than `min_lengths` tokens cannot
    end. The other settings act as in transformers, and in its order. A temperature of zero is
    greedy, and a top-k of zero keeps every token.

    The draw is a function of the seed and the length, which is not the same in the kernel and in
    the reference. Where the greatest score is not finite, the result is `~argmax`.
    """

    mutates = ("last", "recent", "marks")
    returns = "Tensor"

    logits: T
    rows: T
    last: T
    recent: T
    marks: T
    min_lengths: T
    penalties: T
    temperatures: T
    top_ks: T
    top_ps: T
    min_ps: T
    seeds: T

    def allocate(self: Sample[Tensor]) -> list[Tensor]:
        return [self.logits.new_empty(len(self.logits), dtype=torch.int64)]

    def _scores(self: Sample[Tensor]) -> Tensor:
        scores, marks = self.logits.float(), self.marks[self.rows]
        penalty = self.penalties[self.rows, None].float()
        penalised = (scores * penalty).where(scores < 0, scores / penalty)
        scores = penalised.where(marks & SEEN != 0, scores)
        is_short = (self.last + 1 < self.min_lengths)[self.rows, None]
        return scores.masked_fill(is_short & (marks & ENDS != 0), -math.inf)

    def _draw(self: Sample[Tensor], scores: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p = (
            table[self.rows, None]
            for table in (self.temperatures, self.top_ks, self.top_ps, self.min_ps)
        )
        scores, tokens = (part.flip(1) for part in scores.double().sort(stable=True))
        kth = scores.gather(1, (top_k.clamp(max=scores.shape[1]) - 1) % scores.shape[1])
        probs = (scores.masked_fill(scores < kth, -math.inf) / temperature).softmax(-1)
        is_cut = (probs.cumsum(-1) - probs >= top_p.clamp(min=1e-30)) & (top_p < 1)
        sums = probs.masked_fill(is_cut | (probs < min_p * probs[:, :1]), 0).cumsum(-1)
        point = _uniform((self.seeds + self.last)[self.rows, None]) * sums[:, -1:]
        return tokens.gather(1, (sums[:, :-1] <= point).sum(1, keepdim=True))[:, 0]

    def reference(self: Sample[Tensor]) -> list[Tensor]:
        scores, rows = self._scores(), self.rows.long()
        is_sound, is_real = scores.amax(-1).isfinite(), rows != NO_ROW
        draws = is_sound & (self.temperatures[rows] > 0)
        tokens = self._draw(scores).where(draws, scores.argmax(-1))
        results = tokens.where(is_sound, ~tokens)
        self.last[rows] += is_real
        places = rows, self.last[rows] % self.recent.shape[1]
        self.recent[places] = results.where(is_real, self.recent[places])
        self.marks[rows, tokens] |= is_real.to(torch.uint8) * SEEN
        return [results]
