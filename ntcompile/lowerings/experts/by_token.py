"""Experts for few tokens. A program streams a few rows of the weights that one token chose.

Neighbouring programs take the same rows for different tokens, so L2 serves an expert that two
tokens share.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.binding import Binding, BoundEpilogue, apply_epilogue, load_operands
from ntcompile.lowerings.experts.inputs import prepared
from ntcompile.lowerings.experts.router import COLUMNS, Router, operands_of
from ntcompile.lowerings.experts.stacks import (
    StackConfig,
    arrange_stacks,
    bind_stacks,
    expert_of,
    finish,
    stack_fields,
)
from ntcompile.lowerings.gemm.weight_tiles import (
    bind_weight,
    coarsened,
    partial_sums,
    weight_fields,
)
from ntcompile.lowerings.pdl import pdl_begin, pdl_launch_dependents, pdl_wait
from ntcompile.lowerings.tiles import columns_per_thread, look_up
from ntcompile.ops import Experts, Route
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.gemm.weights import Weight
from ntcompile.runtime import DeviceInfo, Kernel, Operands, Steps

# Loads that a thread has in flight. No weight can be fetched before the router has run.
_MAX_UNROLLED = 24


@dataclass(frozen=True, kw_only=True)
class UpConfig(StackConfig):
    # Each row of a tile loads x for itself. Sharing would put a barrier between the weights' loads.
    repeats_x: bool = False
    # With one, each program finds its expert in the logits.
    router: Router | None = None
    # The second launch starts only after the sums. Sooner, its programs would land unevenly.
    signals_late: bool = False

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        tiles = {"block_n": (2, 4, 8, 16, 32), "block_k": (256, 512, 1024, 2048)}
        return {**tiles, "num_warps": (2, 4, 8)}

    @property
    def unroll(self) -> int:
        loads = self.block_n * self.block_k // max(self.thread_columns, 8) // (32 * self.num_warps)
        return max(_MAX_UNROLLED // max(loads, 1) // (2 if self.inner_weight else 1), 1)


@dataclass(frozen=True, kw_only=True)
class DownConfig(UpConfig):
    top_k: int
    # What follows the sum over a token's experts.
    last: Any = None
    # A shared expert, as a stack of one. Its epilogue's operands have a row for each token.
    shared: Any = None
    shared_epilogue: Any = None


def _by_rows(config: StackConfig, matrix: Arranged) -> Arranged:
    return tiled(matrix, 1, config.outputs).permute((1, 0))


def _in_steps(config: UpConfig, x: Arranged) -> Arranged:
    tiles = tiled(x, 1, config.block_k)
    if config.repeats_x:
        tiles.dtype = tiles.dtype.expand((config.block_n, -1))
    return tiles


def _with_stacks(config: StackConfig, tensors: Operands, arranged: Operands) -> Operands:
    """The grid is the output's tiles along N, then its rows."""
    grid = arranged["output"].shape
    for name, tiles in arrange_stacks(config, tensors, tensors["output"].shape[1]).items():
        arranged[name] = tiles.unsqueeze(1)
    return {name: broadcast(tiles, grid) for name, tiles in arranged.items()}


def arrange_up(config: UpConfig, tensors: Operands) -> Operands:
    """A row of the output is a token and one of its ids."""
    arranged = {"output": _by_rows(config, tensors["output"])}
    by_token = {"x": looped(_in_steps(config, tensors["x"].unsqueeze(1)), 2).squeeze(2)}
    if config.router is None:
        arranged["ids"] = tiled(tensors["ids"].flatten(), 1)
    else:
        for name in filter(tensors.__contains__, COLUMNS):
            width = config.router.width_of(name)
            by_token[name] = tiled(tensors[name], config.num_warps, width).squeeze(2)
    for name, tiles in by_token.items():
        arranged[name] = tiles.expand((-1, config.ids_per_row)).flatten()
    return _with_stacks(config, tensors, arranged)


def _row_sums(config: UpConfig, expert: Tile, x: Tile) -> tuple[Tile, Tile]:
    """The partial sums of the weight, and of the inner one."""
    acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
    inner_acc = acc
    for step in ntl.range(0, config.steps, loop_unroll_factor=config.unroll):
        values = f32(x[step])
        weight, inner = config.weight, config.inner_weight
        acc += partial_sums(config, weight, weight.load((expert, step)), step, values)
        if inner is not None:
            inner_acc += partial_sums(config, inner, inner.load((expert, step)), step, values)
    return acc, inner_acc


def apply_up(config, output, x, ids, topk_weights, logits, bias, expert_scales) -> None:
    if not config.signals_late:
        pdl_launch_dependents(config)
    pdl_wait(config)
    if config.router is None:
        chosen = ntl.sum(ids)
    else:
        scores, ranks = config.router.rank(logits, bias)
        if ntl.program_id(0) < output.source.shape[0]:  # The first tile's, for the next launch.
            config.router.store_choice(scores, ranks, expert_scales, topk_weights, ids)
        chosen = ntl.max(config.router.expert_in(ranks, ntl.program_id(0) % config.ids_per_row))
    expert, _ = expert_of(config, chosen)
    acc, inner_acc = _row_sums(config, expert, x)
    if config.signals_late:
        pdl_launch_dependents(config)
    output = finish(config, expert, ntl.sum(acc, 1)[None, :], ntl.sum(inner_acc, 1)[None, :])


def arrange_down(config: DownConfig, tensors: Operands) -> Operands:
    """A row of the output is a token, and its program visits each of the token's experts."""
    hidden = _in_steps(config, tensors["hidden"]).tile((1, -1, -1))
    hidden.dtype = hidden.dtype.squeeze(0)
    arranged = {"output": _by_rows(config, tensors["output"]), "hidden": hidden.squeeze((1, 2))}
    for name in ("ids", "topk_weights"):
        arranged[name] = looped(tiled(tensors[name], 1), 1).squeeze(1)
    for epilogue in filter(None, (config.last, config.shared_epilogue)):
        for load in epilogue.loads:
            arranged[load.operand.name] = _by_rows(config, tensors[load.operand.name])
    if config.shared is not None:
        shared_hidden = _in_steps(config.shared, tensors["shared_hidden"])
        arranged["shared_hidden"] = looped(shared_hidden, 1).squeeze(1)
        arranged = _with_stacks(config.shared, tensors, arranged)
    return _with_stacks(config, tensors, arranged)


def apply_down(config, output, hidden, ids, topk_weights, shared_hidden) -> None:
    pdl_begin(config)  # Loading the weights before the wait was no faster.
    if config.shared is not None:  # First, since it need not wait for an id.
        shared_acc, _ = _row_sums(config.shared, 0, shared_hidden)
    acc = ntl.zeros((config.block_n, config.num_sums), ntl.float32)
    biases = ntl.zeros((1, config.block_n), ntl.float32)
    # One loop with no barrier in it, so that the experts' loads overlap.
    for index in ntl.range(0, config.top_k * config.steps, loop_unroll_factor=config.unroll):
        slot, step = index // config.steps, index % config.steps
        expert, exists = expert_of(config, ntl.sum(ids[slot]))
        topk_weight = f32(ntl.sum(topk_weights[slot]))
        values = f32(hidden[slot, step])
        sums = partial_sums(config, config.weight, config.weight.load((expert, step)), step, values)
        acc += ntl.where(exists, sums, 0.0) * topk_weight
        if config.epilogue.loads:
            bias = finish(config, expert, 0.0, None)
            biases += ntl.where(exists & (step == 0), bias * topk_weight, 0.0)
    load_operands(config.last)
    total = ntl.sum(acc, 1)[None, :] + biases
    if config.shared is not None:
        load_operands(config.shared_epilogue)
        total += apply_epilogue(config.shared_epilogue, ntl.sum(shared_acc, 1)[None, :])
    output = apply_epilogue(config.last, total)


UP = Kernel(
    "experts_up",
    arrange_up,
    apply_up,
    output="pairs N",
    x="tokens K",
    **{name: f"tokens COPIES {last}" for name, last in COLUMNS.items()},
)
DOWN = Kernel(
    "experts_down",
    arrange_down,
    apply_down,
    output="tokens N",
    hidden="tokens TOP K",
    ids="tokens TOP",
    topk_weights="tokens TOP",
    shared_hidden="tokens _",
)


def _tiles(
    gpu: DeviceInfo, call: Experts[Tensor], table: str, weight: Weight[Tensor]
) -> dict[str, Any]:
    (_, n, width), per_thread, rows = weight.shape, columns_per_thread(weight), len(call.x)
    # The longest step that wastes none of a warp's lanes.
    even_loads = next((loads for loads in (128, 64) if width % (loads * per_thread) == 0), 32)
    facts = {"even_loads": even_loads, "steps": width / (even_loads * per_thread), "rows": rows}
    gated = bool(call.up.inner and call.up.inner.weight)
    tiles = look_up(gpu, table, weight, **facts, gated=gated, outputs=rows * n)
    block_k = power_of_two(width, most=tiles.pop("block_k", even_loads * per_thread))
    return {
        **tiles,
        "block_k": max(block_k, weight.min_block_k, weight.columns_per_load),
        "thread_columns": per_thread,
        "repeats_x": not (weight.is_quantised or weight.is_transposed),
        "reads_once": rows == 1,
        "pdl": gpu.has_pdl,
    }


def _with_shared(
    gpu: DeviceInfo, call: Experts[Tensor], binding: Binding, down: DownConfig
) -> DownConfig:
    """A program takes the same rows of the shared expert's weight as of the others'."""
    assert call.shared is not None
    weight = call.shared.down.weight.map(lambda matrix: matrix[None])
    fields = _tiles(gpu, call, "EXPERTS_DOWN", weight) | weight_fields(gpu, weight, call.dot_dtype)
    fields |= {name: getattr(down, name) for name in ("block_n", "block_k", "num_warps")}
    shared = UpConfig(**fields, num_experts=1, bounds="clamp", epilogue=BoundEpilogue())
    return replace(
        down,
        shared=replace(shared, weight=bind_weight(binding, shared, weight)),
        shared_epilogue=binding.epilogue(call.shared.down.epilogue, weight.shape[1], "tokens N"),
    )


def steps(
    gpu: DeviceInfo, call: Experts[Tensor], output: Tensor, route: Route[Tensor] | None = None
) -> Steps:
    """With a `route`, the first launch fills the call's ids and topk_weights."""
    tokens, top_k = call.ids.shape
    hidden = output.new_empty((tokens * top_k, call.down.shape[2]), dtype=call.dot_dtype)

    tiles = _tiles(gpu, call, "EXPERTS_UP", call.up.weight)
    up = UpConfig(**stack_fields(gpu, call, is_up=True), **tiles)
    up = gpu.tuned("up", coarsened(gpu, up, call.up.weight.shape[1]))
    up = bind_stacks(binding := Binding(), up, call.up, hidden.shape[1])
    choice, copies = {"ids": call.ids.view(-1, 1) if call.up_input.operands else call.ids}, 1
    if route is not None:
        # Each warp makes the choice for itself, so that no step of it waits at a barrier.
        up, copies = replace(up, router=Router.of(route)), up.num_warps
        choice = operands_of(route, call.topk_weights, call.ids)
    choice = {name: rows[:, None].expand(-1, copies, -1) for name, rows in choice.items()}
    x, before = prepared(gpu, call, call.x, call.up_input)
    first = UP(up, binding.tensors, output=hidden, x=x, **choice)
    hidden, between = prepared(gpu, call, hidden, call.down_input)

    tiles = _tiles(gpu, call, "EXPERTS_DOWN", call.down)
    down = DownConfig(**stack_fields(gpu, call, is_up=False), **tiles, top_k=top_k)
    down = gpu.tuned("down", coarsened(gpu, down, output.shape[1]))
    down = bind_stacks(binding := Binding(), down, call.down_projection, output.shape[1])
    down = replace(down, last=binding.epilogue(call.epilogue, output.shape[1], "tokens N"))
    operands = {
        "output": output,
        "hidden": hidden.unflatten(0, (tokens, top_k)),
        "ids": call.ids,
        "topk_weights": call.topk_weights,
    }
    if call.shared is not None:
        down, operands["shared_hidden"] = _with_shared(gpu, call, binding, down), call.shared.hidden
    return [*before, first, *between, DOWN(down, binding.tensors, **operands)]
