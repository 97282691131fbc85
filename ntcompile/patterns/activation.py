"""silu(gate) * up, or gelu(gate) * up  ->  ntcompile::gate

Each activation is `gate * curve(gate)`, and a rule starts at the curve's one special function.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ntcompile.fx.algebra import close, factorisations, is_mul, is_polynomial, polynomial, shifted
from ntcompile.fx.checks import require_same_precision, require_supported
from ntcompile.fx.geometry import memory_order
from ntcompile.fx.nodes import argument, aten, calls, dtype, shape, value
from ntcompile.fx.rule import Decline, Match, Stage, first_match, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, follow_single_user, users
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import exact, is_conversion, nearby_sources, uncast, widened
from ntcompile.ops import GatedActivation
from ntcompile.ops.gemm.epilogues import Activate

SPECIAL_FUNCTIONS = (aten.sigmoid, aten.exp, aten.erf, aten.tanh)
_TANH_FACTOR = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {
    "gelu": {1: math.sqrt(0.5)},
    "gelu_tanh": {1: _TANH_FACTOR, 3: 0.044715 * _TANH_FACTOR},
}


def _curve(special: Node) -> Node | None:
    """The factor that `special` makes: a sigmoid itself, or one plus any of the others."""
    if calls(special, aten.sigmoid):
        return special
    for total in users(follow_single_user(special, is_conversion)[-1]):
        inner, shift = shifted(total)
        if shift == 1 and uncast(inner) is special:
            return total
    return None


def _activation(special: Node, gate: Node) -> dict[str, Any] | None:
    """The op's fields for this activation, if `special` takes the right function of `gate`."""
    if calls(special, aten.erf, aten.tanh):
        name = "gelu" if calls(special, aten.erf) else "gelu_tanh"
        fits = is_polynomial(first_input(special), gate, _GELU_ARGUMENTS[name])
        return {"activation": name} if fits else None
    line = polynomial(first_input(special), gate) or {}
    if line.keys() != {1}:
        return None
    return {"activation": "silu", "slope": line[1] if calls(special, aten.sigmoid) else -line[1]}


def _unclamped(node: Node, clamp: Any) -> tuple[Node, float | None]:
    node = widened(node)
    inner = uncast(node)
    limit = constant(argument(inner, 1)) if calls(inner, clamp) else None
    return (
        (node, None) if limit is None or math.isinf(limit) else (widened(first_input(inner)), limit)
    )


def _match(root: Node, gate: Node, up: Node, fields: dict[str, Any]) -> Match:
    gate, gate_max = _unclamped(gate, aten.clamp_max)
    unshifted, up_shift = shifted(up)
    up, up_max = _unclamped(unshifted, aten.clamp_max)
    up, up_min = _unclamped(up, aten.clamp_min)
    same_shapes = equal(shape(gate), shape(root)) and equal(shape(up), shape(root))
    require(same_shapes and shape(root), "the gate and the value that it scales differ in shape")
    call = GatedActivation(
        gate=gate,
        up=up,
        **fields,
        gate_max=gate_max,
        up_min=up_min,
        up_max=up_max,
        up_shift=up_shift,
        dtype=dtype(root),
        order=memory_order(value(root)),
    )
    found = Match(
        root=root, inputs=[gate, up], rewrite=lambda edit: edit.replace(root, *edit.op(call))
    )
    require_supported(root, gate, up)
    require_same_precision(found)
    return found


def _readings(chain: list[Node], special: Node) -> Iterator[Any]:
    """Each way to read a step after the curve as the activation times others, the last first."""
    curve, *roots = chain
    half = calls(special, aten.erf, aten.tanh)
    for root, factors in ((r, p) for r in reversed(roots) for p in factorisations(r)):
        rest = factors.without(curve, below=calls(special, aten.exp))
        if rest and not rest.below and close(rest.coefficient, 0.5 if half else 1):
            for index, gate in enumerate(rest.above):
                if fields := _activation(special, widened(gate)):
                    yield root, gate, rest.above[:index] + rest.above[index + 1 :], fields


def _match_gate(special: Node) -> Match | None:
    if (curve := _curve(special)) is None:
        return None
    chain = follow_single_user(curve, is_mul)

    def match_at(reading: Any) -> Match | None:
        root, gate, others, fields = reading
        is_shared = not others and root is chain[-1] and _feeds_a_mul(root)
        require(not is_shared, "the activation is also used elsewhere")
        return _match(root, gate, others[0], fields) if len(others) == 1 else None

    if (found := first_match(match_at, _readings(chain, special))) is None:
        _require_no_other_gate(chain[-1], special, curve)
    return found


def _require_no_other_gate(root: Node, special: Node, curve: Node) -> None:
    """A product of a tensor, a curve of that tensor and a further tensor is a near miss."""
    sources = set(map(exact, nearby_sources(first_input(special))))
    for reading in factorisations(root):
        rest = reading.without(curve, below=calls(special, aten.exp))
        factors = rest.above if rest else ()
        if len(factors) > 1 and (gates := [node for node in factors if exact(node) in sources]):
            is_known = any(_activation(special, widened(gate)) for gate in gates)
            require(is_known, "its curve is not SiLU's or GELU's, with constant coefficients")
            raise Decline("it has more factors than the activation and one tensor")


def lone_activation(special: Node) -> tuple[Node, Node, Activate] | None:
    """The result, the argument and the kind of an activation that gates nothing."""
    if not calls(special, *SPECIAL_FUNCTIONS) or (curve := _curve(special)) is None:
        return None
    for root, x, others, fields in _readings(follow_single_user(curve, is_mul), special):
        if not others and equal(shape(x), shape(root)):
            return root, x, Activate(**fields)
    return None


def _feeds_a_mul(activation: Node) -> bool:
    following = users(activation)
    return len(following) > 1 and any(calls(user, aten.mul) for user in following)


match_silu = rule("silu_mul", Stage.PATTERN, aten.sigmoid, aten.exp)(_match_gate)
match_gelu = rule("gelu_mul", Stage.PATTERN, aten.erf, aten.tanh)(_match_gate)
