"""The numbers in a formula, however the graph spells them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ntcompile._compat.fx import expression_of
from ntcompile._compat.torch import outside_tracing
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_tensor, operands, value
from ntcompile.fx.search import MAX_DEPTH, first_input
from ntcompile.fx.views import is_cast, is_identity

# In a placeholder's meta: the float could be made a constant.
SETTING = "ntops_setting"


def divided(above: Any, below: Any) -> Any:
    """A quotient by zero is complex infinity, where sympy's own may raise."""
    return sympy.zoo if sympy.sympify(below).is_zero else above / below


ARITHMETIC = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
    aten.div: divided,
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_BINARY = ARITHMETIC | {aten.true_divide: divided, aten.pow: operator.pow}
_POWERS = {aten.sqrt: 0.5, aten.rsqrt: -0.5, aten.reciprocal: -1}
_PLAIN_FUNCTIONS = {
    "ToFloat": lambda x: x,
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
    "OpaqueUnaryFn_sqrt": sympy.sqrt,
}


@per_graph
def _assumptions(_: Graph) -> list[Mapping[Any, float]]:
    return [{}]


@contextlib.contextmanager
def assuming(graph: Graph, numbers: Mapping[Any, float]) -> Iterator[None]:
    """Read these float inputs and symbols as constants. No rewrite may happen meanwhile."""
    _assumptions(graph).append(numbers)
    try:
        yield
    finally:
        _assumptions(graph).pop()


def as_sympy(number: Any) -> Any:
    if not isinstance(number, _SYMBOLIC):
        return sympy.sympify(float(number) if isinstance(number, bool) else number)
    return expression_of(number).replace(
        lambda part: type(part).__name__ in _PLAIN_FUNCTIONS,
        lambda part: _PLAIN_FUNCTIONS[type(part).__name__](*part.args),
    )


def scalar(node: Any, depth: int = MAX_DEPTH) -> Any:
    """The one real number that fills `node`, as an expression of the sizes, or None."""
    if isinstance(node, (int, float)):
        return as_sympy(node)
    if not isinstance(node, Node):
        return None
    if isinstance(value(node), (int, float, *_SYMBOLIC)):
        return as_sympy(value(node))
    if not is_tensor(node) or value(node).is_complex() or depth <= 0:
        return None
    if node in (assumed := _assumptions(node.graph)[-1]):
        return sympy.Float(assumed[node])
    if calls(node, aten.full, aten.scalar_tensor):
        filling = argument(node, 1 if calls(node, aten.full) else 0)
        return as_stored(scalar(filling), dtype(node))
    if value(node).ndim and not calls(node, aten.expand):
        return None
    if node.op == "get_attr":
        return as_sympy(stored_item(node))
    if is_cast(node) or is_identity(node) or calls(node, aten.expand):
        return as_stored(scalar(first_input(node), depth - 1), dtype(node))
    return _computed(node, depth - 2) if value(node).is_floating_point() else None


def stored_item(constant: Node) -> Any:
    """The one element of a tensor that the graph holds."""
    with outside_tracing():
        return operator.attrgetter(str(constant.target))(constant.graph.owning_module).item()


def _computed(node: Node, depth: int) -> Any:
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _POWERS and (base := scalar(first_input(node), depth)) is not None:
        return as_stored(base ** _POWERS[packet], dtype(node))
    if packet in _BINARY and (pair := operands(node)):
        # The right one first: in a long chain of scalars it is the short way to a tensor.
        right = scalar(pair[1], depth)
        left = None if right is None else scalar(pair[0], depth)
        return None if left is None else as_stored(_BINARY[packet](left, right), dtype(node))
    return None


def as_stored(number: Any, target: torch.dtype) -> Any:
    """`number` as a tensor of type `target` holds it."""
    number = as_sympy(number) if isinstance(number, float) else number
    if number is None or not number.is_number:
        return number if target in (torch.int64, torch.float32, torch.float64) else None
    if not number.is_extended_real:
        return None
    with outside_tracing():
        exact = torch.tensor(float(number), dtype=torch.float64, device="cpu")
        return as_sympy(exact.to(target).item())


def constant(node: Any) -> float | None:
    """The same as `scalar`, for a number that does not depend on the sizes."""
    number = scalar(node)
    if number is not None and isinstance(node, Node):
        number = sympy.sympify(number.xreplace(_assumptions(node.graph)[-1]))
    is_real = number is not None and number.is_number and number.is_extended_real
    return float(number) if is_real else None
