"""RMSNorm and LayerNorm  ->  ntcompile::norm

    x * rsqrt(mean(x ** 2) + eps) * (weight + offset)
    (x - mean(x)) * rsqrt(var(x) + eps) * (weight + offset) + bias

A rule starts at the root, and takes the longest chain of factors after it that is a norm.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from ntcompile.fx.algebra import (
    close,
    either_order,
    factorisations,
    is_mul,
    is_polynomial,
    scaled,
    shifted,
    terms,
)
from ntcompile.fx.checks import (
    require_no_gradients,
    require_private,
    require_same_precision,
    require_supported,
)
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import memory_order, same_values
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduces_rows,
    shape,
    tensor_pairs,
    value,
)
from ntcompile.fx.rule import Decline, Match, Stage, first_match, require, rule
from ntcompile.fx.scalars import SETTING, as_sympy, constant
from ntcompile.fx.search import first_input, follow_single_user, users
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.fx.views import (
    flat,
    is_conversion,
    is_reshape,
    is_transparent,
    nearby_sources,
    uncast,
    widened,
    with_rounding,
)
from ntcompile.ops import Norm, Normalize
from ntcompile.ops.norm import MAX_WHOLE_ROW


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
    require(reduces_rows(reduction), "the mean square is not over the last dimension alone")
    count = 1 if calls(reduction, aten.mean) else as_sympy(sizes[-1])
    share = sympy.simplify(factor * count)
    require(share.is_number, "the squares are not averaged at every length of a row")
    require(close(share, 1), "the squares are not averaged")
    return x


def split_eps(total: Node) -> tuple[Node, float | Node] | None:
    """The x and the eps of `mean(x ** 2, -1) + eps`. The eps may be a tensor of one element."""
    readings: list[tuple[Any, Any]] = [shifted(total)]
    if calls(inner := uncast(total), aten.add) and readings[0][0] is total:
        readings += [
            (rest, eps) for rest, eps in tensor_pairs(inner) if known(value(eps).numel() == 1)
        ]
    return next(((x, eps) for rest, eps in readings if (x := mean_square(rest))), None)


_VARIANCES = (aten.var, aten.var_mean)


def _reduction(node: Any) -> tuple[Any, int]:
    """The operator behind a column of statistics, and which of its results that is."""
    node = flat(node)
    return (first_input(node), argument(node, 1)) if calls(node, operator.getitem) else (node, 0)


def uncentred(node: Any) -> Node | None:
    """The x of `x - mean(x, -1)`."""
    pair = terms(node) if isinstance(node, Node) else []
    if [sign for sign, _ in pair] != [1, -1] or not all(is_tensor(term) for _, term in pair):
        return None
    (_, x), (_, column) = pair
    mean, index = _reduction(column)
    if not (calls(mean, aten.mean) or (calls(mean, aten.var_mean) and index == 1)):
        return None
    is_of_rows = reduces_rows(mean) and equal(shape(column), [*shape(x)[:-1], 1])
    return widened(x) if is_of_rows and same_values(first_input(mean), x) else None


def _variance_of(node: Any) -> Node | None:
    variance, index = _reduction(node)
    if calls(variance, *_VARIANCES) and index == 0:
        require(reduces_rows(variance), "it is not over the last dimension alone")
        correction = variance.kwargs.get("correction")
        require(correction not in (None, 1), "its variance is the unbiased one")
        require(correction == 0, f"its variance has a correction of {correction}")
        return widened(first_input(variance))
    try:
        return uncentred(mean_square(node))
    except Decline:  # The rule for RMSNorm gives that reason.
        return None


def _on_device_of(edit: Editor, x: Node, number: Node) -> Node:
    """Inductor passes a Python float to its own kernel, where a copy would end a CUDA graph."""
    one = edit.full([1], 1.0, torch.float32, beside=x)
    return edit.call(aten.mul.Tensor, one, edit.cast(edit.reshape(number, []), torch.float32))


def is_weight(node: Node, x: Node) -> bool:
    *leading, width = shape(node) or [None]
    is_as_wide = width is not None and known(width == shape(x)[-1])
    return is_as_wide and len(leading) < value(x).ndim and not spanning_dims(leading)


def _with_bias(scaled: Node, x: Node) -> tuple[Node, Node | None]:
    *_, last = follow_single_user(scaled, is_conversion)
    for total in users(last) if len(users(last)) == 1 else ():
        for result, bias in either_order(total, aten.add):
            if result is last and is_tensor(bias) and is_weight(bias, x):
                return with_rounding(total), widened(bias)
    return scaled, None


class _Statistic(NamedTuple):
    """The mean square of the rows of `x`, or if they are `centred` their variance."""

    x: Node
    eps: float | Node
    centred: bool

    def is_rows(self, node: Node) -> bool:
        if self.centred:
            return same_values(uncentred(node), self.x)
        return uncast(node) is self.x or same_values(node, self.x)

    def weight_in(self, scaled: Node, column: Node, divides: bool) -> tuple[Any, float] | None:
        """The weight and the offset, if `scaled` is the rows times those and their factors."""
        for factors in factorisations(scaled):
            rest = factors.without(column, below=divides)
            if not rest or rest.below or len(rest.above) > 2 or not close(rest.coefficient, 1):
                continue
            for rows, *others in itertools.permutations(rest.above) if rest.above else ():
                weight, offset = shifted(others[0]) if others else (None, 0.0)
                if self.is_rows(rows) and (weight is None or is_weight(weight, self.x)):
                    return weight and widened(weight), offset
        return None

    def match_at(self, column: Node, divides: bool, scaled: Node) -> Match | None:
        x, eps, centred = self
        if (weighting := self.weight_in(scaled, column, divides)) is None:
            return None
        weight, offset = weighting
        root, bias = _with_bias(scaled, x) if centred else (scaled, None)
        if not equal(shape(root), shape(x)):
            return None

        def rewrite(edit: Editor) -> None:
            rows = [node and edit.reshape(node, [edit.size(node, -1)]) for node in (weight, bias)]
            norm = Norm(
                eps=0.0 if isinstance(eps, Node) else eps,
                dynamic_eps=_on_device_of(edit, x, eps) if isinstance(eps, Node) else None,
                weight=rows[0],
                offset=offset,
                bias=rows[1],
                centred=centred,
                dtype=dtype(root),
            )
            edit.replace(root, *edit.op(Normalize(x=x, norm=norm, order=memory_order(value(root)))))

        found = Match(root=root, inputs=[x, weight, bias], rewrite=rewrite)
        require_supported(root, *found.inputs)
        # A setting stays inside the match, which has it made a constant.
        if isinstance(eps, Node) and SETTING not in uncast(eps).meta:
            found.inputs = [x, weight, bias, eps]
        require_same_precision(found)
        if centred:
            statistics = [n for n in found.interior() if calls(n, aten.mean, operator.getitem)]
            require_private(statistics, {*found.interior(), root}, "its mean or its variance is")
        return found

    def match(self, root: Node) -> Match:
        shapes = follow_single_user(root, is_transparent)
        column = next((n for n in shapes if equal(shape(n), [*shape(self.x)[:-1], 1])), None)
        name = "variance" if self.centred else "mean square"
        column = require(column, f"the {name} does not line up with the rows")
        chain = follow_single_user(column, is_mul)
        match_at = functools.partial(self.match_at, column, exponent(root) == 0.5)
        if found := first_match(match_at, reversed(chain[1:])):
            return found
        raise _why_no_norm(chain, self.is_rows)


def _require_only_an_eps(total: Node, statistic: Callable[[Node], Any], name: str) -> None:
    """`total` is not the statistic plus an eps. It is a near miss if it is made from one."""
    _, *sources = nearby_sources(total, lambda n: known(value(n).numel() <= value(total).numel()))
    require(not any(map(statistic, sources)), f"its {name} is changed by more than one added eps")


def _why_no_norm(chain: list[Node], is_rows: Callable[[Node], bool]) -> Decline:
    """`chain` is a norm's root and the products that follow it, none of which is the norm."""
    following = users(chain[-1])
    factors = (factor for reading in factorisations(chain[-1]) for factor in reading.above)
    if any(map(is_rows, factors)):
        return Decline("its rows are also scaled by a number, or by more than one row of weights")
    if equal(shape(chain[-1]), shape(chain[0])):
        if len(following) > 1:
            return Decline("its factor is also used elsewhere")
        if any(calls(user, aten.add, aten.clamp_min) for user in following):
            return Decline("its eps is outside the root, so another tensor scales the rows")
        return Decline("its factor does not scale the rows directly")
    return Decline("its factor scales another tensor")


def _is_root(node: Node) -> bool:
    return exponent(node) in (0.5, -0.5) and isinstance(first_input(node), Node)


@rule("rms_norm", Stage.PATTERN, aten.rsqrt, aten.sqrt, aten.pow)
def match_rms_norm(root: Node) -> Match | None:
    if not _is_root(root):
        return None
    if (split := split_eps(first_input(root))) is None:
        _require_only_an_eps(first_input(root), mean_square, "mean square")
        return None
    return _Statistic(*split, centred=False).match(root)


@rule("layer_norm", Stage.PATTERN, aten.rsqrt, aten.sqrt, aten.pow)
def match_layer_norm(root: Node) -> Match | None:
    if not _is_root(root):
        return None
    variance, eps = shifted(total := uncast(first_input(root)))
    if variance is total and calls(total, aten.add):
        sides = filter(is_tensor, operands(total))
        require(not any(map(_variance_of, sides)), "its eps is no constant")
    if (x := _variance_of(variance)) is None:
        _require_only_an_eps(total, _variance_of, "variance")
    if x is None or not shape(x):
        return None
    require_no_gradients(root)
    require(not known(shape(x)[-1] > MAX_WHOLE_ROW), f"its rows are longer than {MAX_WHOLE_ROW}")
    found = _Statistic(x, eps, centred=True).match(root)
    # Without a bias, a mean square is an RMSNorm, whose centring a fusion takes in.
    return found if found.inputs[2] or calls(_reduction(variance)[0], *_VARIANCES) else None
