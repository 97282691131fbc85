"""The numbers that steer a recurrence: one of each kind for every token and head."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops.base import widen
from ntcompile.ops.parts import Part, T

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "gt": operator.gt,
    "where": torch.where,
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "exp": torch.exp,
    "log": torch.log,
    "log1p": torch.log1p,
    "sigmoid": torch.sigmoid,
    "softplus": torch.nn.functional.softplus,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
}
FUNCTIONS = tuple(_FUNCTIONS)


@dataclass(frozen=True)
class Formula(Part[Any]):
    """One of `FUNCTIONS` of other formulas, or a leaf.

    A leaf is a "number", an "input", or the "squares" of the head's "query" or "key", summed.
    """

    function: str
    first: Any = None
    second: Any = None
    third: Any = None

    @property
    def terms(self) -> list[Formula]:
        return [term for term in (self.first, self.second, self.third) if isinstance(term, Formula)]

    def leaves(self) -> Iterator[Formula]:
        for term in self.terms:
            yield from term.leaves()
        if not self.terms:
            yield self

    def with_inputs(self, change: Callable[[Any], Any]) -> Formula:
        if self.function == "input":
            return Formula("input", change(self.first))
        terms = [term.with_inputs(change) for term in self.terms]
        return Formula(self.function, *terms) if terms else self

    def logarithm(self) -> Formula | None:
        """None unless the formula is positive by its form."""
        if self == ONE:
            return number(0.0)
        if self.function in ("exp", "sigmoid"):
            return self.first if self.function == "exp" else Formula("log", self)
        logarithms = [term.logarithm() for term in self.terms if self.function == "mul"]
        return Formula("add", *logarithms) if logarithms and all(logarithms) else None

    def reference(self, inputs: Any) -> Any:
        """`inputs` has the tensor for each leaf that is no number."""
        if not self.terms:
            return self.first if self.function == "number" else inputs[self.first]
        first, *others = (term.reference(inputs) for term in self.terms)
        first = torch.tensor(first, dtype=torch.float64) if isinstance(first, float) else first
        return _FUNCTIONS[self.function](first, *others)


def number(value: float) -> Formula:
    return Formula("number", float(value))


ONE = number(1.0)


def product(*factors: Formula) -> Formula:
    others = [factor for factor in factors if factor != ONE]
    return functools.reduce(functools.partial(Formula, "mul"), others or [ONE])


@dataclass(frozen=True, kw_only=True)
class Gates(Part[T]):
    """A formula's inputs are places in `inputs`, which broadcast to [batch, tokens, heads]."""

    inputs: tuple[T, ...] = ()
    decay: Formula
    write: Formula
    erase: Formula | None = None
    read: Formula
    skip: Formula | None = None

    @classmethod
    def of(cls, formulas: dict[str, Formula], operand: Callable[[Any], Any]) -> Gates[Any]:
        """From formulas whose inputs are any keys. `operand` is called once for each key."""
        places: dict[Any, int] = {}
        numbered = {
            name: formula.with_inputs(lambda key: places.setdefault(key, len(places)))
            for name, formula in formulas.items()
        }
        return cls(inputs=tuple(map(operand, places)), **numbered)

    @property
    def formulas(self) -> dict[str, Formula]:
        return {name: item for name, item in vars(self).items() if isinstance(item, Formula)}

    def reference(self: Gates[Tensor], query: Tensor, key: Tensor) -> dict[str, Tensor]:
        """Each gate as [batch, tokens, heads, 1], given a query and a key for each head."""
        inputs: dict[Any, Tensor] = dict(enumerate(map(widen, self.inputs)))
        inputs |= {"query": (query * query).sum(-1), "key": (key * key).sum(-1)}
        ones = torch.ones_like(inputs["key"])
        return {name: (ones * f.reference(inputs))[..., None] for name, f in self.formulas.items()}
