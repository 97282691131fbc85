"""The routed MLP of a mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import CompositeOp, operator, widen
from ntcompile.ops.gemm.epilogues import Add, Epilogue, reference_of
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import Part, T, map_operands

# With more tokens, repeating the choice in every program would cost more than a launch for it.
MAX_ROUTED_TOKENS = 2


@dataclass(frozen=True)
class SharedExpert(Part[T]):
    """The second half of an expert that every token has: `down(hidden)`."""

    hidden: T
    down: Projection[T]


@dataclass(frozen=True)
class ExpertInput(Part[T]):
    """A row is rounded, and then column `j` of expert `e` multiplies its element `order[e, j]`.

    A stored scale and zero point have a row for each expert, or one for all.
    """

    rounding: Rounding[T] | None = None
    order: T | None = None

    def reference(self: ExpertInput[Tensor], index: int, rows: Tensor) -> Tensor:
        own = self.map(lambda stack: stack[index % len(stack)])
        rows = rows if own.rounding is None else own.rounding.reference(rows)
        return rows if own.order is None else rows[:, own.order]


@operator("experts")
@dataclass(kw_only=True)
class Experts(CompositeOp[T]):
    """`epilogue(sum(topk_weights[t, j] * down(up(x[t])) for j))`, with the weights of `ids[t, j]`.

    Each operand of `up`, `down` and `down_bias` is a stack, with an entry for each expert or one
    for all. Where gate and up are alternate rows of one weight, `gate_parity` says which are the
    gate's. The inner projection then has no weight, and the outer has that one.

    `up_input` and `down_input` say what an expert does to a row before it multiplies it.

    The result of a `shared` expert joins the sum. That is only for `MAX_ROUTED_TOKENS` tokens.

    An id past the last expert is an error under `bounds="wrap"`, where a negative one counts from
    the end. "clamp" takes the nearest expert, and "skip" none.
    """

    x: T
    ids: T
    topk_weights: T
    up: Projection[T]
    gate_parity: int | None = None
    down: Weight[T]
    down_bias: T | None = None
    up_input: ExpertInput[T] = field(default_factory=ExpertInput)
    down_input: ExpertInput[T] = field(default_factory=ExpertInput)
    bounds: str
    shared: SharedExpert[T] | None = None
    epilogue: tuple[Epilogue[T], ...] = ()
    dtype: torch.dtype
    dot_dtype: torch.dtype

    @property
    def down_projection(self) -> Projection[T]:
        return Projection(self.down, () if self.down_bias is None else (Add(self.down_bias),))

    def allocate(self: Experts[Tensor]) -> list[Tensor]:
        return [self.x.new_empty((self.x.shape[0], self.down.shape[1]), dtype=self.dtype)]

    def _expert(self: Experts[Tensor], index: int, x: Tensor) -> Tensor:
        def own(stack: Tensor) -> Tensor:
            return stack[index % len(stack)]

        up: Any = self.up.map(own)
        x = self.up_input.reference(index, x)
        if self.gate_parity is None:
            hidden = up.reference(x)
        else:
            both = (x @ up.weight.reference().to(x.dtype).T).unflatten(1, (-1, 2))
            gate = reference_of(up.inner.epilogue, both[..., self.gate_parity])
            steps = map_operands(up.epilogue, lambda v: gate if v is up.inner else v, Projection)
            hidden = reference_of(steps, both[..., 1 - self.gate_parity])
        return self.down_projection.map(own).reference(self.down_input.reference(index, hidden))

    def reference(self: Experts[Tensor]) -> list[Tensor]:
        """Every expert takes every token, so that nothing waits for the GPU."""
        count, x, ids = self.down.shape[0], widen(self.x), self.ids
        if self.bounds == "wrap":
            ids = torch.arange(count, device=ids.device)[ids]
        elif self.bounds == "clamp":
            ids = ids.clamp(0, count - 1)
        results = x.new_zeros((*ids.shape, self.down.shape[1]))
        for index in range(count):
            results = torch.where(ids[..., None] == index, self._expert(index, x)[:, None], results)
        total = (results * self.topk_weights[..., None]).sum(1)
        if self.shared is not None:
            total = total + self.shared.down.reference(widen(self.shared.hidden))
        return [reference_of(self.epilogue, total)]


def _best(keys: Tensor, count: int) -> Tensor:
    """The places of the largest, the largest first. Among equal ones the first is taken."""
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


@dataclass(frozen=True)
class ExpertGroups(Part[Any]):
    """`count` equal groups of neighbouring experts, each as good as the sum of its `top` keys.

    The sums are rounded to `dtype`. The keys of all but the `kept` best groups become `fill`.
    """

    count: int
    top: int
    kept: int
    fill: float
    dtype: torch.dtype = torch.float32

    def is_kept(self, keys: Tensor) -> Tensor:
        grouped = keys.unflatten(1, (self.count, -1))
        totals = grouped.topk(self.top).values.sum(2).to(self.dtype)
        kept = torch.zeros_like(totals, dtype=torch.bool).scatter(1, _best(totals, self.kept), True)
        return kept.repeat_interleave(grouped.shape[2], 1)


@operator("route")
@dataclass(kw_only=True)
class Route(CompositeOp[T]):
    """The routing weights and the places of each token's `top_k` largest keys, the largest first.

    The scores are the logits, or their "softmax" or "sigmoid". The keys are the scores rounded to
    `score_dtype`. A `bias` is added to them in `key_dtype`, and then `groups` may mask them. Among
    equal keys the first is taken.

    The weights are the scores at those places, which are masked too if `masks_scores`. They may
    go through a "softmax", or be divided by their "sum" plus `eps`, which is at least `min_sum`.
    Last they are multiplied by `scale`, and by their experts' `expert_scales`.
    """

    logits: T
    before: str | None = None
    score_dtype: torch.dtype
    bias: T | None = None
    key_dtype: torch.dtype = torch.float32
    groups: ExpertGroups | None = None
    masks_scores: bool = False
    top_k: int
    after: str | None = None
    eps: float = 0.0
    min_sum: float | None = None
    scale: float = 1.0
    expert_scales: T | None = None
    dtype: torch.dtype

    def allocate(self: Route[Tensor]) -> list[Tensor]:
        shape = (self.logits.shape[0], self.top_k)
        return [self.logits.new_empty(shape, dtype=kind) for kind in (self.dtype, torch.int64)]

    def reference(self: Route[Tensor]) -> list[Tensor]:
        scores = widen(self.logits)
        if self.before is not None:
            scores = scores.softmax(1) if self.before == "softmax" else scores.sigmoid()
        keys = scores.to(self.score_dtype).float()
        keys = keys if self.bias is None else (keys + self.bias).to(self.key_dtype).float()
        if self.groups is not None:
            is_kept = self.groups.is_kept(keys)
            keys = keys.where(is_kept, self.groups.fill)
            scores = scores.where(is_kept, self.groups.fill) if self.masks_scores else scores
        chosen = scores.gather(1, ids := _best(keys, self.top_k))
        if self.after == "softmax":
            chosen = chosen.softmax(1)
        elif self.after == "sum":
            total = chosen.sum(1, keepdim=True) + self.eps
            chosen = chosen / (total if self.min_sum is None else total.clamp(self.min_sum))
        chosen = chosen if self.expert_scales is None else chosen * self.expert_scales[ids]
        return [chosen * self.scale, ids]


@operator("routed_experts")
@dataclass(kw_only=True)
class RoutedExperts(CompositeOp[T]):
    """`experts`, whose `topk_weights` and `ids` are None, with those that `route` gives."""

    route: Route[T]
    experts: Experts[T]

    def given(self, topk_weights: T, ids: T) -> Experts[T]:
        return replace(self.experts, topk_weights=topk_weights, ids=ids)

    def allocate(self: RoutedExperts[Tensor]) -> list[Tensor]:
        return self.experts.allocate()

    def reference(self: RoutedExperts[Tensor]) -> list[Tensor]:
        return self.given(*self.route.reference()).reference()
