"""The gated norm of a recurrence's output: its piece of a step, and a kernel of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import power_of_two, tiled
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_begin
from ntcompile.lowerings.recurrent.states import address, with_pointers
from ntcompile.lowerings.row_tiles import row_tile
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.recurrent.recurrence import GatedNorm
from ntcompile.runtime import Config, DeviceInfo, Kernel, Launch, Operands

_SHAPE = "batch tokens GROUPS WIDTH"
# A wider group is read twice.
_MAX_BLOCK = 1024


@dataclass(frozen=True)
class BoundNorm:
    """`places` are a batch, tokens and groups. One of the last two is a column."""

    x: Any
    output: Any
    gate: Any
    weight: Any
    eps: Any
    offset: float
    activation: Any
    gates_first: bool
    width: int
    block: int

    def _gated(self, places: Tile, elements: Tile, inside: Tile) -> tuple[Tile, Tile]:
        """What is normed, and what scales the result."""
        batch, tokens, groups = places
        x = f32(ntl.load(address(self.x, batch, tokens, groups, elements), mask=inside, other=0))
        scale = 1.0
        if self.weight is not None:
            weights = ntl.load(address(self.weight, batch, tokens, groups, elements), mask=inside)
            scale = f32(weights) + self.offset
        if self.gate is None:
            return x, scale
        gates = ntl.load(address(self.gate, batch, tokens, groups, elements), mask=inside, other=0)
        gates = self.activation.apply(f32(gates))
        return (x * gates, scale) if self.gates_first else (x, scale * gates)

    def _factor(self, squares: Tile) -> Tile:
        if self.eps is None:
            return 1.0
        return ntl.rsqrt(ntl.sum(squares, 1)[:, None] / self.width + self.eps)

    def apply(self, places: Tile, wanted: Tile) -> None:
        batch, tokens, groups = places
        elements = ntl.arange(0, self.block)[None, :]
        x, scale = self._gated(places, elements, wanted & (elements < self.width))
        squares = x * x
        for first in range(self.block, self.width, self.block):
            later, _ = self._gated(
                places, first + elements, wanted & (first + elements < self.width)
            )
            squares += later * later
        factor = self._factor(squares)
        targets = address(self.output, batch, tokens, groups, elements)
        ntl.store(targets, x * factor * scale, mask=wanted & (elements < self.width))
        for first in range(self.block, self.width, self.block):
            inside = wanted & (first + elements < self.width)
            rest, rest_scale = self._gated(places, first + elements, inside)
            moved = targets + first * self.output.source.stride(3)
            ntl.store(moved, rest * factor * rest_scale, mask=inside)


def bind_norm(binding: Binding, norm: GatedNorm[Tensor], x: Tensor, output: Tensor) -> BoundNorm:
    """Both tensors are contiguous."""
    x, output = (tensor.view(*x.shape[:2], -1, norm.width) for tensor in (x, output))

    def bound(tensor: Tensor | None, role: str) -> Any:
        return None if tensor is None else binding.operand(tensor.expand(x.shape), _SHAPE, role)

    return BoundNorm(
        x=bound(x, "heads"),
        output=bound(output, "normed"),
        gate=bound(norm.gate, "norm_gate"),
        weight=bound(norm.weight, "norm_weight"),
        eps=None if norm.eps is None else binding.operand(norm.eps, "", "eps"),
        offset=norm.offset,
        activation=norm.activation,
        gates_first=norm.gates_first,
        width=norm.width,
        block=power_of_two(norm.width, most=_MAX_BLOCK),
    )


@dataclass(frozen=True, kw_only=True)
class GatedNormConfig(Config):
    block_m: int
    norm: BoundNorm


def arrangement(config: GatedNormConfig, tensors: Operands) -> Operands:
    return with_pointers(
        tensors, {"groups": tiled(tensors["groups"].flatten(1, 3), config.block_m)}
    )


def application(config, groups) -> None:
    pdl_begin(config)
    batch = groups.offsets(0)
    tokens = groups.offsets(1)[:, None]
    within = groups.offsets(2)[:, None]
    config.norm.apply((batch, tokens, within), tokens < groups.source.shape[1])


KERNEL = Kernel("gated_norm", arrangement, application, groups="batch tokens GROUPS")


def gated_norm(gpu: DeviceInfo, norm: GatedNorm[Tensor], x: Tensor, output: Tensor) -> Launch:
    bound = bind_norm(binding := Binding(), norm, x, output)
    groups = binding.tensors[bound.x][..., 0]
    config = GatedNormConfig(**row_tile(gpu, groups.numel(), bound.block), norm=bound)
    return KERNEL(config, binding.tensors, groups=groups)
