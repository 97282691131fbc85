"""The choice of each token's experts, in one launch where `topk` takes several."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arithmetic import INFINITY, Tile, f32
from ntcompile.lowerings.arranging import power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait
from ntcompile.ops import Route
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class RouteConfig(Config):
    block_m: int
    num_experts: int
    top_k: int
    before: str | None
    score_dtype: str
    after: str | None

    @property
    def block_n(self) -> int:
        return power_of_two(self.num_experts)

    @property
    def slots(self) -> int:
        return power_of_two(self.top_k)


def arrangement(config: RouteConfig, tensors: Operands) -> Operands:
    return {
        name: tiled(tensor, config.block_m, config.block_n if name == "logits" else config.slots)
        for name, tensor in tensors.items()
    }


def _softmax(values: Tile, inside: Tile) -> Tile:
    values = ntl.where(inside, values, -INFINITY)
    powers = ntl.exp(values - ntl.max(values, 1)[:, None])
    return powers / ntl.sum(powers, 1)[:, None]


def _ranks(config: RouteConfig, scores: Tile) -> Tile:
    """Integers in the order of the rounded scores, with NaN the highest, and none the lowest."""
    if config.score_dtype != "torch.float32":
        narrow = ntl.bfloat16 if config.score_dtype == "torch.bfloat16" else ntl.float16
        scores = f32(ntl.cast(scores, narrow))
    bits = ntl.cast(scores, ntl.int32, bitcast=True)
    return ntl.where(scores != scores, _HIGHEST, ntl.where(bits < 0, -(bits & _HIGHEST), bits))


def application(config, shares, ids, logits) -> None:
    pdl_launch_dependents(config)
    pdl_wait(config)
    experts, slots = ntl.arange(0, config.block_n)[None, :], ntl.arange(0, config.slots)[None, :]
    scores = f32(logits)
    if config.before == "softmax":
        scores = _softmax(scores, experts < config.num_experts)
    elif config.before == "sigmoid":
        scores = 1 / (1 + ntl.exp(-scores))
    ranks = ntl.where(experts < config.num_experts, _ranks(config, scores), _LOWEST)

    places = ntl.zeros((config.block_m, config.slots), ntl.int32)
    chosen = ntl.zeros((config.block_m, config.slots), ntl.float32)
    for slot in range(config.top_k):
        is_best = ranks == ntl.max(ranks, 1)[:, None]
        best = ntl.min(ntl.where(is_best, experts, config.block_n), 1)[:, None]
        score = ntl.sum(ntl.where(experts == best, scores, 0.0), 1)[:, None]
        places = ntl.where(slots == slot, best, places)
        chosen = ntl.where(slots == slot, score, chosen)
        ranks = ntl.where(experts == best, _LOWEST, ranks)

    if config.after == "softmax":
        chosen = _softmax(chosen, slots < config.top_k)
    elif config.after == "sum":
        chosen = chosen / ntl.sum(chosen, 1)[:, None]
    shares = chosen
    ids = ntl.cast(places, ntl.int64)


KERNEL = Kernel(
    "route",
    arrangement,
    application,
    shares="tokens TOP",
    ids="tokens TOP",
    logits="tokens EXPERTS",
)


@lowers(Route)
def lower(gpu: DeviceInfo, call: Route[Tensor], outputs: list[Tensor]) -> Candidates:
    shares, ids = outputs
    config = RouteConfig(
        # One warp for a token, so that no step of the choice waits at a barrier.
        block_m=64 if gpu.interpreted else 1,
        num_warps=1,
        pdl=gpu.has_pdl,
        num_experts=call.logits.shape[1],
        top_k=ids.shape[1],
        before=call.before,
        score_dtype=str(call.score_dtype),
        after=call.after,
    )
    yield [KERNEL(config, shares=shares, ids=ids, logits=call.logits)]
