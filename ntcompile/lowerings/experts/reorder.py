"""Give each pair of a token and an expert its input, in the order of that expert's columns."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.experts.stacks import expert_of
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Experts
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps


@dataclass(frozen=True, kw_only=True)
class ReorderConfig(Config):
    num_experts: int
    bounds: str
    ids_per_row: int
    block: int


def arrange(config: ReorderConfig, tensors: Operands) -> Operands:
    output = tiled(tensors["output"], config.block)
    return {
        "output": output,
        "ids": broadcast(tiled(tensors["ids"], 1).unsqueeze(1), output.shape),
        "orders": broadcast(looped(tiled(tensors["orders"], config.block), 0), output.shape),
        "x": as_pointer(tensors["x"]),
    }


def apply(config, output, ids, orders, x) -> None:
    pdl_begin(config)
    expert, _ = expert_of(config, ntl.sum(ids))
    pair = ntl.program_id(0) // ntl.cdiv(output.source.shape[1], config.block)
    row = ntl.cast(pair // config.ids_per_row, ntl.int64) * x.source.stride(0)
    output = ntl.load(x.source.data_ptr() + row + orders[expert] * x.source.stride(1))


REORDER = Kernel(
    "reorder_for_experts",
    arrange,
    apply,
    output="pairs K",
    ids="pairs",
    orders="EXPERTS K",
    x="rows K",
)


def reordered(
    gpu: DeviceInfo, call: Experts[Tensor], x: Tensor, orders: Tensor | None
) -> tuple[Tensor, Steps]:
    """`x` has a row for each token or each pair. Reordered, it has one for each pair."""
    if orders is None:
        return x, []
    output = x.new_empty((call.ids.numel(), x.shape[1]))
    config = ReorderConfig(
        num_experts=call.down.shape[0],
        bounds=call.bounds,
        ids_per_row=len(output) // len(x),
        block=power_of_two(x.shape[1], most=512),
        pdl=gpu.has_pdl,
    )
    return output, [REORDER(config, output=output, ids=call.ids.view(-1), orders=orders, x=x)]
