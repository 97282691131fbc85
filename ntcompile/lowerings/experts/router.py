"""The choice of each token's experts, in one launch where `topk` takes several."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Route
from ntcompile.ops.arithmetic import INFINITY, Tile, cast_to, f32, in_order_of
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Launch, Operands, lowers

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def _softmax(values: Tile, inside: Tile) -> Tile:
    values = ntl.where(inside, values, -INFINITY)
    powers = ntl.exp(values - ntl.max(values, 1)[:, None])
    return powers / ntl.sum(powers, 1)[:, None]


@dataclass(frozen=True)
class Router:
    """A `Route` as a part of a kernel. Each row of a tile is a token's."""

    num_experts: int
    top_k: int
    before: str | None
    score_dtype: str
    after: str | None

    @classmethod
    def of(cls, call: Route[Tensor]) -> Router:
        return cls(call.logits.shape[1], call.top_k, call.before, str(call.score_dtype), call.after)

    @property
    def block_n(self) -> int:
        return power_of_two(self.num_experts)

    @property
    def slots(self) -> int:
        return power_of_two(self.top_k)

    def width_of(self, operand: str) -> int:
        return self.block_n if operand == "logits" else self.slots

    def rank(self, logits: Tile) -> tuple[Tile, Tile]:
        """The scores, and integers in their rounded order: NaN the highest, and none the lowest."""
        exists = ntl.arange(0, self.block_n)[None, :] < self.num_experts
        scores = f32(logits)
        if self.before == "softmax":
            scores = _softmax(scores, exists)
        elif self.before == "sigmoid":
            scores = 1 / (1 + ntl.exp(-scores))
        keys = f32(cast_to(scores, self.score_dtype))
        ranks = ntl.where(keys != keys, _HIGHEST, in_order_of(keys))
        return scores, ntl.where(exists, ranks, _LOWEST)

    def best(self, ranks: Tile) -> Tile:
        experts, is_best = ntl.arange(0, self.block_n)[None, :], ranks == ntl.max(ranks, 1)[:, None]
        return ntl.min(ntl.where(is_best, experts, self.block_n), 1)[:, None]

    def without(self, ranks: Tile, expert: Tile) -> Tile:
        return ntl.where(ntl.arange(0, self.block_n)[None, :] == expert, _LOWEST, ranks)

    def expert_in(self, ranks: Tile, slot: Tile) -> Tile:
        for _ in range(slot):
            ranks = self.without(ranks, self.best(ranks))
        return self.best(ranks)

    def store_choice(self, scores: Tile, ranks: Tile, topk_weights: Tile, ids: Tile) -> None:
        experts, slots = ntl.arange(0, self.block_n)[None, :], ntl.arange(0, self.slots)[None, :]
        places = ntl.zeros((scores.shape[0], self.slots), ntl.int32)
        chosen = ntl.zeros((scores.shape[0], self.slots), ntl.float32)
        for slot in range(self.top_k):
            best = self.best(ranks)
            score = ntl.sum(ntl.where(experts == best, scores, 0.0), 1)[:, None]
            places = ntl.where(slots == slot, best, places)
            chosen = ntl.where(slots == slot, score, chosen)
            ranks = self.without(ranks, best)
        if self.after == "softmax":
            chosen = _softmax(chosen, slots < self.top_k)
        elif self.after == "sum":
            chosen = chosen / ntl.sum(chosen, 1)[:, None]
        topk_weights = chosen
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


def application(config, topk_weights, ids, logits) -> None:
    pdl_begin(config)
    scores, ranks = config.router.rank(logits)
    config.router.store_choice(scores, ranks, topk_weights, ids)


SHAPES = {"topk_weights": "tokens TOP", "ids": "tokens TOP", "logits": "tokens LOGITS"}
KERNEL = Kernel("route", arrangement, application, **SHAPES)


def launch(gpu: DeviceInfo, call: Route[Tensor], topk_weights: Tensor, ids: Tensor) -> Launch:
    config = RouteConfig(
        # One warp for a token, so that no step of the choice waits at a barrier.
        block_m=gpu.coarsened(1, 64),
        num_warps=1,
        pdl=gpu.has_pdl,
        router=Router.of(call),
    )
    return KERNEL(config, topk_weights=topk_weights, ids=ids, logits=call.logits)


@lowers(Route)
def lower(gpu: DeviceInfo, call: Route[Tensor], outputs: list[Tensor]) -> Candidates:
    yield [launch(gpu, call, *outputs)]
