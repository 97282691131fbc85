"""The gated delta rule and the selective scan, which are one recurrence with other gates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import Op, empty_in_order, operator, widen
from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.ops.norm import Norm
from ntcompile.ops.parts import Part, T
from ntcompile.ops.recurrent.conv import Filter
from ntcompile.ops.recurrent.gates import Gates
from ntcompile.ops.recurrent.rows import Rows

# A program holds some whole columns of a state.
MAX_KEY_SIZE = 256
# Up to here, going token by token is faster than the matmuls of a chunk.
MAX_STEP_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class GatedNorm(Part[T]):
    """`rms_norm(x) * (weight + offset)`, over groups of `width` of a token's outputs.

    `activation(gate)` scales the result, or with `gates_first` x itself. The gate is
    [batch, tokens, groups, width], and the weight broadcasts to that. With no eps there is no norm.
    """

    width: int
    eps: float | None = None
    weight: T | None = None
    offset: float = 0.0
    gate: T | None = None
    activation: Activate | None = None
    gates_first: bool = False
    dtype: torch.dtype

    def reference(self: GatedNorm[Tensor], heads: Tensor) -> Tensor:
        x, scale = heads.flatten(2).unflatten(2, (-1, self.width)), heads.new_ones(())
        if self.gate is not None and self.activation is not None:
            scale = self.activation.reference(widen(self.gate))
        x = x * scale if self.gates_first else x
        if self.eps is not None:
            x = Norm(eps=self.eps, weight=self.weight, offset=self.offset).reference(x)
        return (x if self.gates_first else x * scale).reshape(heads.shape)


@operator("recurrence")
@dataclass(kw_only=True)
class Recurrence(Op[T]):
    """For each head and token, with the numbers in `gates` and a state S of [key size, value size]:

        S = decay * S + outer(key, write * value - erase * key @ S)
        output = read * query @ S + skip * value

    The vectors are [batch, tokens, heads, size]. Neighbouring heads may share a query and a key.
    With no `state`, S starts at zero. With a `state_dtype`, the last S is the second output. Both
    are [batch, heads, ...], and hold the transpose of S if `transposed`.

    With a `filter`, the vectors first go through it, as the channels from each of `starts` on. Its
    next state is the last output. `arrivals` is a zero for each head of each row, with which the
    programs of one launch count each other. They leave it as they found it.

    `is_rounded` says that the values bear a rounding to their type, beside which those of matmuls
    in that type are small.
    """

    query: T
    key: T
    value: T
    gates: Gates[T]
    state: T | None = None
    transposed: bool = False
    filter: Filter[T] | None = None
    starts: tuple[int, ...] = ()
    conv_state: T | None = None
    norm: GatedNorm[T] | None = None
    arrivals: T | None = None
    is_rounded: bool = False
    dtype: torch.dtype
    state_dtype: torch.dtype | None = None
    order: list[int]

    @property
    def vectors(self) -> tuple[T, T, T]:
        return self.query, self.key, self.value

    def allocate(self: Recurrence[Tensor]) -> list[Tensor]:
        batch, _, heads, size = self.value.shape
        dtype = (self.norm or self).dtype
        outputs = [empty_in_order(self.value, self.value.shape, self.order, dtype)]
        if self.state_dtype is not None:
            matrix = (size, self.key.shape[3]) if self.transposed else (self.key.shape[3], size)
            outputs.append(self.value.new_empty((batch, heads, *matrix), dtype=self.state_dtype))
        return outputs + (self.filter.next_states(self.conv_state) if self.filter else [])

    def _filtered(self: Recurrence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The vectors that the recurrence sees, and the filter's next state."""
        if self.filter is None:
            return list(map(widen, self.vectors)), []
        pairs = list(zip(self.starts, self.vectors))
        x = torch.cat([vector.flatten(2) for _, vector in sorted(pairs, key=lambda p: p[0])], -1)
        x, *states = self.filter.reference(x, self.conv_state)
        parts = (x.narrow(2, start, v[0, 0].numel()).reshape(v.shape) for start, v in pairs)
        return list(parts), states

    def reference(self: Recurrence[Tensor]) -> list[Tensor]:
        (query, key, values), conv_states = self._filtered()
        query, key = (x.repeat_interleave(values.shape[2] // x.shape[2], 2) for x in (query, key))
        gates, outputs = self.gates.reference(query, key), []
        state = key.new_zeros(()) if self.state is None else widen(self.state)
        state = state.mT if self.transposed and state.ndim else state
        for token in range(values.shape[1]):
            now = {name: gate[:, token] for name, gate in gates.items()}
            column, update = key[:, token, :, :, None], now["write"] * values[:, token]
            if "erase" in now:
                update = update - now["erase"] * (column * state).sum(-2)
            state = now["decay"][..., None] * state + column * update[:, :, None]
            outputs.append((query[:, token, :, :, None] * state).sum(-2))
        output = gates["read"] * torch.stack(outputs, 1)
        output = output + gates["skip"] * values if "skip" in gates else output
        states = [state.mT if self.transposed else state] if self.state_dtype else []
        return [self.norm.reference(output) if self.norm else output, *states, *conv_states]


@operator("recurrence_in_place")
@dataclass(kw_only=True)
class RecurrenceInPlace(Recurrence[T]):
    """Each state is a pool, whose `rows` are updated."""

    mutates = ("state",)
    returns = "Tensor"

    state: T
    rows: Rows[T]

    def allocate(self: RecurrenceInPlace[Tensor]) -> list[Tensor]:
        return super().allocate()[:1]

    def reference(self: RecurrenceInPlace[Tensor]) -> list[Tensor]:
        pools = {name: getattr(self, name) for name in self.mutates}
        gathered: Any = {name: self.rows.gather(pool) for name, pool in pools.items()}
        output, *states = replace(Recurrence(**self.fields_of(Recurrence)), **gathered).reference()
        for pool, state in zip(pools.values(), states, strict=True):
            self.rows.scatter(pool, state)
        return [output]


@operator("filtered_recurrence_in_place")
@dataclass(kw_only=True)
class FilteredRecurrenceInPlace(RecurrenceInPlace[T]):
    mutates = ("state", "conv_state")  # type: ignore[assignment]

    conv_state: T
