"""Modules whose weights stay packed. They declare their formats to the graph."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import ntcompile.lowerings  # noqa: F401  (The operators below launch its kernels.)
from ntcompile._compat.packed import KeepsDtypes, ReadOnly
from ntcompile.loading.packing import WHOLE_INPUT
from ntcompile.ops.base import widen
from ntcompile.ops.declared import PACKED_LINEAR, ROUND_INPUT, UNPACK, UNPERMUTE
from ntcompile.ops.parts import flatten, unflatten

# The name of a packed module's buffer of one element, which has its device and its dtype.
LIKE = "like"


class Operands(KeepsDtypes):
    """Parts, with their tensors as buffers."""

    def __init__(self, parts: Any) -> None:
        super().__init__()
        tensors, self.text = flatten(parts)
        self.names = tuple(f"operand{index}" for index in range(len(tensors)))
        for name, tensor in zip(self.names, tensors):
            self.register_buffer(name, tensor)

    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.names]

    def parts(self) -> Any:
        return unflatten(self.tensors(), self.text)

    def equals(self, other: Operands) -> bool:
        def octets(tensor: Tensor) -> Tensor:
            return tensor.flatten().view(torch.uint8).cpu()

        pairs = zip(map(octets, self.tensors()), map(octets, other.tensors()))
        return self.text == other.text and all(torch.equal(*pair) for pair in pairs)


class InputRounding(Operands):
    def forward(self, x: Tensor) -> Tensor:
        return ROUND_INPUT(x, self.tensors(), self.text)


class WholeInputRounding(InputRounding):
    """One scale serves all the rows. Once it is found, it is declared as a stored one would be."""

    def __init__(self, rounding: Any) -> None:
        super().__init__(rounding)
        self.kind, self.count = rounding, 1 if rounding.is_symmetric else 2
        found = dict.fromkeys(("scale", "zero")[: self.count], Tensor())
        _, self.text_once_found = flatten(dataclasses.replace(rounding, group=0, **found))

    def forward(self, x: Tensor) -> Tensor:
        found = self.kind.found_in(widen(x.detach()).reshape(1, -1))
        return ROUND_INPUT(x, list(found[: self.count]), self.text_once_found)


class PackedWeight(nn.Module):
    """Weights whose rows follow each other, the order of each one's columns, and their rounding."""

    def __init__(self, weights: tuple[Any, ...], rounding: Any, orders: Tensor | None) -> None:
        super().__init__()
        self.weights = Operands(weights)
        kind = WholeInputRounding if rounding and rounding.group == WHOLE_INPUT else InputRounding
        self.rounding = None if rounding is None else kind(rounding)
        self.orders = None if orders is None else Operands(orders)

    def equals(self, other: PackedWeight) -> bool:
        own, others = list(self.children()), list(other.children())
        return len(own) == len(others) and all(map(Operands.equals, own, others))  # type: ignore[arg-type]

    def rounded(self, x: Tensor) -> Tensor:
        return x if self.rounding is None else self.rounding(x)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        rows = UNPACK(self.weights.tensors(), self.weights.text, dtype)
        return rows if self.orders is None else UNPERMUTE(rows, *self.orders.tensors())

    def of_expert(self, index: int, x: Tensor) -> Tensor:
        """`x @ weight[index].T`"""
        results, orders = [], None if self.orders is None else self.orders.parts()[index]
        for part, stack in enumerate(self.weights.parts()):
            inputs = x if orders is None else x[:, orders[part % len(orders)]]
            results.append(PACKED_LINEAR(inputs, *flatten((stack.of_stack(index),)), False))
        return torch.cat(results, -1)


def _as_tensor(module: Any, name: str, shape: Any, is_transposed: bool = False) -> Tensor:
    """For code that reads a weight itself."""

    def read() -> Tensor:
        rows = module.packed[name].unpacked(module.like.dtype)
        return rows.mT if is_transposed else rows

    return read() if torch.compiler.is_compiling() else ReadOnly(read, shape, module.like)


def _for_matmul(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _make_room(module: nn.Module, weight: Tensor) -> None:
    module.packed = nn.ModuleDict()
    module.register_buffer(LIKE, weight.new_empty(1), persistent=False)


class PackedLinear(nn.Linear):
    """It is empty until `packed["weight"]` is set."""

    packed: Any

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias)
        _make_room(self, weight)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _as_tensor(self, "weight", (self.out_features, self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        packed = self.packed["weight"]
        x = packed.rounded(_for_matmul(input))
        if packed.orders is not None:
            x = x.index_select(-1, packed.orders.operand0[0])
        y = PACKED_LINEAR(x, packed.weights.tensors(), packed.weights.text, False)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class PackedExperts:
    """A base for the class of a model's experts, whose stacks of weights are packed."""

    own_class: type
    shapes: dict[str, tuple[int, ...]]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _empty_experts, (self.own_class, tuple(self.shapes)), self.__getstate__()

    def _rounded(self: Any, name: str, x: Tensor) -> Tensor:
        return self.packed[name].rounded(x) if name in self.shapes else x

    def _apply_gate(self: Any, gate_up: Tensor) -> Tensor:
        return self._rounded("down_proj", self.own_class._apply_gate(self, gate_up))

    def _linear(self: Any, name: str, index: int, x: Tensor) -> Tensor:
        if name in self.shapes:
            y = self.packed[name].of_expert(index, _for_matmul(x))
        else:
            matrix = getattr(self, name)[index]
            y = F.linear(x, matrix.T if self.is_transposed else matrix)
        return y + getattr(self, f"{name}_bias")[index].to(y.dtype) if self.has_bias else y

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """In eager, only one expert at a time is unpacked."""
        up = "gate_up_proj" if self.has_gate else "up_proj"
        x = self._rounded(up, hidden_states)
        if torch.compiler.is_compiling() or getattr(self, "has_post_expert_norm", False):
            return _GROUPED(self, x, top_k_index, top_k_weights)
        results = x.new_zeros((*top_k_index.shape, x.shape[-1]))
        for index in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == index)
            hidden = self._linear(up, index, x[tokens])
            hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
            results[tokens, slots] = self._linear("down_proj", index, hidden).to(x.dtype)
        return (results * top_k_weights[..., None]).sum(1).to(x.dtype)


_GROUPED = ALL_EXPERTS_FUNCTIONS["grouped_mm"]


def _stack_property(name: str) -> property:
    return property(lambda self: _as_tensor(self, name, self.shapes[name], self.is_transposed))


@functools.cache
def _packed_class(own_class: Any, names: tuple[str, ...]) -> Any:
    members = {name: _stack_property(name) for name in names} | {"own_class": own_class}
    return type(f"Packed{own_class.__name__}", (PackedExperts, own_class), members)


def _empty_experts(own_class: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_packed_class(own_class, names))


def pack_experts(experts: Any, names: list[str]) -> None:
    """In place. The module is empty until `packed` has each of `names`."""
    experts.shapes = {name: tuple(getattr(experts, name).shape) for name in names}
    _make_room(experts, getattr(experts, names[0]))
    for name in names:
        delattr(experts, name)
    experts.__class__ = _packed_class(experts.__class__, tuple(names))


def fill(module: Any, name: str, packed: PackedWeight) -> None:
    module.packed[name] = packed
    if name == "down_proj" and packed.rounding is not None and not module.has_gate:
        module.act_fn = nn.Sequential(module.act_fn, packed.rounding)
