from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ntcompile.ops.base import Op, operator
from ntcompile.ops.parts import T

# The bits of a mark. The token is in the text, may not be chosen while the text is short, may never
# be chosen, or ends the text.
SEEN, BANNED_EARLY, BANNED, ENDS = 1, 2, 4, 8
# The row of the tables that a batch is padded with. Its text has ended.
NO_ROW = 0


def _uniform(keys: Tensor) -> Tensor:
    """A number in [0, 1) for each int64 key."""
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F):
        keys = (keys ^ (keys >> 31) & 0x1FFFFFFFF) * factor
    return (keys >> 16 & (1 << 48) - 1).double() / (1 << 48)


@operator("sample")
@dataclass(kw_only=True)
class Sample(Op[T]):
    """Append a token to each text that `rows` names, unless it has ended. Gives their last tokens.

    The tensors from `last` on are tables with a row for each text. `last` is the index of its last
    token, and it ends at the index `stops`. Token `i` is kept at `i % width` in `recent` and in
    `texts`. Its `marks` count only if it `is_marked`. The other settings act as in transformers,
    and in its order. A temperature of zero is greedy, and a top-k of zero keeps every token.

    `logits` may have several rows for each text. The model has then read that many tokens of
    `texts`, from the last one on, or from a whole number of such steps after `bases`. Those past
    the last are drafts, and a text grows for as long as they are right.

    The draw is a function of the seed and the length, which is not the same in the kernel and in
    the reference. Where the greatest score is not finite, the token is `~argmax`.
    """

    mutates = ("last", "stops", "recent", "marks", "texts")
    returns = "Tensor"

    logits: T
    rows: T
    last: T
    bases: T | None = None
    stops: T
    recent: T
    texts: T
    marks: T
    is_marked: T
    min_lengths: T
    penalties: T
    temperatures: T
    top_ks: T
    top_ps: T
    min_ps: T
    seeds: T

    def allocate(self: Sample[Tensor]) -> list[Tensor]:
        return [self.logits.new_empty(len(self.rows), dtype=torch.int64)]

    def _scores(self: Sample[Tensor], logits: Tensor, marks: Tensor) -> Tensor:
        scores, penalty = logits.float(), self.penalties[self.rows, None].float()
        penalised = (scores * penalty).where(scores < 0, scores / penalty)
        scores = penalised.where(marks & SEEN != 0, scores)
        is_short = (self.last + 1 < self.min_lengths)[self.rows, None]
        return scores.masked_fill(marks & (BANNED + is_short * BANNED_EARLY) != 0, -math.inf)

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

    def _last_tokens(self: Sample[Tensor]) -> Tensor:
        return self.recent[self.rows, self.last[self.rows] % self.recent.shape[1]]

    def _append(self: Sample[Tensor], logits: Tensor, is_due: Tensor) -> None:
        rows = self.rows.long()
        marks = self.marks[rows] * (self.is_marked[rows, None] != 0)
        scores = self._scores(logits, marks)
        is_sound = scores.amax(-1).isfinite()
        draws = is_sound & (self.temperatures[rows] > 0)
        tokens = self._draw(scores).where(draws, scores.argmax(-1))
        self.last[rows] += is_due
        last = self.last[rows]
        for table, results in (
            (self.recent, tokens.where(is_sound, ~tokens)),
            (self.texts, tokens),
        ):
            places = rows, last % table.shape[1]
            table[places] = results.to(table.dtype).where(is_due, table[places])
        ends = is_due & (marks.gather(1, tokens[:, None])[:, 0] & ENDS != 0)
        self.stops[rows] = last.where(ends, self.stops[rows])
        self.marks[rows, tokens] |= is_due.to(torch.uint8) * SEEN

    def reference(self: Sample[Tensor]) -> list[Tensor]:
        lines = self.logits.unflatten(0, (len(self.rows), -1)).unbind(1)
        start = self.last[self.rows]
        if self.bases is not None:
            start -= (start - self.bases[self.rows]) % len(lines)
        places = start[:, None] + torch.arange(len(lines), device=start.device)
        inputs = self.texts[self.rows[:, None], places % self.texts.shape[1]]
        for place, logits in enumerate(lines):
            last = self.last[self.rows]
            is_right = inputs[:, place] == self.texts[self.rows, last % self.texts.shape[1]]
            self._append(
                logits, (last == start + place) & is_right & (last < self.stops[self.rows])
            )
        return [self._last_tokens()]
