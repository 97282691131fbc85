"""Modules whose weights stay packed. They declare their formats to the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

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


class ExpertRoundings(Operands):
    """Stored scales, of shape (experts, parts, 1). One part serves all the weight's."""

    def forward(self, x: Tensor, experts: Tensor) -> list[Tensor]:
        """For each part, the rows as their experts round them."""
        by_part = zip(*(stack.unbind(1) for stack in self.tensors()))
        return [ROUND_INPUT(x, [stack[experts] for stack in own], self.text) for own in by_part]


def _module_for(rounding: Any) -> Operands | None:
    if rounding is None:
        return None
    if rounding.group == WHOLE_INPUT:
        return WholeInputRounding(rounding)
    is_stacked = rounding.scale is not None and rounding.scale.ndim == 3
    return ExpertRoundings(rounding) if is_stacked else InputRounding(rounding)


class PackedWeight(nn.Module):
    """Weights whose rows follow each other, the order of each one's columns, and their rounding."""

    def __init__(self, weights: tuple[Any, ...], rounding: Any, orders: Tensor | None) -> None:
        super().__init__()
        self.weights = Operands(weights)
        self.rounding = _module_for(rounding)
        self.orders = None if orders is None else Operands(orders)

    def equals(self, other: PackedWeight) -> bool:
        own, others = list(self.children()), list(other.children())
        return len(own) == len(others) and all(map(Operands.equals, own, others))  # type: ignore[arg-type]

    def rounded(self, x: Tensor) -> Tensor:
        """Unless that depends on the expert."""
        return self.rounding(x) if isinstance(self.rounding, InputRounding) else x

    def rounded_by_expert(self, x: Tensor, experts: Tensor) -> list[Tensor]:
        """One input for all the weights, or one for each."""
        return self.rounding(x, experts) if isinstance(self.rounding, ExpertRoundings) else [x]

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        rows = UNPACK(self.weights.tensors(), self.weights.text, dtype)
        return rows if self.orders is None else UNPERMUTE(rows, *self.orders.tensors())

    def of_expert(self, index: int, inputs: Sequence[Tensor]) -> Tensor:
        """`x @ weight[index].T`, for the `inputs` that `rounded_by_expert` gives."""
        results, orders = [], None if self.orders is None else self.orders.parts()[index]
        for part, stack in enumerate(self.weights.parts()):
            x = for_matmul(inputs[part % len(inputs)])
            x = x if orders is None else x[:, orders[part % len(orders)]]
            results.append(PACKED_LINEAR(x, *flatten((stack.of_stack(index),)), False))
        return torch.cat(results, -1)


def as_tensor(module: Any, name: str, shape: Any, is_transposed: bool = False) -> Tensor:
    """For code that reads a weight itself."""

    def read() -> Tensor:
        rows = module.packed[name].unpacked(module.like.dtype)
        return rows.mT if is_transposed else rows

    return read() if torch.compiler.is_compiling() else ReadOnly(read, shape, module.like)


def for_matmul(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def make_room(module: nn.Module, weight: Tensor) -> None:
    module.packed = nn.ModuleDict()
    module.register_buffer(LIKE, weight.new_empty(1), persistent=False)


class PackedLinear(nn.Linear):
    """It is empty until `packed["weight"]` is set."""

    packed: Any

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias)
        make_room(self, weight)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return as_tensor(self, "weight", (self.out_features, self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        packed = self.packed["weight"]
        x = packed.rounded(for_matmul(input))
        if packed.orders is not None:
            x = x.index_select(-1, packed.orders.operand0[0])
        y = PACKED_LINEAR(x, packed.weights.tensors(), packed.weights.text, False)
        return y if self.bias is None else y + self.bias.to(y.dtype)
