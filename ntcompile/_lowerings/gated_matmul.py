"""The gate and up projections of many rows side by side, with the gate as their epilogue."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from .._ops import GatedMatmul, Linear
from .._ops.linear import MAX_ROWS
from .._runtime import Card, Config, Kernel, Steps, lowers
from . import linear
from .arithmetic import activated, rounded
from .persistent import arrangement, corner, count_tiles, descriptor, reaches


@dataclass(frozen=True, kw_only=True)
class GatedMatmulConfig(Config):
    rows: int = 128
    columns: int = 128
    depth: int = 64
    programs: int
    activation: str

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"rows": (64, 128), "columns": (64, 128), "stages": (3, 4, 5)}


def application(config, output, x, gate_weight, up_weight) -> None:
    x_tiles = descriptor(x, 1, config.rows, config.depth)
    gate_tiles = descriptor(gate_weight, 1, config.columns, config.depth)
    up_tiles = descriptor(up_weight, 1, config.columns, config.depth)
    output_tiles = descriptor(output, 1, config.rows, config.columns)
    down, across = count_tiles(config, output)
    for tile in ntl.range(ntl.program_id(0), down * across, config.programs, flatten=True):
        row, column = corner(config, tile, down, across)
        gates = ntl.zeros((config.rows, config.columns), ntl.float32)
        ups = ntl.zeros((config.rows, config.columns), ntl.float32)
        for step in range(ntl.cdiv(x.source.shape[1], config.depth)):
            rows = x_tiles.load([row, step * config.depth])
            gates = ntl.dot(rows, gate_tiles.load([column, step * config.depth]).T, gates)
            ups = ntl.dot(rows, up_tiles.load([column, step * config.depth]).T, ups)
        gated = activated(gates, config.activation, 1.0) * ups
        output_tiles.store([row, column], rounded(gated, output))


KERNEL = Kernel(
    "gated_matmul",
    arrangement,
    application,
    output="rows N",
    x="rows K",
    gate_weight="N K",
    up_weight="N K",
)


@lowers(GatedMatmul)
def lower(card: Card, call: GatedMatmul[Tensor], outputs: list[Tensor]) -> Steps:
    weights = [call.gate_weight, call.up_weight]
    if call.x.itemsize == 2 and reaches(card, *outputs, call.x, *weights):
        config = GatedMatmulConfig(
            programs=card.processors, activation=call.activation, warps=8, stages=4
        )
        operands = {"x": call.x, "gate_weight": call.gate_weight, "up_weight": call.up_weight}
        return [KERNEL(card.tuned(config), output=outputs[0], **operands)]

    # The fusion asks only for what TMA reaches, but an address is not known until the call.
    steps: Steps = []
    for x, output in zip(call.x.split(MAX_ROWS), outputs[0].split(MAX_ROWS)):
        few_rows = Linear[Tensor](x=x, weights=weights, biases=[None, None], gate=call.activation)
        steps += linear.lower(card, few_rows, [output])
    return steps
