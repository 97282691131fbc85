"""The causal convolution: its piece of a recurrence's step, and a kernel of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.lowerings.recurrent.states import (
    State,
    address,
    bind_state,
    offset,
    row_of,
    stashing,
)
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.recurrent.conv import MAX_WIDTH, CausalConv, CausalConvInPlace, Filter
from ntcompile.runtime import Candidates, Config, DeviceInfo, Kernel, Operands, lowers


@dataclass(frozen=True)
class BoundFilter:
    """Its input x is [batch, tokens, heads, size], and holds the channels from `start` on.

    `places` are a batch, tokens, heads and elements of x. `past` is the address of the row's state.
    """

    weight: Any
    bias: Any
    activation: Any
    factor: Any
    state: State
    taps: tuple[int, ...]
    width: int
    tap_block: int
    kept: int
    kept_block: int

    def _history(self, x: Tile, start: int, places: Tile, inside: Tile, past: Tile) -> Tile:
        """A negative token is one of the state's."""
        batch, tokens, heads, elements = places
        is_new = inside & (tokens >= 0)
        values = f32(ntl.load(address(x, batch, tokens, heads, elements), mask=is_new, other=0))
        if self.factor is not None:
            factors = address(self.factor, batch, tokens, heads, elements)
            values *= f32(ntl.load(factors, mask=is_new, other=0))
        if past is not None:
            channels = start + heads * x.source.shape[3] + elements
            earlier = past + offset(
                self.state.old, channels, tokens + self.state.old.source.shape[2]
            )
            values += f32(ntl.load(earlier, mask=inside & (tokens < 0), other=0))
        return values

    def apply(self, x: Tile, start: int, places: Tile, inside: Tile, past: Tile) -> Tile:
        batch, tokens, heads, elements = places
        channels = start + heads * x.source.shape[3] + elements
        exists = elements < x.source.shape[3]
        total = 0.0
        for tap in self.taps:
            earlier = tokens - (self.width - 1 - tap)
            values = self._history(x, start, (batch, earlier, heads, elements), inside, past)
            weights = ntl.load(address(self.weight, channels, tap), mask=exists, other=0)
            total = total + values * f32(weights)
        return self._finished(total, channels, exists)

    def apply_to_short_line(self, x: Tile, start: int, places: Tile, past: Tile, axis: int) -> Tile:
        """For fewer elements than threads, which each thread would load again tap by tap.

        The taps are one tile here, along `axis`. Triton would give its layout to whatever the line
        is broadcast to along the same axis.
        """
        batch, token, head, line = places
        taps = ntl.expand_dims(ntl.arange(0, self.tap_block), 1 - axis)
        elements = ntl.expand_dims(line, axis)
        inside = (elements < x.source.shape[3]) & (taps < self.width)
        tokens = token - (self.width - 1) + taps
        values = self._history(x, start, (batch, tokens, head, elements), inside, past)
        first = start + head * x.source.shape[3]
        weights = ntl.load(address(self.weight, first + elements, taps), mask=inside, other=0)
        total = ntl.sum(values * f32(weights), axis)
        return self._finished(total, first + line, line < x.source.shape[3])

    def _finished(self, total: Tile, channels: Tile, exists: Tile) -> Tile:
        if self.bias is not None:
            total += f32(ntl.load(row_of(self.bias, channels), mask=exists, other=0))
        return total if self.activation is None else self.activation.apply(total)

    def last_tokens(
        self, x: Tile, start: int, batch: Tile, channels: Tile, wanted: Tile, past: Tile
    ) -> Tile:
        """The next state of a line of x's own channels."""
        slots = ntl.arange(0, self.kept_block)[None, :]
        tokens = x.source.shape[1] - self.kept + slots
        heads = channels[:, None] // x.source.shape[3]
        elements = channels[:, None] % x.source.shape[3]
        inside = wanted[:, None] & (slots < self.kept)
        return self._history(x, start, (batch, tokens, heads, elements), inside, past)

    def keep(self, values: Tile, start: int, channels: Tile, wanted: Tile, target: Tile) -> None:
        """Store `last_tokens`. A barrier comes first, since they may overwrite what was read."""
        slots = ntl.arange(0, self.kept_block)[None, :]
        places = target + offset(self.state.new, start + channels[:, None], slots)
        ntl.store(places, values, mask=wanted[:, None] & (slots < self.kept))


def bind_filter(
    binding: Binding, filter: Filter[Tensor], state: State, factor: Tensor | None = None
) -> BoundFilter:
    width = filter.weight.shape[1]
    return BoundFilter(
        weight=binding.operand(filter.weight, "_ _", "taps"),
        bias=None if filter.bias is None else binding.operand(filter.bias, "_", "bias"),
        activation=filter.activation,
        factor=None if factor is None else binding.operand(factor, "batch tokens _ _", "factor"),
        state=state,
        taps=tuple(range(width)),
        width=width,
        tap_block=power_of_two(width),
        kept=filter.kept,
        kept_block=power_of_two(filter.kept),
    )


@dataclass(frozen=True, kw_only=True)
class ConvConfig(Config):
    block_tokens: int
    # Those that are computed with the state. Any others see zeros before the first token.
    first_tokens: int
    block_channels: int
    filter: BoundFilter

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_channels": (32, 64, 128, 256), "num_warps": (2, 4, 8)}


def arrangement(config: ConvConfig, tensors: Operands) -> Operands:
    tile = config.block_tokens, config.block_channels
    return {
        name: tiled(tensor, *tile) if name in ("output", "gate") else as_pointer(tensor)
        for name, tensor in tensors.items()
    }


def _continue(config: Any, output: Tile, gate: Tile, x: Tile, batch: Tile, channels: Tile) -> None:
    """The first tokens, which alone read the state. So this program can also write the next."""
    tokens = ntl.arange(0, config.first_tokens)[:, None]
    elements = channels[None, :]
    exists = channels < x.source.shape[3]
    inside = (tokens < x.source.shape[1]) & exists[None, :]
    past = config.filter.state.source(batch)
    values = config.filter.apply(x, 0, (batch, tokens, 0, elements), inside, past)
    if gate is not None:
        values *= f32(ntl.load(address(gate, batch, tokens, elements), mask=inside))
    if config.filter.kept:
        last = config.filter.last_tokens(x, 0, batch, channels, exists, past)
        target = config.filter.state.target(batch)
    ntl.debug_barrier()
    ntl.store(address(output, batch, tokens, elements), values, mask=inside)
    if config.filter.kept:
        config.filter.keep(last, 0, channels, exists, target)
    config.filter.state.check(batch)


def application(config, output, gate, x) -> None:
    pdl_begin(config)
    batch = output.offsets(0)
    tokens = output.offsets(1)
    channels = output.offsets(2)
    if config.block_tokens > config.first_tokens:
        inside = (tokens < x.source.shape[1])[:, None] & (channels < x.source.shape[3])[None, :]
        places = tokens[:, None]
        elements = channels[None, :]
        values = config.filter.apply(x, 0, (batch, places, 0, elements), inside, None)
        output = values if gate is None else values * f32(gate)
    tile = ntl.program_id(0) // ntl.cdiv(x.source.shape[3], config.block_channels)
    if config.first_tokens and tile % ntl.cdiv(x.source.shape[1], config.block_tokens) == 0:
        _continue(config, output, gate, x, batch, channels)


KERNEL = Kernel(
    "causal_conv",
    arrangement,
    application,
    **dict.fromkeys(("output", "gate"), "batch tokens CHANNELS"),
    x="batch tokens _ CHANNELS",
)


@lowers(CausalConv)
@lowers(CausalConvInPlace)
def lower(gpu: DeviceInfo, call: CausalConv[Tensor], outputs: list[Tensor]) -> Candidates:
    (batch, tokens, channels), binding = call.x.shape, Binding()
    rows = getattr(call, "rows", None)
    state = bind_state(binding, call.state, next(iter(outputs[1:]), None), rows)
    factor = None if call.factor is None else call.factor[:, :, None]
    is_long = tokens > MAX_WIDTH
    block_channels = gpu.coarsened(64 if is_long else 128, power_of_two(channels, most=1024))
    first_tokens = MAX_WIDTH if tokens > 1 else 1
    config = ConvConfig(
        block_tokens=64 if is_long else first_tokens,
        first_tokens=0 if call.state is None else first_tokens,
        block_channels=block_channels,
        filter=bind_filter(binding, call.filter, state, factor),
        pdl=gpu.has_pdl and not is_long and batch * channels <= 8 * gpu.num_sms * block_channels,
    )
    operands = {"output": outputs[0], "gate": call.gate, "x": call.x[:, :, None]}
    launch = KERNEL(gpu.tuned("conv", config), binding.tensors, **operands)
    yield [*stashing(gpu, binding, state), launch]
