"""A recurrence token by token, with its convolution and its gated norm in the same launch.

A program holds some columns of one head's state. The programs that share a key or a norm are a
team. The last of a team to finish applies the norm, and moves the state of the shared channels on,
which the others have read by then.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.lowerings.arranging import looped, power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait, prefetch_rows
from ntcompile.lowerings.recurrent.conv import bind_filter
from ntcompile.lowerings.recurrent.gates import BoundGates, bind_gates, evaluate
from ntcompile.lowerings.recurrent.norm import bind_norm, gated_norm
from ntcompile.lowerings.recurrent.states import (
    State,
    address,
    bind_matrices,
    bind_state,
    offset,
    row_of,
    stashing,
    with_pointers,
)
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps, has_aligned_rows

# Of the state, for each program.
_ELEMENTS = 4096
_LINE_BYTES = 1024
_PREFETCH = "{ prefetch.global.L2 [$1]; mov.u32 $0, 0; }"


@dataclass(frozen=True, kw_only=True)
class StepConfig(Config):
    key_block: int
    block_v: int
    # How many heads share a key.
    group: int
    gates: BoundGates
    state: State
    # The elements of a line that L2 can fetch, and how many such lines a head's state has.
    line: int = 0
    lines: int = 0
    filter: Any = None
    query_start: int = 0
    key_start: int = 0
    value_start: int = 0
    norm: Any = None
    # A team's heads, the channels of its keys, and the groups of its norm.
    team: int = 1
    team_channels: int = 0
    team_channel_block: int = 0
    team_groups: int = 0
    norms_at_once: int = 0

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_v": (8, 16, 32, 64, 128), "num_warps": (1, 2, 4, 8)}


def arrangement(config: StepConfig, tensors: Operands) -> Operands:
    return with_pointers(tensors, {"output": looped(tiled(tensors["output"], config.block_v), 2)})


def _prefetch(addresses: Tile) -> None:
    ntl.inline_asm_elementwise(_PREFETCH, "=r,l", [addresses], ntl.int32, False, 1)


def _prefetch_channels(
    config: Any, x: Tile, start: int, head: Tile, elements: Tile, past: Tile
) -> None:
    channels = start + head * x.source.shape[3] + elements % x.source.shape[3]
    _prefetch(row_of(config.filter.weight, channels))
    _prefetch(past + offset(config.filter.state.old, channels))
    if config.filter.bias is not None:
        _prefetch(row_of(config.filter.bias, channels))


def _prefetch_state(config: Any, value: Tile, batch: Tile, head: Tile) -> None:
    """A head's programs share out its matrix, as it lies in memory."""
    threads = ntl.arange(0, 32 * config.num_warps)
    tiles = ntl.cdiv(value.source.shape[3], config.block_v)
    lines = threads * tiles + ntl.program_id(0) % tiles
    start = config.state.guess(batch) + offset(config.state.old, head)
    prefetch_rows(start + lines * config.line, lines < config.lines, _LINE_BYTES)


def _prefetch_weights(
    config: Any, query: Tile, key: Tile, value: Tile,
    batch: Tile, head: Tile, elements: Tile, columns: Tile,
) -> None:  # fmt: skip
    """They were last read a whole step ago, and have left L2 since."""
    for load in config.gates.loads:
        _prefetch(address(load.operand, batch, 0, head))
    if config.filter is not None:
        past = config.filter.state.guess(batch)
        _prefetch_channels(config, query, config.query_start, head // config.group, elements, past)
        _prefetch_channels(config, key, config.key_start, head // config.group, elements, past)
        _prefetch_channels(config, value, config.value_start, head, columns, past)
    if config.norm is not None and config.norm.weight is not None:
        places = head * value.source.shape[3] + columns % value.source.shape[3]
        groups = places // config.norm.width
        _prefetch(address(config.norm.weight, 0, 0, groups, places % config.norm.width))


def _vector(
    config: Any, x: Tile, start: int, places: Tile, past: Tile, is_value: bool = False
) -> Tile:
    batch, token, head, elements = places
    inside = elements < x.source.shape[3]
    if config.filter is None:
        return f32(ntl.load(address(x, batch, token, head, elements), mask=inside, other=0))
    if (config.block_v if is_value else config.key_block) >= 32 * config.num_warps:
        return config.filter.apply(x, start, places, inside, past)
    return config.filter.apply_to_short_line(x, start, places, past, 1 if is_value else 0)


def _is_last(config: Any, arrivals: Tile, value: Tile, batch: Tile, team: Tile) -> Tile:
    """If so, this program sees what the others of its team have stored."""
    members = config.team * ntl.cdiv(value.source.shape[3], config.block_v)
    counter = address(arrivals, batch, team)
    ntl.debug_barrier()
    is_last = members == 1
    if members > 1:
        is_last = ntl.atomic_add(counter, 1, sem="acq_rel") == members - 1
        ntl.store(counter, 0, mask=is_last)
    return is_last


def _finish(
    config: Any, query: Tile, key: Tile, batch: Tile, team: Tile, past: Tile, target: Tile
) -> None:
    if config.filter is not None:
        wanted = ntl.arange(0, config.team_channel_block) < config.team_channels
        channels = team * config.team_channels + ntl.arange(0, config.team_channel_block)
        queries = config.filter.last_tokens(
            query, config.query_start, batch, channels, wanted, past
        )
        keys = config.filter.last_tokens(key, config.key_start, batch, channels, wanted, past)
    if config.norm is not None:
        for first in range(0, key.source.shape[1] * config.team_groups, config.norms_at_once):
            places = first + ntl.arange(0, config.norms_at_once)[:, None]
            tokens = places // config.team_groups
            groups = team * config.team_groups + places % config.team_groups
            config.norm.apply((batch, tokens, groups), tokens < key.source.shape[1])
    if config.filter is not None:
        ntl.debug_barrier()
        config.filter.keep(queries, config.query_start, channels, wanted, target)
        config.filter.keep(keys, config.key_start, channels, wanted, target)


def _advance(gates: Any, state: Tile, q: Tile, k: Tile, v: Tile) -> tuple[Tile, Tile]:
    """The next state, and the output."""
    query_squares, key_squares = ntl.split(ntl.sum(ntl.join(q * q, k * k), 0))
    update = evaluate(gates.write, query_squares, key_squares) * v
    if gates.erase is not None:
        update -= evaluate(gates.erase, query_squares, key_squares) * ntl.sum(state * k[:, None], 0)
    state = evaluate(gates.decay, query_squares, key_squares) * state + k[:, None] * update[None, :]
    result = evaluate(gates.read, query_squares, key_squares) * ntl.sum(state * q[:, None], 0)
    if gates.skip is not None:
        result += evaluate(gates.skip, query_squares, key_squares) * v
    return state, result


def application(config, output, query, key, value, arrivals) -> None:
    batch = output[0].offsets(0)
    head = output[0].offsets(1)
    columns = output[0].offsets(3)
    key_head = head // config.group
    elements = ntl.arange(0, config.key_block)
    pdl_launch_dependents(config)
    if config.pdl and config.lines:
        _prefetch_state(config, value, batch, head)
    if config.pdl:
        _prefetch_weights(config, query, key, value, batch, head, elements, columns)
    pdl_wait(config)

    has_column = columns < value.source.shape[3]
    inside = (elements < key.source.shape[3])[:, None] & has_column[None, :]
    past = None if config.filter is None else config.filter.state.source(batch)
    conv_target = None if config.filter is None else config.filter.state.target(batch)
    target = None if config.state.new is None else config.state.target(batch)
    state = config.state.load(batch, head, elements[:, None], columns[None, :], inside)
    if config.filter is not None:
        channels = head * value.source.shape[3] + columns
        last = config.filter.last_tokens(
            value, config.value_start, batch, channels, has_column, past
        )

    for token in range(value.source.shape[1]):
        config.gates.load(batch, token, head, None)
        q = _vector(config, query, config.query_start, (batch, token, key_head, elements), past)
        k = _vector(config, key, config.key_start, (batch, token, key_head, elements), past)
        v = _vector(config, value, config.value_start, (batch, token, head, columns), past, True)
        state, result = _advance(config.gates, state, q, k, v)
        output[token] = result

    if arrivals is not None:  # Before the state's stores, which the count would wait for.
        is_last = _is_last(config, arrivals, value, batch, head // config.team)
    if target is not None:
        within = offset(config.state.new, head, elements[:, None], columns[None, :])
        ntl.store(target + within, state, mask=inside)
    if config.filter is not None:
        config.filter.keep(last, config.value_start, channels, has_column, conv_target)
    if arrivals is not None and is_last:
        _finish(config, query, key, batch, head // config.team, past, conv_target)
    if config.filter is not None:
        config.filter.state.check(batch)
    config.state.check(batch)


KERNEL = Kernel(
    "recurrent_step",
    arrangement,
    application,
    output="batch HEADS tokens V",
    **dict.fromkeys(("query", "key"), "batch tokens KEY_HEADS K"),
    value="batch tokens HEADS V",
    arrivals="batch HEADS",
)


def _with_team(call: Recurrence[Tensor], config: StepConfig) -> StepConfig:
    (_, tokens, _, value_size), key_size = call.value.shape, call.key.shape[3]
    width = config.norm.width if config.norm else value_size
    team = math.lcm(config.group if call.filter else 1, width // value_size)
    channels, groups = team // config.group * key_size, team * value_size // width
    return replace(
        config,
        team=team,
        team_channels=channels,
        team_channel_block=power_of_two(channels),
        team_groups=groups,
        norms_at_once=power_of_two(tokens * groups, most=1024 // config.norm.block)
        if config.norm
        else 0,
    )


def _lines(gpu: DeviceInfo, state: Tensor | None) -> dict[str, Any]:
    if state is None or not (gpu.has_pdl and has_aligned_rows(state) and state[0].is_contiguous()):
        return {}
    line = _LINE_BYTES // state.itemsize
    return {"line": line, "lines": state[0, 0].numel() // line}


def token_by_token(gpu: DeviceInfo, call: Recurrence[Tensor], outputs: list[Tensor]) -> Steps:
    (batch, _, heads, value_size), binding = call.value.shape, Binding()
    key_block = power_of_two(call.key.shape[3])
    # Few programs are bound by latency, and many by what each repeats of the others' work.
    is_few = batch * heads * value_size * key_block <= 4 * gpu.num_sms * _ELEMENTS
    block_v = power_of_two(value_size, most=(1 if is_few else 2) * _ELEMENTS // key_block)
    config = StepConfig(
        key_block=key_block,
        block_v=gpu.coarsened(block_v, power_of_two(value_size)),
        num_warps=4 if is_few else 2,  # A sum across fewer warps waits less.
        group=heads // call.key.shape[2],
        gates=bind_gates(binding, call),
        state=bind_matrices(binding, call, outputs),
        **_lines(gpu, call.state),
        pdl=gpu.has_pdl and is_few,
    )
    states, unnormed, later = [config.state], outputs[0], []
    if call.filter is not None:
        states.append(
            bind_state(binding, call.conv_state, outputs[-1], getattr(call, "rows", None))
        )
        starts: Any = dict(zip(("query_start", "key_start", "value_start"), call.starts))
        config = replace(config, filter=bind_filter(binding, call.filter, states[1]), **starts)
    if call.norm is not None:
        unnormed = torch.empty_like(outputs[0], dtype=torch.float32)
        if call.arrivals is None:
            later.append(gated_norm(gpu, call.norm, unnormed, outputs[0]))
        else:
            config = replace(config, norm=bind_norm(binding, call.norm, unnormed, outputs[0]))
    launch = KERNEL(
        gpu.tuned("step", _with_team(call, config)),
        binding.tensors,
        output=unnormed.transpose(1, 2),
        **dict(zip(("query", "key", "value"), call.vectors)),
        arrivals=call.arrivals,
    )
    return [*stashing(gpu, binding, *states), launch, *later]
