"""The routed MLP of a mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import CompositeOp, operator, widen
from ntcompile.ops.gemm.epilogues import Add, Epilogue, reference_of
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import T, map_operands

# With more tokens, repeating the choice in every program would cost more than a launch for it.
MAX_ROUTED_TOKENS = 2


@operator("experts")
@dataclass(kw_only=True)
class Experts(CompositeOp[T]):
    """`epilogue(sum(topk_weights[t, j] * down(up(x[t])) for j))`, with the weights of `ids[t, j]`.

    Each operand of `up`, `down` and `down_bias` is a stack, with an entry for each expert or one
    for all. Where gate and up are alternate rows of one weight, `gate_parity` says which are the
    gate's. The inner projection then has no weight, and the outer has that one.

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
    bounds: str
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
        if self.gate_parity is None:
            hidden = up.reference(x)
        else:
            both = (x @ up.weight.reference().to(x.dtype).T).unflatten(1, (-1, 2))
            gate = reference_of(up.inner.epilogue, both[..., self.gate_parity])
            steps = map_operands(up.epilogue, lambda v: gate if v is up.inner else v, Projection)
            hidden = reference_of(steps, both[..., 1 - self.gate_parity])
        return self.down_projection.map(own).reference(hidden)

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
        return [reference_of(self.epilogue, (results * self.topk_weights[..., None]).sum(1))]


@operator("route")
@dataclass(kw_only=True)
class Route(CompositeOp[T]):
    """Each token's `top_k` largest scores, the largest first, and their places.

    The scores are the logits, or their "softmax" or "sigmoid", rounded to `score_dtype`. Among
    equal ones the first is taken. The chosen ones may then go through a "softmax", or be divided
    by their "sum".
    """

    logits: T
    before: str | None = None
    score_dtype: torch.dtype
    top_k: int
    after: str | None = None
    dtype: torch.dtype

    def allocate(self: Route[Tensor]) -> list[Tensor]:
        shape = (self.logits.shape[0], self.top_k)
        return [self.logits.new_empty(shape, dtype=kind) for kind in (self.dtype, torch.int64)]

    def reference(self: Route[Tensor]) -> list[Tensor]:
        scores = widen(self.logits)
        if self.before is not None:
            scores = scores.softmax(1) if self.before == "softmax" else scores.sigmoid()
        order = scores.to(self.score_dtype).sort(dim=1, descending=True, stable=True).indices
        chosen = scores.gather(1, ids := order[:, : self.top_k])
        if self.after is not None:
            chosen = chosen.softmax(1) if self.after == "softmax" else chosen / chosen.sum(1, True)
        return [chosen, ids]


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
