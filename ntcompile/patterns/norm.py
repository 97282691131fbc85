"""x * rsqrt(mean(x ** 2) + eps) * (weight + offset)  ->  ntcompile::rms_norm"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node

from ntcompile.fx.algebra import close, factorisations, is_mul, is_polynomial, scaled, shifted
from ntcompile.fx.checks import require_same_precision, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import memory_order, same_values
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduced_dims,
    shape,
    value,
)
from ntcompile.fx.rule import Decline, Match, Rule, Stage, require
from ntcompile.fx.scalars import SETTING, as_sympy, constant
from ntcompile.fx.search import first_input, follow_single_user, users
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import is_reshape, is_transparent, nearby_sources, uncast, widened
from ntcompile.ops import RmsNorm, RmsNormDynamicEps


def exponent(node: Node) -> float | None:
    if calls(node, aten.pow):
        return constant(argument(node, 1))
    return -0.5 if calls(node, aten.rsqrt) else 0.5


def _squared(node: Node) -> Node | None:
    node = uncast(node)
    require(not calls(node, aten.pow) or exponent(node) is not None, "its exponent is no constant")
    if calls(node, aten.pow, aten.mul) and isinstance(first_input(node), Node):
        x = widened(first_input(node))
        return x if is_polynomial(node, x, {2: 1.0}) else None
    return None


def mean_square(node: Any) -> Node | None:
    """The x of `mean(x ** 2, -1)`."""
    factor, reduced = scaled(node)
    reduction = uncast(reduced)
    while is_reshape(reduction):
        reduction = uncast(first_input(reduction))
    if not calls(reduction, aten.mean, aten.sum) or (x := _squared(first_input(reduction))) is None:
        return None
    if not (sizes := shape(x)):
        return None
    require(
        reduced_dims(reduction) == [len(sizes) - 1],
        "the mean square is not over the last dimension alone",
    )
    count = 1 if calls(reduction, aten.mean) else as_sympy(sizes[-1])
    share = sympy.simplify(factor * count)
    require(share.is_number, "the squares are not averaged at every length of a row")
    require(close(share, 1), "the squares are not averaged")
    return x


def split_eps(total: Node) -> tuple[Node, float | Node] | None:
    """The x and the eps of `mean(x ** 2, -1) + eps`. The eps may be a tensor of one element."""
    readings: list[tuple[Any, Any]] = [shifted(total)]
    if calls(inner := uncast(total), aten.add) and readings[0][0] is total:
        sides = itertools.permutations(filter(is_tensor, operands(inner)), 2)
        readings += [(rest, eps) for rest, eps in sides if known(value(eps).numel() == 1)]
    return next(((x, eps) for rest, eps in readings if (x := mean_square(rest))), None)


def _on_device_of(edit: Editor, x: Node, number: Node) -> Node:
    """Inductor passes a Python float to its own kernel, where a copy would end a CUDA graph."""
    one = edit.full([1], 1.0, torch.float32, beside=x)
    return edit.call(aten.mul.Tensor, one, edit.cast(edit.reshape(number, []), torch.float32))


def is_weight(node: Node, x: Node) -> bool:
    *leading, width = shape(node) or [None]
    spans = width is not None and known(width == shape(x)[-1])
    return spans and len(leading) < value(x).ndim and all(known(size == 1) for size in leading)


def _match_at(root: Node, x: Node, factor: Node, divides: bool, eps: float | Node) -> Match | None:
    for product in factorisations(root):
        rest = product.without(factor, below=divides)
        rest = rest and rest.without(x)
        if not rest or rest.below or len(rest.above) > 1 or not close(rest.coefficient, 1):
            continue
        weight, offset = shifted(rest.above[0]) if rest.above else (None, 0.0)
        weight = weight and widened(weight)
        if equal(shape(root), shape(x)) and (weight is None or is_weight(weight, x)):
            break
    else:
        return None

    def rewrite(edit: Editor) -> None:
        call = RmsNorm(
            x=x,
            weight=weight and edit.reshape(weight, [edit.size(weight, -1)]),
            eps=0.0 if isinstance(eps, Node) else eps,
            offset=offset,
            dtype=dtype(root),
            order=memory_order(value(root)),
        )
        if isinstance(eps, Node):
            call = RmsNormDynamicEps(**call.arguments(), dynamic_eps=_on_device_of(edit, x, eps))
        edit.replace(root, *edit.op(call))

    found = Match(root=root, inputs=[x, weight], rewrite=rewrite)
    require_supported(root, *found.inputs)
    # A setting stays inside the match, which has it made a constant.
    if isinstance(eps, Node) and SETTING not in uncast(eps).meta:
        found.inputs = [x, weight, eps]
    require_same_precision(found)
    return found


def require_only_an_eps(total: Node, statistic: Callable[[Node], Any], name: str) -> None:
    """`total` is not the statistic plus an eps. It is a near miss if it is made from one."""
    _, *sources = nearby_sources(total, lambda n: known(value(n).numel() <= value(total).numel()))
    require(not any(map(statistic, sources)), f"its {name} is changed by more than one added eps")


def why_no_norm(chain: list[Node], is_rows: Callable[[Node], bool]) -> Decline:
    """`chain` is a norm's root and the products that follow it, none of which is the norm."""
    following = users(chain[-1])
    factors = (factor for product in factorisations(chain[-1]) for factor in product.above)
    if any(map(is_rows, factors)):
        return Decline("its rows are also scaled by a number, or by more than one row of weights")
    if equal(shape(chain[-1]), shape(chain[0])):
        if len(following) > 1:
            return Decline("its factor is also used elsewhere")
        if any(calls(user, aten.add, aten.clamp_min) for user in following):
            return Decline("its eps is outside the root, so another tensor scales the rows")
        return Decline("its factor does not scale the rows directly")
    return Decline("its factor scales another tensor")


def match(root_mean: Node) -> Match | None:
    if exponent(root_mean) not in (0.5, -0.5) or not isinstance(first_input(root_mean), Node):
        return None
    if (split := split_eps(first_input(root_mean))) is None:
        require_only_an_eps(first_input(root_mean), mean_square, "mean square")
        return None
    x, eps = split
    shapes = follow_single_user(root_mean, is_transparent)
    column = next((node for node in shapes if equal(shape(node), [*shape(x)[:-1], 1])), None)
    if column is None:
        raise Decline("the mean square does not line up with the rows")
    chain = follow_single_user(column, is_mul)
    reason = None
    for root in reversed(chain[1:]):  # The longest match that holds.
        try:
            if found := _match_at(root, x, column, exponent(root_mean) == 0.5, eps):
                return found
        except Decline as decline:
            reason = decline
    raise reason or why_no_norm(chain, lambda factor: same_values(factor, x))


RULES = [Rule("rms_norm", Stage.PATTERN, (aten.rsqrt, aten.sqrt, aten.pow), match)]
