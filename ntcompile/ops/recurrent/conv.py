"""A short convolution of each channel over the tokens so far."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ntcompile.ops.base import Op, empty_in_order, operator, widen
from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.ops.parts import Part, T
from ntcompile.ops.recurrent.rows import Rows

# The kernels unroll the taps, and hold a channel's state in registers.
MAX_WIDTH = 8


@dataclass(frozen=True, kw_only=True)
class Filter(Part[T]):
    """`activation(bias + sum(weight * the last tokens))`. The weight is [channels, width].

    A state is [batch, channels, tokens], with at least `width - 1` tokens. Without one, the tokens
    before the first are zero. The next state holds the last `kept` tokens.
    """

    weight: T
    bias: T | None = None
    activation: Activate | None = None
    kept: int = 0

    def reference(self: Filter[Tensor], x: Tensor, state: Tensor | None) -> list[Tensor]:
        """The result for x of [batch, tokens, channels], and the next state if any is kept."""
        (batch, tokens, channels), width = x.shape, self.weight.shape[1]
        past = x.new_zeros(batch, channels, width - 1) if state is None else state
        history = torch.cat([widen(past), widen(x).mT], -1)
        windows = history.unfold(-1, width, 1)[:, :, -tokens:]
        result = (windows * self.weight[:, None]).sum(-1).mT
        result = result if self.bias is None else result + self.bias
        result = result if self.activation is None else self.activation.reference(result)
        return [result, history[..., -self.kept :]] if self.kept else [result]

    def next_states(self: Filter[Tensor], state: Tensor | None) -> list[Tensor]:
        if state is None or not self.kept:
            return []
        return [state.new_empty((*state.shape[:2], self.kept))]


@operator("causal_conv")
@dataclass(kw_only=True)
class CausalConv(Op[T]):
    """`filter(x * factor) * gate`, all of [batch, tokens, channels], and then the next state."""

    x: T
    factor: T | None = None
    gate: T | None = None
    state: T | None = None
    filter: Filter[T]
    dtype: torch.dtype
    order: list[int]

    def allocate(self: CausalConv[Tensor]) -> list[Tensor]:
        output = empty_in_order(self.x, self.x.shape, self.order, self.dtype)
        return [output, *self.filter.next_states(self.state)]

    def reference(self: CausalConv[Tensor]) -> list[Tensor]:
        x = self.x if self.factor is None else widen(self.x) * self.factor
        output, *states = self.filter.reference(x, self.state)
        return [output if self.gate is None else output * self.gate, *states]


@operator("causal_conv_in_place")
@dataclass(kw_only=True)
class CausalConvInPlace(CausalConv[T]):
    """`state` is a pool, whose `rows` are updated."""

    mutates = ("state",)
    returns = "Tensor"

    state: T
    rows: Rows[T]

    def allocate(self: CausalConvInPlace[Tensor]) -> list[Tensor]:
        return super().allocate()[:1]

    def reference(self: CausalConvInPlace[Tensor]) -> list[Tensor]:
        call = CausalConv(**self.fields_of(CausalConv))
        output, state = replace(call, state=self.rows.gather(self.state)).reference()
        self.rows.scatter(self.state, state)
        return [output]
