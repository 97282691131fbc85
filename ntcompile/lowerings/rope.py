from __future__ import annotations

import math
from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, after, as_rows, looped, power_of_two
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops import Rope
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.rope import MAX_WIDTH
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers

_ROLES = ("output", "x", "cos", "sin")


@dataclass(frozen=True, kw_only=True)
class RopeConfig(Config):
    block_m: int
    pairs: int
    interleaved_in: bool
    interleaved_out: bool
    interleaved_tables: bool

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_m": (4, 8, 16, 32, 64), "num_warps": (1, 2, 4, 8)}


def arrangement(config: RopeConfig, tensors: Operands) -> Operands:
    """Each tensor is `[*rows, 2, pairs]` if in halves, or else `[*rows, 1, 2 * pairs]`."""

    def parts(tensor: Arranged) -> Arranged:
        tiles = tensor.flatten(0, tensor.ndim - 2).tile((config.block_m, 1, -1))
        tiles.dtype = tiles.dtype.squeeze(1)
        return looped(tiles, 1).squeeze((1, 2))

    arranged = {name: parts(tensor) for name, tensor in tensors.items()}
    if "k_x" in arranged:
        q_programs, k_programs = arranged["q_x"].shape[0], arranged["k_x"].shape[0]
        arranged["q_output"] = arranged["q_output"].pad(((0, k_programs),))
        arranged |= {f"k_{role}": after(arranged[f"k_{role}"], q_programs) for role in _ROLES}
    return arranged


def _pairs(config: RopeConfig, operand: Tile, interleaved: bool) -> tuple[Tile, Tile]:
    if interleaved:
        return ntl.split(ntl.reshape(f32(operand[0]), (config.block_m, config.pairs, 2)))
    return f32(operand[0]), f32(operand[1])


def _rotate(config: RopeConfig, output: Tile, x: Tile, cos: Tile, sin: Tile) -> None:
    first, second = _pairs(config, x, config.interleaved_in)
    first_cos, second_cos = _pairs(config, cos, config.interleaved_tables)
    first_sin, second_sin = _pairs(config, sin, config.interleaved_tables)
    first_output = first * first_cos - second * first_sin
    second_output = second * second_cos + first * second_sin
    if config.interleaved_out:
        joined = ntl.join(first_output, second_output)
        output[0] = ntl.reshape(joined, (config.block_m, 2 * config.pairs))
    else:
        output[0] = first_output
        output[1] = second_output


def application(config, q_output, q_x, q_cos, q_sin, k_output, k_x, k_cos, k_sin, q_rows) -> None:
    pdl_begin(config)
    if k_x is None or ntl.program_id(0) < ntl.cdiv(q_rows, config.block_m):
        _rotate(config, q_output, q_x, q_cos, q_sin)
    else:
        _rotate(config, k_output, k_x, k_cos, k_sin)


KERNEL = Kernel(
    "rope",
    arrangement,
    application,
    **{f"{side}_{role}": f"*{side}_dim _ _" for side in "qk" for role in _ROLES},
)


# The backward is Inductor's. This kernel could compute it, but gains only about 1 microsecond.
@lowers(Rope)
def lower(gpu: DeviceInfo, call: Rope[Tensor], outputs: list[Tensor]) -> Candidates:
    if call.inputs[0].shape[-1] > MAX_WIDTH:
        return
    pairs = call.inputs[0].shape[-1] // 2
    interleaved_tables = call.interleaved_out and call.cos.shape[-1] != pairs

    def parts(tensor: Tensor, interleaved: bool) -> Tensor:
        if tensor.shape[-1] == pairs:
            return tensor.unsqueeze(-2).expand(*tensor.shape[:-1], 2, pairs)
        return tensor.unflatten(-1, (1 if interleaved else 2, -1))

    operands = {}
    layouts = (call.interleaved_out, call.interleaved_in, interleaved_tables, interleaved_tables)
    for side, x, output in zip("qk", call.inputs, outputs):
        tables = [table.expand(*x.shape[:-1], -1) for table in (call.cos, call.sin)]
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        for role, view, interleaved in zip(_ROLES, as_rows([output, x, *tables], order), layouts):
            operands[f"{side}_{role}"] = parts(view, interleaved)
    rows = math.prod(call.inputs[0].shape[:-1])
    config = RopeConfig(
        **row_tile(gpu, rows, 2 * power_of_two(pairs)),
        pairs=power_of_two(pairs),
        interleaved_in=call.interleaved_in,
        interleaved_out=call.interleaved_out,
        interleaved_tables=interleaved_tables,
    )
    yield [KERNEL(gpu.tuned("rope", config), **operands, q_rows=rows if len(outputs) > 1 else None)]
