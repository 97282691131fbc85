"""A projection whose operands are stacks, as the kernels for few and for many tokens read it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, looped, tiled
from ntcompile.lowerings.binding import Binding, apply_epilogue
from ntcompile.lowerings.gemm.weight_tiles import WeightConfig, bind_weights, weight_fields
from ntcompile.ops import Experts
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.runtime import DeviceInfo, Operands


@dataclass(frozen=True, kw_only=True)
class StackConfig(WeightConfig):
    num_experts: int
    bounds: str
    # The ids that share a row of x.
    ids_per_row: int = 1
    gate_parity: int | None = None
    # Whether no other program is likely to want a tile from L2.
    reads_once: bool = False
    # The projection's parts, bound to the launch's operands.
    weight: Any = None
    inner_weight: Any = None
    epilogue: Any = None

    @property
    def outputs(self) -> int:
        """The columns that a program stores."""
        return self.block_n if self.gate_parity is None else self.block_n // 2


ConfigType = TypeVar("ConfigType", bound=StackConfig)


def stack_fields(gpu: DeviceInfo, call: Experts[Tensor], is_up: bool) -> dict[str, Any]:
    """The fields of a `StackConfig` that follow from the call, for its first matmul or its last."""
    sharing = 1 if call.up_input.operands else call.ids.shape[1]
    own = {"ids_per_row": sharing, "gate_parity": call.gate_parity} if is_up else {}
    weight = weight_fields(gpu, call.up.weight if is_up else call.down, call.dot_dtype)
    return {"num_experts": call.down.shape[0], "bounds": call.bounds, **weight, **own}


def bind_stacks(
    binding: Binding, config: ConfigType, projection: Projection[Tensor], width: int
) -> ConfigType:
    weight, inner_weight = bind_weights(binding, config, projection)
    epilogue = binding.epilogue(projection.epilogue, width, "EXPERTS OUTPUTS")
    return replace(config, weight=weight, inner_weight=inner_weight, epilogue=epilogue)


def arrange_stacks(config: StackConfig, tensors: Operands, width: int) -> dict[str, Arranged]:
    """A line of programs along N. Each indexes its tiles by the expert, and then by the step."""
    arranged = {}
    for weight in filter(None, (config.weight, config.inner_weight)):
        for matrix in weight.operands:
            block_k = config.block_k // matrix.columns
            tiles = tiled(
                matrix.arranged(tensors, config.reads_once), config.block_n, block_k
            ).tile((-1, 1, -1))
            tiles.dtype = tiles.dtype.squeeze(1)
            arranged[matrix.name] = tiles.squeeze((0, 2))[: triton.cdiv(width, config.outputs)]
    for name in (load.operand.name for load in config.epilogue.loads):
        arranged[name] = looped(tiled(tensors[name], config.outputs), 0).squeeze(0)
    return arranged


def expert_of(config: Any, chosen: Tile) -> tuple[Tile, Tile]:
    """An expert that exists, and whether it is the one that an id means."""
    if config.bounds == "wrap":
        chosen = ntl.where(chosen < 0, chosen + config.num_experts, chosen)
    expert = ntl.minimum(ntl.maximum(chosen, 0), config.num_experts - 1)
    if config.bounds == "wrap":
        ntl.device_assert(expert == chosen, "index out of bounds: there is no such expert")
    return ntl.cast(expert, ntl.int32), expert == (expert if config.bounds == "clamp" else chosen)


def finish(config: StackConfig, expert: Tile, values: Tile, inner_values: Tile) -> Tile:
    """The epilogue of matmuls whose columns are the weight's rows."""
    for load in config.epilogue.loads:
        load.variable = f32(load.operand[expert if load.has_rows else 0])[None, :]
    if config.gate_parity is None:
        return apply_epilogue(config.epilogue, values, inner_values)
    evens, odds = ntl.split(ntl.reshape(values, (values.shape[0], config.outputs, 2)))
    if config.gate_parity == 0:
        return apply_epilogue(config.epilogue, odds, evens)
    return apply_epilogue(config.epilogue, evens, odds)
