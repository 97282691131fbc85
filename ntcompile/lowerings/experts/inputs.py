"""Give each pair of a token and an expert its input, rounded and ordered as that expert asks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.experts.stacks import expert_of
from ntcompile.lowerings.gemm.kernels import rounding
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.ops import Experts
from ntcompile.ops.arithmetic import f32
from ntcompile.ops.experts import ExpertInput
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps


@dataclass(frozen=True, kw_only=True)
class InputConfig(Config):
    num_experts: int
    bounds: str
    ids_per_row: int
    block: int
    rounding: Any


def arrange(config: InputConfig, tensors: Operands) -> Operands:
    output = tiled(tensors["output"], config.block)
    arranged = {"ids": tiled(tensors["ids"], 1).unsqueeze(1)}
    for name, block in (("order", config.block), ("scale", 1), ("zero", 1)):
        if name in tensors:
            arranged[name] = looped(tiled(tensors[name], block), 0)
    arranged = {name: broadcast(tiles, output.shape) for name, tiles in arranged.items()}
    return arranged | {"output": output, "x": as_pointer(tensors["x"])}


def apply(config, output, ids, order, scale, zero, x) -> None:
    pdl_begin(config)
    expert, _ = expert_of(config, ntl.sum(ids))
    width = output.source.shape[1]
    tiles = ntl.cdiv(width, config.block)
    columns = ntl.program_id(0) % tiles * config.block + ntl.arange(0, config.block)
    if order is not None:
        columns = order[expert]
    row = ntl.cast(ntl.program_id(0) // tiles // config.ids_per_row, ntl.int64)
    offsets = row * x.source.stride(0) + columns * x.source.stride(1)
    values = ntl.load(x.source.data_ptr() + offsets, columns < width, 0.0)
    if scale is None:
        output = values
    else:
        own_zero = None if zero is None else zero[expert]
        codes, step = config.rounding.quantise(f32(values), scale[expert], own_zero, True)
        output = codes * step


KERNEL = Kernel(
    "expert_inputs",
    arrange,
    apply,
    output="pairs K",
    ids="pairs",
    order="EXPERTS K",
    scale="EXPERTS _",
    zero="EXPERTS _",
    x="rows K",
)


def prepared(
    gpu: DeviceInfo, call: Experts[Tensor], x: Tensor, how: ExpertInput[Tensor]
) -> tuple[Tensor, Steps]:
    """`x` has a row for each token or each pair. If `how` has operands, each pair gets one."""
    steps: Steps = []
    if how.rounding is not None and how.rounding.scale is None:
        rounded = x.new_empty(x.shape)
        steps.append(rounding.launch(gpu, how.rounding, x, rounded))
        x, how = rounded, replace(how, rounding=None)
    if not how.operands:
        return x, steps
    how = how.map(lambda stack: stack.expand(call.down.shape[0], -1))
    stored, output = how.rounding, x.new_empty((call.ids.numel(), x.shape[1]))
    config = InputConfig(
        num_experts=call.down.shape[0],
        bounds=call.bounds,
        ids_per_row=len(output) // len(x),
        block=power_of_two(x.shape[1], most=512),
        rounding=stored and replace(stored, scale=None, zero=None),
        pdl=gpu.has_pdl,
    )
    operands = {
        "order": how.order,
        "scale": stored and stored.scale,
        "zero": stored and stored.zero,
    }
    return output, [*steps, KERNEL(config, output=output, ids=call.ids.view(-1), x=x, **operands)]
