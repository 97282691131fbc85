"""The choice of each token's experts, in one launch where `topk` takes several."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Route
from ntcompile.ops.arithmetic import INFINITY, Tile, cast_to, clamped, f32, in_order_of
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Launch, Operands, lowers

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def _softmax(values: Tile, inside: Tile) -> Tile:
    values = ntl.where(inside, values, -INFINITY)
    powers = ntl.exp(values - ntl.max(values, 1)[:, None])
    return powers / ntl.sum(powers, 1)[:, None]


def _ranks(keys: Tile, count: int) -> Tile:
    """Integers in the order of the first `count` keys: NaN the highest, and the rest the lowest."""
    ranks = ntl.where(keys != keys, _HIGHEST, in_order_of(keys))
    return ntl.where(_places(keys) < count, ranks, _LOWEST)


def _places(row: Tile) -> Tile:
    return ntl.arange(0, row.shape[-1])


def _best(ranks: Tile) -> Tile:
    is_best = ranks == ntl.max(ranks, -1, keep_dims=True)
    return ntl.min(ntl.where(is_best, _places(ranks), _HIGHEST), -1, keep_dims=True)


def _without(ranks: Tile, place: Tile) -> Tile:
    return ntl.where(_places(ranks) == place, _LOWEST, ranks)


def _at(values: Tile, place: Tile) -> Tile:
    return ntl.sum(ntl.where(_places(values) == place, values, 0.0), -1, keep_dims=True)


@dataclass(frozen=True)
class Router:
    """A `Route` as a part of a kernel. Each row of a tile is a token's."""

    num_experts: int
    top_k: int
    before: str | None
    score_dtype: str
    key_dtype: str
    groups: Any
    masks_scores: bool
    after: str | None
    eps: float
    min_sum: float | None
    scale: float

    @classmethod
    def of(cls, call: Route[Tensor]) -> Router:
        given: dict[str, Any] = vars(call) | {"num_experts": call.logits.shape[1]}
        given |= {name: str(given[name]) for name in ("score_dtype", "key_dtype")}
        return cls(*(given[field.name] for field in fields(cls)))

    @property
    def block_n(self) -> int:
        return power_of_two(self.num_experts)

    @property
    def slots(self) -> int:
        return power_of_two(self.top_k)

    @property
    def block_groups(self) -> int:
        return power_of_two(self.groups.count)

    @property
    def group_dtype(self) -> str:
        return str(self.groups.dtype)

    def width_of(self, operand: str) -> int:
        return self.slots if operand in ("topk_weights", "ids") else self.block_n

    def rank(self, logits: Tile, bias: Tile) -> tuple[Tile, Tile]:
        """The scores, and the ranks of the keys."""
        scores = f32(logits)
        if self.before == "softmax":
            scores = _softmax(scores, _places(scores) < self.num_experts)
        elif self.before == "sigmoid":
            scores = 1 / (1 + ntl.exp(-scores))
        keys = f32(cast_to(scores, self.score_dtype))
        if bias is not None:
            keys = f32(cast_to(keys + f32(bias), self.key_dtype))
        if self.groups is not None:
            is_kept = self._is_in_a_kept_group(keys)
            keys = ntl.where(is_kept, keys, self.groups.fill)
            if self.masks_scores:
                scores = ntl.where(is_kept, scores, self.groups.fill)
        return scores, _ranks(keys, self.num_experts)

    def _is_in_a_kept_group(self, keys: Tile) -> Tile:
        """Each group has a copy of the row, since its size need not be a power of two."""
        group_of = _places(keys) // (self.num_experts // self.groups.count)
        is_member = ntl.arange(0, self.block_groups)[None, :, None] == group_of
        members = ntl.where(is_member, _ranks(keys, self.num_experts)[:, None, :], _LOWEST)
        totals = ntl.zeros((keys.shape[0], self.block_groups), ntl.float32)
        for _ in range(self.groups.top):
            best = _best(members)
            totals += ntl.sum(_at(keys[:, None, :], best), 2)
            members = _without(members, best)
        groups = _ranks(f32(cast_to(totals, self.group_dtype)), self.groups.count)
        for _ in range(self.groups.kept):
            groups = _without(groups, _best(groups))
        return ntl.max(ntl.cast(is_member & (groups == _LOWEST)[:, :, None], ntl.int32), 1) > 0

    def expert_in(self, ranks: Tile, slot: Tile) -> Tile:
        for _ in range(slot):
            ranks = _without(ranks, _best(ranks))
        return _best(ranks)

    def store_choice(
        self, scores: Tile, ranks: Tile, expert_scales: Tile, topk_weights: Tile, ids: Tile
    ) -> None:
        slots = ntl.arange(0, self.slots)[None, :]
        places = ntl.zeros((scores.shape[0], self.slots), ntl.int32)
        chosen = ntl.zeros((scores.shape[0], self.slots), ntl.float32)
        factors = chosen + self.scale
        scales = None if expert_scales is None else f32(expert_scales) * self.scale
        for slot in range(self.top_k):
            best = _best(ranks)
            places = ntl.where(slots == slot, best, places)
            chosen = ntl.where(slots == slot, _at(scores, best), chosen)
            if scales is not None:
                factors = ntl.where(slots == slot, _at(scales, best), factors)
            ranks = _without(ranks, best)
        if self.after == "softmax":
            chosen = _softmax(chosen, slots < self.top_k)
        elif self.after == "sum":
            chosen /= clamped(ntl.sum(chosen, 1)[:, None] + self.eps, self.min_sum, None)
        topk_weights = chosen * factors
        ids = ntl.cast(places, ntl.int64)


@dataclass(frozen=True, kw_only=True)
class RouteConfig(Config):
    block_m: int
    router: Router


def arrangement(config: RouteConfig, tensors: Operands) -> Operands:
    return {
        name: tiled(tensor, config.block_m, config.router.width_of(name))
        for name, tensor in tensors.items()
    }


def application(config, topk_weights, ids, logits, bias, expert_scales) -> None:
    pdl_begin(config)
    scores, ranks = config.router.rank(logits, bias)
    config.router.store_choice(scores, ranks, expert_scales, topk_weights, ids)


_BY_EXPERT = ("logits", "bias", "expert_scales")
# The last dimension of each operand.
COLUMNS = {"topk_weights": "TOP", "ids": "TOP", **dict.fromkeys(_BY_EXPERT, "LOGITS")}
KERNEL = Kernel(
    "route", arrangement, application, **{name: f"tokens {last}" for name, last in COLUMNS.items()}
)


def operands_of(call: Route[Tensor], topk_weights: Tensor, ids: Tensor) -> dict[str, Tensor]:
    """Each has a row for each token."""
    given = {name: row for name in _BY_EXPERT if (row := getattr(call, name)) is not None}
    by_expert = {name: row.expand_as(call.logits) for name, row in given.items()}
    return {"topk_weights": topk_weights, "ids": ids, **by_expert}


def launch(gpu: DeviceInfo, call: Route[Tensor], topk_weights: Tensor, ids: Tensor) -> Launch:
    config = RouteConfig(
        # One warp for a token, so that no step of the choice waits at a barrier.
        block_m=gpu.coarsened(1, 64),
        num_warps=1,
        pdl=gpu.has_pdl,
        router=Router.of(call),
    )
    return KERNEL(config, **operands_of(call, topk_weights, ids))


@lowers(Route)
def lower(gpu: DeviceInfo, call: Route[Tensor], outputs: list[Tensor]) -> Candidates:
    yield [launch(gpu, call, *outputs)]
