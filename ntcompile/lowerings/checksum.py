"""Read a tensor once, to tell whether it has changed."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import evict_first
from ntcompile.ops import Checksum
from ntcompile.ops.checksum import CHUNK, scrambled
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers


@dataclass(frozen=True, kw_only=True)
class ChecksumConfig(Config):
    block: int


def arrangement(config: ChecksumConfig, tensors: Operands) -> Operands:
    blocks = evict_first(tensors["words"]).tile((config.block,))
    return {"sums": tensors["sums"].tile((1,)), "words": blocks.tile((CHUNK // config.block,))}


def application(config, sums, words) -> None:
    totals = ntl.zeros((config.block,), ntl.int64)
    for step in range(words.shape[0]):
        places = words[step].offsets(0)
        mixed = scrambled(ntl.cast(words[step], ntl.int32), places % CHUNK)
        totals += ntl.where(places < words.source.shape[0], mixed, 0)
    sums = ntl.sum(totals, 0, keep_dims=True)


KERNEL = Kernel("checksum", arrangement, application, sums="chunks", words="length")


@lowers(Checksum)
def lower(gpu: DeviceInfo, call: Checksum[Tensor], outputs: list[Tensor]) -> Candidates:
    config = ChecksumConfig(block=gpu.coarsened(8192, CHUNK), num_warps=8)
    yield [KERNEL(config, sums=outputs[0], words=call.words)]
