"""Experts for many tokens. A matmul's tile gathers the rows of one expert, and scatters them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import (
    MIN_DOT,
    as_pointer,
    broadcast,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.binding import Binding, apply_epilogue, load_operands
from ntcompile.lowerings.experts import grouping
from ntcompile.lowerings.experts.inputs import prepared
from ntcompile.lowerings.experts.stacks import (
    StackConfig,
    arrange_stacks,
    bind_stacks,
    expert_of,
    finish,
    stack_fields,
)
from ntcompile.lowerings.gemm.kernels.output import OutputConfig, arrange_output, output_tile
from ntcompile.lowerings.gemm.weight_tiles import add_dot, coarsened
from ntcompile.ops import Experts
from ntcompile.ops.arithmetic import Tile, cast_to, f32, rounded
from ntcompile.runtime import DeviceInfo, Kernel, Launch, Operands, Steps

# What stays in L2 while the weights stream through it.
_CACHED_BYTES = 20 << 20


@dataclass(frozen=True, kw_only=True)
class GroupedConfig(StackConfig):
    block_m: int
    # Neighbouring programs share a tile of the weights, and not one of x, which is read again.
    reuses_weights: bool
    # An expert's last tile is partly empty. With at most these pairs, it multiplies only them.
    short_m: int

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        schedule = {"num_warps": (4, 8), "num_stages": (2, 3, 4, 5)}
        return {"block_n": (32, 64, 128, 256), "block_k": (32, 64, 128), **schedule}


def arrange_matmul(config: GroupedConfig, tensors: Operands) -> Operands:
    width = tensors["output"].shape[1]
    columns = triton.cdiv(width, config.outputs)
    arranged = {
        "experts": tiled(tensors["experts"], 1).unsqueeze(1).expand((-1, columns)),
        "pairs": tiled(tensors["pairs"], config.block_m),
    }
    if config.short_m:
        arranged["first_pairs"] = tiled(tensors["first_pairs"], config.short_m)
    grid = arranged["experts"].shape
    arranged |= arrange_stacks(config, tensors, width)
    arranged = {name: broadcast(tiles, grid) for name, tiles in arranged.items()}
    if config.reuses_weights:
        arranged = {name: tiles.permute((1, 0)) for name, tiles in arranged.items()}
    return arranged | {name: as_pointer(tensors[name]) for name in ("x", "output")}


def _addresses(matrix: Tile, rows: Tile, columns: Tile) -> Tile:
    offsets = rows * matrix.source.stride(0) + columns * matrix.source.stride(1)
    return matrix.source.data_ptr() + offsets


def _multiply(config: GroupedConfig, expert: Tile, chosen: Tile, x: Tile, output: Tile) -> None:
    """The weights are the left operand, which wgmma wants to have at least 64 rows."""
    rows = (ntl.maximum(chosen, 0) // config.ids_per_row)[None, :]
    acc = ntl.zeros((config.block_n, chosen.shape[0]), ntl.float32)
    inner_acc = acc
    for step in range(config.steps):
        along_k = (step * config.block_k + ntl.arange(0, config.block_k))[:, None]
        if config.width % config.block_k:
            values = ntl.load(_addresses(x, rows, along_k), along_k < config.width, 0.0)
        else:
            values = ntl.load(_addresses(x, rows, along_k))
        values = cast_to(values, config.dot_dtype)
        acc = add_dot(config, config.weight, config.weight.load((expert, step)), step, values, acc)
        if config.inner_weight is not None:
            inner = config.inner_weight
            inner_acc = add_dot(config, inner, inner.load((expert, step)), step, values, inner_acc)
    result = finish(config, expert, ntl.trans(acc), ntl.trans(inner_acc))

    column_tiles = ntl.cdiv(output.source.shape[1], config.outputs)
    if config.reuses_weights:
        tile_n = ntl.program_id(0) // (ntl.num_programs(0) // column_tiles)
    else:
        tile_n = ntl.program_id(0) % column_tiles
    columns = (tile_n * config.outputs + ntl.arange(0, config.outputs))[None, :]
    inside = (chosen >= 0)[:, None] & (columns < output.source.shape[1])
    ntl.store(_addresses(output, chosen[:, None], columns), rounded(result, output), inside)


def apply_matmul(config, experts, pairs, first_pairs, x, output) -> None:
    expert, chosen = ntl.sum(experts), pairs
    is_left = expert >= 0
    if first_pairs is not None:
        is_short = ntl.sum(ntl.cast(chosen >= 0, ntl.int32)) <= config.short_m
        if is_left & is_short:  # No `else` follows, where Triton would want equal shapes.
            few = first_pairs
            _multiply(config, expert, few, x, output)
        is_left &= ~is_short
    if is_left:
        _multiply(config, expert, chosen, x, output)


MATMUL = Kernel(
    "grouped_matmul",
    arrange_matmul,
    apply_matmul,
    experts="tiles",
    pairs="tiles M",
    first_pairs="tiles _",
    x="rows K",
    output="pairs N",
)


@dataclass(frozen=True, kw_only=True)
class CombineConfig(OutputConfig):
    num_experts: int
    bounds: str
    top_k: int


def arrange_sum(config: CombineConfig, tensors: Operands) -> Operands:
    by_slot = {name: tensors.pop(name) for name in ("results", "ids", "topk_weights")}
    arranged = arrange_output(config, tensors)
    for name, stack in by_slot.items():
        tiles = tiled(stack, config.block_m, config.block_n if name == "results" else 1)
        arranged[name] = broadcast(looped(tiles, 0).squeeze(0), arranged["y"].shape)
    return arranged


def apply_sum(config, y, results, ids, topk_weights) -> None:
    """In a fixed order, where atomics in the matmul would give other bits in each run."""
    total = ntl.zeros((config.block_m, config.block_n), ntl.float32)
    for slot in ntl.static_range(config.top_k):
        _, exists = expert_of(config, ids[slot])
        total += ntl.where(exists, f32(results[slot]), 0.0) * f32(topk_weights[slot])
    load_operands(config.epilogue)
    y = apply_epilogue(config.epilogue, total)


SUM = Kernel(
    "combine_experts",
    arrange_sum,
    apply_sum,
    y="m n",
    results="TOP m n",
    **dict.fromkeys(("ids", "topk_weights"), "TOP m _"),
)


def _matmul(
    gpu: DeviceInfo, call: Experts[Tensor], operands: Operands, is_up: bool, is_small: bool
) -> Launch:
    projection = call.up if is_up else call.down_projection
    weight, block_m = projection.weight, operands["pairs"].shape[1]
    num_experts, n, width = weight.shape
    matrices = 2 if projection.inner and projection.inner.weight else 1
    block_n, block_k = (128 if block_m > MIN_DOT else 64), (64 if block_m > MIN_DOT else 128)
    if block_m >= 128:  # Both matrices together are as wide as the registers allow.
        block_n = 256 // matrices
    if is_small or operands["x"].itemsize > 2:
        block_n, block_k = 64 // matrices, 32
    stage_bytes = (matrices * block_n + block_m) * block_k * operands["x"].itemsize
    has_several_tiles = len(operands["output"]) > num_experts * block_m
    is_x_cheap = operands["x"].nbytes <= _CACHED_BYTES or 4 * width <= n
    config = GroupedConfig(
        block_m=block_m,
        block_n=block_n,
        block_k=max(block_k, weight.min_block_k),
        num_warps=8 if matrices * block_n * block_m > 128 * 128 else 4,
        num_stages=2 if is_small else min(max(gpu.shared_memory // stage_bytes, 2), 4),
        reuses_weights=has_several_tiles and is_x_cheap,
        short_m=block_m // 4 if block_m >= 4 * MIN_DOT and not is_small else 0,
        **stack_fields(gpu, call, is_up),
    )
    config = gpu.tuned("up" if is_up else "down", coarsened(gpu, config, n))
    config = bind_stacks(binding := Binding(), config, projection, operands["output"].shape[1])
    first_pairs = operands["pairs"][:, : config.short_m] if config.short_m else None
    return MATMUL(config, binding.tensors, **operands, first_pairs=first_pairs)


def steps(gpu: DeviceInfo, call: Experts[Tensor], output: Tensor, is_small: bool) -> Steps:
    """`is_small` asks for tiles that fit any GPU."""
    (tokens, top_k), width = call.ids.shape, output.shape[1]
    routing: Any = {"num_experts": call.down.shape[0], "bounds": call.bounds}
    block_m = power_of_two(tokens * top_k // call.down.shape[0], MIN_DOT, 64 if is_small else 128)
    group = grouping.launch(call.ids, **routing, block_m=block_m)
    tiles = {name: group.operands[name] for name in ("experts", "pairs")}
    hidden = output.new_empty((tokens * top_k, call.down.shape[2]), dtype=call.dot_dtype)
    results = hidden.new_empty((len(hidden), width))

    x, before = prepared(gpu, call, call.x, call.up_input)
    up = _matmul(gpu, call, tiles | {"x": x, "output": hidden}, True, is_small)
    hidden, between = prepared(gpu, call, hidden, call.down_input)
    down = _matmul(gpu, call, tiles | {"x": hidden, "output": results}, False, is_small)

    binding, tile = Binding(), output_tile(gpu, output)
    epilogue = binding.epilogue(call.epilogue, width)
    combine = SUM(
        CombineConfig(**tile, **routing, top_k=top_k, epilogue=epilogue),
        binding.tensors,
        y=output,
        results=results.view(tokens, top_k, width).transpose(0, 1),
        ids=call.ids.T[..., None],
        topk_weights=call.topk_weights.T[..., None],
    )
    return [group, *before, up, *between, down, combine]
