"""How a dataclass becomes a `torch.ops.ntcompile` operator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ntcompile.ops.devices import runs_on
from ntcompile.ops.parts import Part, T, flatten, unflatten

OpClass = TypeVar("OpClass", bound="type[Op[Any]]")

LIBRARY = torch.library.Library("ntcompile", "DEF")
OPS: dict[Any, type[Op[Any]]] = {}

_SCHEMA_TYPES: dict[Any, str] = {
    "T": "Tensor",
    "T | None": "Tensor?",
    "list[T]": "Tensor[]",
    "bool": "bool",
    "float": "float",
    "float | None": "float?",
    "int": "int",
    "int | None": "int?",
    "list[int]": "int[]",
    "str": "str",
    "str | None": "str?",
    "torch.dtype": "ScalarType",
    "torch.dtype | None": "ScalarType?",
}

# Options that act when a kernel runs travel as arguments, so cached graphs and backwards keep them.
_RUN_OPTIONS = "*, int tune=0, str? verify=None, str? dump=None, bool force=False"


@dataclasses.dataclass(kw_only=True)
class Op(Part[T]):
    """One call of an operator. The fields are its arguments, and a part is two: see `flatten`."""

    name: ClassVar[str]
    overload: ClassVar[Any]
    mutates: ClassVar[tuple[str, ...]] = ()
    returns: ClassVar[str] = "Tensor[]"

    def allocate(self: Any) -> list[Tensor]:
        """Uninitialised outputs, with the shapes, dtypes and strides that the op gives."""
        raise NotImplementedError

    def reference(self: Any) -> list[Tensor]:
        """The outputs' values in plain PyTorch: the meaning that a kernel must keep."""
        raise NotImplementedError

    @classmethod
    def parameters(cls) -> Iterator[str]:
        for field in dataclasses.fields(cls):
            if field.name in cls.mutates:
                yield f"Tensor({field.name}!) {field.name}"
            elif field.type in _SCHEMA_TYPES:
                yield f"{_SCHEMA_TYPES[field.type]} {field.name}"
            else:
                yield f"Tensor[] {field.name}_operands, str {field.name}"

    def arguments(self) -> dict[str, Any]:
        arguments = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type not in _SCHEMA_TYPES:
                arguments[f"{field.name}_operands"], value = flatten(value)
            arguments[field.name] = value
        return arguments

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> Any:
        rest, given = iter(arguments), {}
        for field, value in zip(dataclasses.fields(cls), rest, strict=True):
            given[field.name] = (
                value if field.type in _SCHEMA_TYPES else unflatten(value, next(rest))
            )
        return cls(**given)

    def fields_of(self, base: type[Op[Any]]) -> dict[str, Any]:
        """Those that it has from a class that it inherits."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(base)}

    def run(self, **options: Any) -> list[Tensor]:
        outputs = self.overload(*self.arguments().values(), **options)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    def run_on(self, device: torch.device) -> list[Tensor]:
        """Outside a graph: the kernel where it runs, and elsewhere the reference."""
        return self.run() if runs_on(device) else self.reference()

    @classmethod
    def pack(cls, outputs: list[Tensor]) -> Tensor | list[Tensor]:
        """The outputs in the form that the schema declares."""
        return outputs[0] if cls.returns == "Tensor" else outputs


class CompositeOp(Op[T]):
    """An op that is one part as a whole, so a new kind of part changes no schema."""

    @classmethod
    def parameters(cls) -> Iterator[str]:
        yield "Tensor[] operands, str call"

    def arguments(self) -> dict[str, Any]:
        return dict(zip(("operands", "call"), flatten(self)))

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> Any:
        return unflatten(*arguments)


def operator(name: str) -> Callable[[OpClass], OpClass]:
    """Define `ntcompile::name`, with a dataclass's fields as its schema."""

    def define(op: OpClass) -> OpClass:
        # The kernels read any strides, so Inductor need not copy an operand into a layout.
        LIBRARY.define(
            f"{name}({', '.join(op.parameters())}, {_RUN_OPTIONS}) -> {op.returns}",
            tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
        )
        op.name = name
        op.overload = getattr(torch.ops.ntcompile, name).default
        OPS[op.overload] = op

        def fake(*arguments: Any, **_: Any) -> Tensor | list[Tensor]:
            return op.pack(op.from_arguments(arguments).allocate())

        torch.library.register_fake(op.overload, fake, lib=LIBRARY)
        return op

    return define


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides of a dense tensor whose dimensions lie in memory in `order`, outermost first."""
    strides = [0] * len(shape)
    step: Any = 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)
    return strides


def empty_in_order(
    like: Tensor, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    return like.new_empty_strided(shape, strides_in_order(shape, order), dtype=dtype)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the precision that a reference computes in: float32 or better."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
