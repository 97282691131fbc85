"""Run a function to see all that its result may depend on.

Its tensors are fake, and have the types and the device of the real ones. The sizes that it reads of
them are symbolic. Which size is which shows in a second run, in which every axis has another size.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ntcompile._compat.overrides import copied
from ntcompile._compat.symbolic import Symbols, TorchDispatchMode, written_by
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import as_sympy
from ntcompile.patterns.recurrent.functions.lengths import UNEVEN, chunk_of, remainders_under
from ntcompile.patterns.recurrent.functions.steps import SYMBOLIC, Steps, concrete, numbers_in

# They may hide their operand's value, so the proof puts analytic functions in their place.
OPAQUE = ("clamp", "clamp_min", "clamp_max", "softplus", "sigmoid")
_ANALYTIC = """
    add addcmul addmm baddbmm bmm cumsum div exp linalg_solve_triangular linalg_vector_norm log mean
    mm mul neg pow reciprocal rsqrt rsub sqrt sub sum
    _to_copy _unsafe_view alias cat clone constant_pad_nd copy detach expand fill masked_fill
    permute repeat select slice squeeze stack t transpose tril triu unsqueeze view where zero
"""
# These read no more of a tensor than its shape.
_LIKE = "empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like"
# The calls whose integers say which elements they take, and those where they only shape tensors.
_BOUNDING = "__getitem__ __setitem__ narrow pad select"
_SHAPING = """
    empty expand eye new_empty new_ones new_zeros ones repeat repeat_interleave reshape unflatten
    view zeros
"""


class Operators(TorchDispatchMode):
    """Refuses all but analytic functions of the tensors that it is given."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._inputs = {tensor.untyped_storage() for tensor in tensors}
        self._data = set(self._inputs)
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_")
        require(name != "_local_scalar_dense", "its function reads a tensor's value")
        if (written := written_by(func, args)) is not None:
            require(
                written.untyped_storage() not in self._inputs, "its function writes to an argument"
            )
        result = func(*args, **kwargs)
        operands, results = (
            [x for x in tree_leaves(xs) if isinstance(x, Tensor)] for xs in ((args, kwargs), result)
        )
        if not results or name in _LIKE.split():
            return result
        if self._data.isdisjoint(x.untyped_storage() for x in operands):
            require(name not in ("cumsum", "sum"), UNEVEN)  # It may number the tokens.
            return result
        is_smooth = _is_smooth(name, args, kwargs) and all(x.is_floating_point() for x in results)
        require(is_smooth, f"its function applies `{name}` to its data")
        self._data.update(x.untyped_storage() for x in results)
        self.dtypes.update(x.dtype for x in results)
        return result


def _is_smooth(name: str, args: Any, kwargs: Any) -> bool:
    if name == "linalg_vector_norm":
        return len(args) < 2 or args[1] == 2
    if name in OPAQUE:
        return not any(isinstance(bound, Tensor) for bound in args[1:])
    return name in _ANALYTIC.split() and kwargs.get("rounding_mode") is None


@dataclasses.dataclass
class Dependence:
    # The axes whose sizes it computes with, and those whose sizes decide what it does.
    counted: set[str] = dataclasses.field(default_factory=set)
    deciding: set[str] = dataclasses.field(default_factory=set)
    # The period of all that it computes from the length, and the remainders that take this path.
    chunk: int = 1
    remainders: set[int] = dataclasses.field(default_factory=set)


class Sizes(Steps):
    """Given each axis's size in this run and in `twin`. An axis with one size is a constant."""

    def __init__(self, pairs: Mapping[str, tuple[int, int]], twin: Steps) -> None:
        super().__init__()
        self._symbols, self._twin, self._found = Symbols(), twin, Dependence()
        sizes = {
            a: n if n == other else self._symbols.integer(n, True)
            for a, (n, other) in pairs.items()
        }
        self._axes = {as_sympy(size): axis for axis, size in sizes.items()}
        self._length, self._lengths = sizes["t"], pairs["t"]
        heads = tuple(g * r for g, r in zip(pairs["g"], pairs["r"]))
        self._known: dict[Any, Any] = {heads: sizes["g"] * sizes["r"]} | {
            pairs[a]: size for a, size in sizes.items()
        }
        self._bounds: set[Any] = set()
        self._shaping: set[Any] = set()

    def _axes_in(self, expressions: Iterable[Any]) -> set[str]:
        """Any other symbol counts as the length: a loop's index, or a number of chunks."""
        return {self._axes.get(symbol, "t") for e in expressions for symbol in e.free_symbols}

    def _size(self, own: int, other: int | None) -> Any:
        if own == other:
            return own
        if (own, other) not in self._known:
            is_padded = other and all(0 <= n - t < t for n, t in zip((own, other), self._lengths))
            self._known[own, other] = (
                self._length + (own - self._lengths[0]) if is_padded else self._symbols.integer(own)
            )
        return self._known[own, other]

    def _shape(self, place: Any) -> torch.Size:
        """That of the present call's first operand."""
        own, twins = self.shapes[place][-1], self._twin.shapes.get(place) or [()]
        other = twins[min(len(self.shapes[place]), len(twins)) - 1]
        others = other if len(other) == len(own) else [None] * len(own)
        return torch.Size(list(map(self._size, own, others)))

    def call(self, name: str, place: Any, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.sym_min:
            return func(*args)
        if name in ("shape", "size"):
            dim = [*args[1:], *kwargs.values()]
            return self._shape(place)[dim[0]] if dim else self._shape(place)
        numbers = [as_sympy(n) for n in numbers_in((args, kwargs)) if isinstance(n, SYMBOLIC)]
        if name in _BOUNDING.split() or name in _SHAPING.split():
            (self._bounds if name in _BOUNDING.split() else self._shaping).update(numbers)
        else:
            self._found.counted |= self._axes_in(numbers)
        result = func(*concrete(args), **concrete(kwargs))
        dims = _dims_cut_at_a_constant(name, args, kwargs)
        if type(result) is int and name not in ("dim", "ndim"):  # It may tell of any size.
            dims = list(range(len(self.shapes[place][-1])))
        self._found.deciding |= self._axes_in(as_sympy(self._shape(place)[dim]) for dim in dims)
        return result

    def _range(self, *bounds: Any) -> Any:
        """A symbolic bound gives symbolic indices, so that one turn of the loop stands for all."""
        steps = range(*concrete(bounds))
        if not self._axes_in(map(as_sympy, bounds)):
            return steps
        self._bounds.update(map(as_sympy, bounds))
        self._found.chunk = math.lcm(self._found.chunk, steps.step)
        return self._indices(steps)

    def _indices(self, steps: range) -> Iterator[Any]:
        caller, before = inspect.currentframe().f_back, None  # type: ignore[union-attr]
        for index in steps:
            yield self._symbols.integer(index)
            counters = {n: v for n, v in caller.f_locals.items() if type(v) in (int, float, bool)}  # type: ignore[union-attr]
            require(before in (None, counters), UNEVEN)
            before = counters

    def scope(self, own: dict[str, Any]) -> dict[str, Any]:
        """With our builtins, also for its other functions. Python's would record a decision."""
        scope = {"range": self._range, "len": _len, "min": _min} | own
        for name, value in own.items():
            if type(value) is types.FunctionType and value.__globals__ is own:
                scope[name] = copied(value, scope)
        return scope

    def conclude(self) -> Dependence:
        found, length, decisions = self._found, as_sympy(self._length), self._symbols.decisions
        computed = [bound for bound in self._bounds if not bound.is_Symbol]
        found.deciding |= self._axes_in([*computed, *decisions]) - {"t"}
        require("t" not in found.deciding | found.counted, UNEVEN)
        if not found.deciding:
            found.chunk = chunk_of(length, [*computed, *decisions], self._shaping, found.chunk)
            found.remainders = remainders_under(length, decisions, found.chunk)
        return found


def _len(sized: Any) -> Any:
    require(type(sized) is not list, UNEVEN)  # It may count a loop's turns.
    return sized.shape[0] if isinstance(sized, Tensor) else len(sized)


def _min(*numbers: Any) -> Any:
    is_symbolic = len(numbers) == 2 and any(isinstance(n, torch.SymInt) for n in numbers)
    return torch.sym_min(*numbers) if is_symbolic else min(*numbers)


def _dims_cut_at_a_constant(name: str, args: Any, kwargs: Any) -> list[int]:
    """A size that is small in our trials might pass such a constant in earnest."""

    def is_far(bounds: Any) -> bool:
        return any(type(bound) is int and abs(bound) > 1 for bound in numbers_in(bounds))

    if name.rstrip("_") in ("tril", "triu"):
        return [-2, -1] * is_far((args[1:], kwargs))
    if name in ("narrow", "select"):
        return [args[1]] * is_far((args[2:], kwargs))
    if name not in ("__getitem__", "__setitem__"):
        return []
    items = [
        item for item in (args[1] if type(args[1]) is tuple else args[1:2]) if item is not None
    ]
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    return [d if d < gap else d - len(items) for d, item in enumerate(items) if is_far(item)]
