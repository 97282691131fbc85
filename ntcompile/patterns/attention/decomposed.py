"""softmax(mask(softcap(q @ k.T * scale))) @ v, spelled out  ->  ntcompile::attention

A call of `scaled_dot_product_attention` needs no rule: `preserve_sdpa.py` keeps it whole.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import sympy
import torch
from torch.fx import Node

from ntcompile.fx.algebra import close, scaled
from ntcompile.fx.checks import require_private, require_same_precision, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, dims_in
from ntcompile.fx.nodes import (
    aten,
    calls,
    dtype,
    is_backward,
    is_size,
    is_tensor,
    shape,
    slice_of,
    value,
)
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.search import (
    descendants,
    downstream,
    first_input,
    follow_single_user,
    skip_while,
    users,
)
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.fx.views import (
    exact,
    flat,
    holds,
    is_cast,
    is_elementwise,
    is_transparent,
    nearby_sources,
    uncast,
    view_root,
    widened,
)
from ntcompile.ops import Attention
from ntcompile.patterns.attention.backward import (
    Softmax,
    is_differentiable,
    read_gradients,
    replace_gradients,
)
from ntcompile.patterns.attention.dropout import (
    Dropout,
    draw_instead,
    read_dropout,
    why_not_to_draw,
)
from ntcompile.patterns.attention.heads import require_head_sizes
from ntcompile.patterns.attention.masks import build_mask, require_one_mask
from ntcompile.patterns.attention.preserve_sdpa import was_declined
from ntcompile.patterns.attention.scores import (
    Scores,
    is_softmax,
    made_safe,
    read_logits,
    softmax_input,
    with_factors,
)

# The steps from a softmax's exponent to the second matmul, with room for casts and views.
_NEARBY = 8


def _split_sinks(x: Node) -> tuple[Node, Node | None]:
    """The scores and the sinks of `cat([scores, sinks], -1)`."""
    if calls(x, aten.cat) and len(first_input(x)) == 2:
        scores, sinks = first_input(x)
        if equal(shape(sinks), [*shape(x)[:-1], 1]) and known(shape(x)[-1] > 1):
            return scores, widened(sinks)
    return x, None


def _last_use(weights: Node, keys: Any, has_sinks: bool) -> Node:
    """The weights, after the casts and the views that lead to their matmul with the values."""

    def drops_sinks(node: Node) -> bool:
        is_first_part = calls(node, aten.slice) and equal(slice_of(node)[1:], [0, 1])
        return is_first_part and equal(shape(node), [*shape(weights)[:-1], keys])

    def passes_on(node: Node) -> bool:
        return (
            is_transparent(node) or calls(node, aten.permute) or (has_sinks and drops_sinks(node))
        )

    return follow_single_user(weights, passes_on)[-1]


def _is_dropout(node: Node) -> bool:
    def is_random(node: Node) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())

    def is_test(node: Node) -> bool:
        return is_cast(node) or calls(node, aten.gt, aten.ge, aten.lt, aten.le)

    factors = node.all_input_nodes if calls(node, aten.mul) else [node]
    return any(is_random(skip_while(factor, is_test)) for factor in factors)


def _second_matmul(weights: Node, scores: Scores | None, keys: Any) -> Node | None:
    """A softmax beside a batched matmul is a near miss. Beside a plain one, it may be a router."""
    following = users(weights)
    matmul = next(
        (u for u in following if calls(u, aten.bmm, aten.mm) and first_input(u) is weights), None
    )
    if scores is None:
        require(not calls(matmul, aten.bmm), "its scores are more than scaled, capped and masked")
        return None
    if matmul is not None and known(shape(weights)[-1] == keys):
        return matmul
    if not calls(scores.matmul, aten.mm):
        if len(following) == 1:
            require(not _is_dropout(following[0]), "its dropout is not the plain one")
            is_on_the_right = matmul is None and calls(following[0], aten.bmm)
            require(not is_on_the_right, "the attention weights are their matmul's right operand")
        only_returned = all(user.op == "output" for user in following)
        require(only_returned, "the attention weights are changed or used elsewhere")
    return None


def _row_order(matmul: Node) -> tuple[list[Any], list[int]] | None:
    """The shape and the new order of the weights' rows, where einsum shuffles them."""
    shuffled = skip_while(first_input(matmul), is_transparent)
    if not calls(shuffled, aten.permute):
        return None
    in_order = skip_while(
        shuffled, lambda node: calls(node, aten.permute, aten.unsqueeze, aten.squeeze)
    )
    spanning = spanning_dims(shape(in_order))
    sizes = [shape(in_order)[dim] for dim in spanning]
    dims = dims_in(Geometry.of(shuffled), Geometry.of(in_order)) or []
    order = [spanning.index(dim) for dim in dims]
    unmoved = list(itertools.takewhile(lambda dim: order[dim] == dim, range(len(order))))
    stacks, keys = math.prod(shape(matmul)[:-2]), shape(first_input(matmul))[-1]
    keeps_stacks = any(known(math.prod(sizes[:n]) == stacks) for n in range(len(unmoved) + 1))
    keeps_keys = order[-1:] == [len(sizes) - 1] and known(sizes[-1] == keys)
    once = not calls(flat(in_order), aten.permute)
    require(keeps_stacks and keeps_keys and once, "the attention weights are transposed")
    return sizes[:-1], order


def _head_shape(scores: Scores, keys: Any) -> list[Any]:
    """The scores' shape where it says most about batches and heads."""
    candidates = sorted(scores.masked_shapes or scores.shapes, key=len, reverse=True)
    sizes = next((s for s in candidates if len(s) > 1 and known(s[-1] == keys)), [])
    aligned = sizes and all(equal(s[-2:], sizes[-2:]) for s in scores.masked_shapes)
    require(aligned, "the scores are masked in another shape")
    *leading, queries, _ = sizes
    batch = leading.pop(0) if len(leading) > 1 else 1
    return [batch, math.prod(leading), queries, keys]


def _operand(node: Node, keeps_factor: bool) -> tuple[Any, Node]:
    """A matmul's operand, as a scalar times the earliest tensor with its elements in order."""
    factor, inner = scaled(exact(node))
    if keeps_factor or not known(value(inner).numel() == value(node).numel()):
        return sympy.S.One, exact(node)
    return factor, exact(inner)


def _scale(factor: Any, head_size: Any) -> float | None:
    if factor.is_number:
        require(factor.is_real, "the scale is not finite")
        return float(factor)
    is_default = close(sympy.simplify(sympy.nsimplify(factor) ** 2 * as_sympy(head_size)), 1)
    require(is_default and not factor.could_extract_minus_sign(), "the scale is dynamic")
    return None


def _sink_for_each_head(sinks: Node, heads: Any) -> Node:
    strides = Geometry.of(sinks).strides
    shared = len(strides) == 4 and all(
        known(strides[dim] == 0) or known(shape(sinks)[dim] == 1) for dim in (0, 2)
    )
    require(shared and known(shape(sinks)[1] == heads), "the sinks are not one for each head")
    return sinks


@rule("attention", Stage.PATTERN, aten.div)
def match(weights: Node) -> Match | None:
    if not (softmax := softmax_input(weights)) or not shape(weights) or was_declined(weights):
        return None
    logits, sinks = _split_sinks(softmax[0])
    scores = read_logits(logits)
    safe_weights = made_safe(weights, softmax[0])
    weights = safe_weights or weights
    keys = shape(scores.matmul if scores else logits)[-1]
    last = _last_use(weights, keys, sinks is not None)
    is_in_order = skip_while(last, lambda n: is_transparent(n) or calls(n, aten.slice)) is weights
    if dropout := read_dropout(last) if is_in_order else None:
        last = _last_use(dropout.result, keys, has_sinks=False)
    root = _second_matmul(last, scores, keys)
    if root is None or scores is None:
        return None
    over_keys = softmax[1] == [value(logits).ndim - 1] and known(shape(logits)[-1] == keys)
    require(over_keys, "the softmax is not over the keys")
    require(scores.obstacle is None, scores.obstacle or "")

    batch, heads, queries, _ = _head_shape(scores, keys)
    left, right, values = (*scores.matmul.args[-2:], root.args[1])
    assert isinstance(left, Node) and isinstance(right, Node) and isinstance(values, Node)
    *stacks, rows, head_size = shape(left)
    require(not known(queries == 0), "a tensor is empty")
    require(not known(rows < queries), "its scores are broadcast over the queries")
    group = rows // queries
    kv_heads = heads // group
    regular = known(group * queries == rows) and known(batch * kv_heads == math.prod(stacks))
    require(regular and equal(shape(root)[:-1], shape(left)[:-1]), "its heads are grouped unevenly")
    shuffle = _row_order(root)
    plain = known(group == 1) and not shuffle and is_differentiable(scores)
    gradients = (
        read_gradients(scores, Softmax(weights, bool(sinks), dropout), root) if plain else None
    )
    if dropout:
        require(not (reason := why_not_to_draw(dropout.rate)), reason or "")
        require(equal(shape(dropout.kept)[-2:], [queries, keys]), "its dropout is in another shape")
    # The backward wants the gradients of the operands as they are.
    (query_factor, query), (key_factor, key) = (_operand(n, bool(gradients)) for n in (left, right))
    require_supported(root, query, key, values)
    origins = map(view_root, (query, key))
    require(all(holds(dtype(root), dtype(n)) for n in origins), "q and k are wider than v")
    require_head_sizes(head_size, shape(root)[-1], is_training=bool(gradients or dropout))
    scale = _scale(scores.scale * query_factor * key_factor, head_size)
    if scores.factors:
        # The query takes them, so it must have the scores' precision, and float32's range.
        fits = dtype(scores.matmul) == dtype(root) != torch.float16
        require(fits, f"its scale is not a constant, and its values are {dtype(root)}")
    require_one_mask(scores.masks, value(root))
    if sinks is not None:
        require_supported(root, _sink_for_each_head(sinks, heads))

    def rewrite(edit: Editor) -> None:
        key_rows = edit.permute(edit.reshape(key, [batch, kv_heads, head_size, keys]), (0, 1, 3, 2))
        query_rows = edit.cast(edit.reshape(query, [batch, heads, queries, head_size]), dtype(root))
        call = Attention(
            query=with_factors(edit, query_rows, scores.factors),
            key=edit.cast(widened(key_rows), dtype(root)),
            value=edit.reshape(values, [batch, kv_heads, keys, shape(root)[-1]]),
            # A 16-bit result hides the mask's rounding, and a sink would not shift with it.
            **build_mask(edit, scores, centres=dtype(root) == torch.float32 and sinks is None),
            **(_noise(edit, dropout, batch, heads) if dropout else {}),
            scale=scale,
            softcap=scores.softcap,
            sinks=sinks and _select_heads(edit, sinks),
            empty_is_nan=safe_weights is None,
            keep_statistics=bool(gradients),
            order=[0, 1, 2, 3],
        )
        output, *_ = results = edit.op(call)
        if gradients:
            replace_gradients(edit, gradients, call, results, scores)
        if shuffle:
            output = edit.permute(edit.reshape(output, [*shuffle[0], shape(root)[-1]]), shuffle[1])
        edit.replace(root, output)

    inputs = [query, key, values, sinks, *(part[0] for part in (*scores.masks, *scores.factors))]
    found = Match(root=root, inputs=inputs, rewrite=rewrite)
    if gradients:
        found.inputs = [*inputs, gradients.output_grad]
        found.gradients = list(gradients.matmuls.values())
    _require_private_weights(found, scores)
    if dropout:
        _require_a_private_mask(found, dropout.kept)
    require_same_precision(found)
    return found


def _require_private_weights(found: Match, scores: Scores) -> None:
    interior = found.interior()
    from_scores, within = descendants([scores.matmul], interior), {*interior, found.root}
    require_private(from_scores, within, "the scores or the attention weights are")
    saved = (user for node in from_scores for user in node.users if user not in within)
    needed = any(user not in found.gradients and is_tensor(user) for user in saved)
    require(not needed, "the backward needs its weights for a gradient that the kernel lacks")


def _require_a_private_mask(found: Match, kept: Node) -> None:
    interior = found.interior()
    within = {*interior, found.root, *found.gradients}
    used = (user for node in descendants([kept], interior) for user in node.users)
    is_private = all(user in within or is_size(user) for user in used)
    require(is_private, "its dropout mask is also used elsewhere")


def _noise(edit: Editor, dropout: Dropout, batch: Any, heads: Any) -> dict[str, Any]:
    query_noise, key_noise = (
        edit.reshape(words, [batch, heads, shape(words)[-1]])
        for words in draw_instead(edit, dropout.draws)
    )
    return {"dropout": dropout.rate, "query_noise": query_noise, "key_noise": key_noise}


def _select_heads(edit: Editor, sinks: Node) -> Node:
    for dim in (3, 2, 0):
        sinks = edit.call(aten.select.int, sinks, dim, 0)
    return sinks


@rule("attention", Stage.PATTERN, aten.sum)
def decline_other_softmaxes(total: Node) -> None:
    """Exponentials of scores that are summed, and that reach a second matmul in another way."""
    if not calls(powers := uncast(first_input(total)), aten.exp):
        return
    logits = uncast(first_input(powers))
    following = [n for n in downstream(logits, is_elementwise, _NEARBY) if not is_backward(n)]
    is_read = any(map(is_softmax, following))
    is_between = all(
        any(calls(node, aten.bmm, aten.baddbmm) for node in nodes)
        for nodes in (nearby_sources(logits), following)
    )
    require(is_read or not is_between, "its weights are not `exp(x) / exp(x).sum()`")
