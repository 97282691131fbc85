"""A model's experts, whose stacks of weights stay packed."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.checkpoints import grouped_mm, post_expert_norm
from ntcompile.loading.modules import as_tensor, make_room


class PackedExperts:
    """A base for the class of a model's experts. It sorts the pairs of a token and an id."""

    own_class: type
    shapes: dict[str, tuple[int, ...]]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _empty_experts, (self.own_class, tuple(self.shapes)), self.__getstate__()

    def _rounded(self: Any, name: str, x: Tensor) -> Tensor:
        return self.packed[name].rounded(x) if name in self.shapes else x

    def _grouped(self: Any, name: str, inputs: list[Tensor], counts: Tensor) -> Tensor:
        stack, ends = getattr(self, name), counts.cumsum(0, dtype=torch.int32)
        stack = stack if self.is_transposed else stack.mT
        if len(inputs) == 1:
            return grouped_mm(inputs[0], stack, ends)
        parts = zip(inputs, stack.chunk(len(inputs), -1))
        return torch.cat([grouped_mm(x, part, ends) for x, part in parts], -1)

    @torch.compiler.disable  # After a graph break, each expert would become a graph.
    def _one_by_one(self: Any, name: str, inputs: list[Tensor], counts: Tensor) -> Tensor:
        """Only one expert at a time is unpacked."""
        sizes, packed = counts.int().tolist(), self.packed[name]
        groups = enumerate(zip(*(x.split(sizes) for x in inputs)))
        return torch.cat([packed.of_expert(index, own) for index, own in groups if sizes[index]])

    def _linear(self: Any, name: str, rows: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
        is_packed = name in self.shapes
        inputs = self.packed[name].rounded_by_expert(rows, experts) if is_packed else [rows]
        is_whole = torch.compiler.is_compiling() or not is_packed
        y = (self._grouped if is_whole else self._one_by_one)(name, inputs, counts)
        return y + getattr(self, f"{name}_bias")[experts].to(y.dtype) if self.has_bias else y

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        up, last = "gate_up_proj" if self.has_gate else "up_proj", self.num_experts - 1
        ids, order = top_k_index.flatten().sort()
        # `histc` takes no integers on a CPU, and is not deterministic for floats on a GPU.
        counts = (ids.int() if ids.is_cuda else ids.float()).histc(last + 1, 0, last)
        experts = ids.clamp(max=last)
        rows = self._rounded(up, hidden_states)[order // top_k_index.shape[-1]]
        hidden = self._linear(up, rows, experts, counts)
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
        y = self._linear("down_proj", self._rounded("down_proj", hidden), experts, counts)
        y = post_expert_norm(self, y.masked_fill(ids[:, None] >= last + 1, 0), experts)
        by_token = y[order.argsort()].unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _stack_property(name: str) -> property:
    return property(lambda self: as_tensor(self, name, self.shapes[name], self.is_transposed))


@functools.cache
def _packed_class(own_class: Any, names: tuple[str, ...]) -> Any:
    members = {name: _stack_property(name) for name in names} | {"own_class": own_class}
    return type(f"Packed{own_class.__name__}", (PackedExperts, own_class), members)


def _empty_experts(own_class: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_packed_class(own_class, names))


def pack_experts(experts: Any, names: list[str]) -> None:
    """In place. The module is empty until `packed` has each of `names`."""
    experts.shapes = {name: tuple(getattr(experts, name).shape) for name in names}
    make_room(experts, getattr(experts, names[0]))
    for name in names:
        delattr(experts, name)
    experts.__class__ = _packed_class(experts.__class__, tuple(names))
