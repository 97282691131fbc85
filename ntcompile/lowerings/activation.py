from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ntcompile.lowerings.arranging import as_rows, power_of_two, tiled
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops import GatedActivation
from ntcompile.ops.arithmetic import activated, clamped, f32
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers


@dataclass(frozen=True, kw_only=True)
class GatedActivationConfig(Config):
    block_m: int
    block_n: int
    activation: str
    slope: float
    up_shift: float

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_m": (1, 2, 4, 8), "block_n": (256, 512, 1024, 2048), "num_warps": (2, 4, 8)}


def arrangement(config: GatedActivationConfig, tensors: Operands) -> Operands:
    return {
        name: tiled(tensor.flatten(0, tensor.ndim - 1), config.block_m, config.block_n)
        for name, tensor in tensors.items()
    }


def application(config, output, gate, up, gate_max, up_min, up_max) -> None:
    pdl_begin(config)
    gates = clamped(f32(gate), None, gate_max)
    ups = clamped(f32(up), up_min, up_max)
    if config.up_shift:
        ups += config.up_shift
    output = activated(gates, config.activation, config.slope) * ups


KERNEL = Kernel(
    "gate", arrangement, application, **dict.fromkeys(("output", "gate", "up"), "*rows width")
)


# The backward is Inductor's: it runs at memory speed, and a kernel of ours was no faster.
@lowers(GatedActivation)
def lower(gpu: DeviceInfo, call: GatedActivation[Tensor], outputs: list[Tensor]) -> Candidates:
    in_memory_order = [tensor.permute(call.order) for tensor in (outputs[0], call.gate, call.up)]
    output, gate, up = as_rows(in_memory_order, range(len(call.order)))
    width = output.shape[-1]
    block_n = power_of_two(width, least=16, most=512)
    config = GatedActivationConfig(
        **row_tile(gpu, output.numel() // width, block_n),
        block_n=block_n,
        activation=call.activation,
        slope=call.slope,
        up_shift=call.up_shift,
    )
    limits = {"gate_max": call.gate_max, "up_min": call.up_min, "up_max": call.up_max}
    yield [KERNEL(gpu.tuned("gate", config), output=output, gate=gate, up=up, **limits)]
