"""Multi-head latent attention  ->  ntcompile::fused_attention, which reads the latent itself

    own_keys, values = split(latent @ weight.T)
    attention(q, cat([own_keys, shared_keys]), values)

Every head has the same `shared_keys`, which carry the rotation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.checks import require_no_gradients, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, dims_in, same_strides, same_values, simplest
from ntcompile.fx.layouts import Digit, Layout
from ntcompile.fx.matmuls import Matmul, as_matrix
from ntcompile.fx.nodes import argument, aten, calls, dtype, is_last_dim, shape, slice_of, value
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input, readers, skip_while, walk_while
from ntcompile.fx.sizes import equal, known, spanning_dims, static
from ntcompile.fx.views import (
    holds,
    is_cast,
    is_identity,
    is_reshape,
    is_transparent,
    is_view,
    nearby_sources,
    widened,
)
from ntcompile.ops import Attention
from ntcompile.ops.attention.fused import FusedAttention, Latent
from ntcompile.ops.attention.masking import TILE
from ntcompile.ops.base import strides_in_order
from ntcompile.patterns.attention.heads import require_head_sizes

_SCATTERED = "a key's heads do not come from that key's row of the expansion"
_MORE_THAN_A_MATMUL = "its expansion has a bias, a scale, an adapter or another such step"


class _Columns(NamedTuple):
    """Some columns of each head. `node` broadcasts to them, once its dimensions are in `order`."""

    node: Node
    order: list[int]
    sizes: list[Any]

    @property
    def strides(self) -> list[Any]:
        tensor = value(self.node)
        own = [0 if known(size == 1) else step for size, step in zip(tensor.shape, tensor.stride())]
        return [([0] * (4 - len(own)) + own)[dim] for dim in self.order]

    def view(self, edit: Editor) -> Node:
        """As `[batch, heads, tokens, size]`."""
        sizes = [self.sizes[self.order.index(dim)] for dim in range(4)]
        whole = self.node if equal(shape(self.node), sizes) else edit.expand(self.node, sizes)
        return edit.permute(whole, self.order)


def _static(*sizes: Any) -> list[int]:
    numbers: Any = list(map(static, sizes))
    require(None not in numbers, "the sizes of its heads are dynamic")
    return numbers


def _uninterleaved(node: Node) -> Node:
    """The x of `x.repeat_interleave(n, dim)`, if it has one element along `dim`. Or else `node`."""
    copies, sizes = skip_while(node, is_reshape), shape(node)
    for dim in range(len(sizes)) if calls(copies, aten.expand) else ():
        before, after = sizes[:dim], sizes[dim + 1 :]
        stacked = [*shape(copies), *shape(first_input(copies))]
        if equal(stacked, [*before, 1, sizes[dim], *after, *before, 1, 1, *after]):
            sources = walk_while(first_input(copies), is_reshape)
            return next((x for x in sources if equal(shape(x), [*before, 1, *after])), node)
    return node


def _unrepeated(node: Node) -> Node:
    """The earliest tensor that broadcasts to `node`."""

    def copies(step: Node) -> bool:
        if not calls(step, aten.repeat):
            return is_identity(step)
        pairs = zip(reversed(shape(first_input(step))), reversed(argument(step, 1)))
        return all(times == 1 or known(size == 1) for size, times in pairs)

    return skip_while(_uninterleaved(widened(node)), copies)


def _assigned(scatter: Node) -> tuple[Any, Node, Any] | None:
    """The start, the source and the width of `out[..., start:stop] = source`."""
    if not (calls(scatter, aten.slice_scatter) and calls(copy := argument(scatter, 1), aten.copy)):
        return None
    (dim, start, step), width = slice_of(scatter), shape(copy)[-1]
    start = start + shape(scatter)[-1] if known(start < 0) else start
    is_plain = is_last_dim(scatter, dim) and known(step == 1)
    return (start, argument(copy, 1), width) if is_plain else None


def _side_by_side(joined: Node) -> list[tuple[Node, Any]] | None:
    """The two tensors that `joined` is made of along its last dimension, and their widths."""
    if calls(joined, aten.cat):
        parts = first_input(joined)
        is_pair = len(parts) == 2 and is_last_dim(joined, argument(joined, 1, "dim", 0))
        return [(part, shape(part)[-1]) for part in parts] if is_pair else None
    if not ((later := _assigned(joined)) and (earlier := _assigned(first_input(joined)))):
        return None
    first, second = (earlier, later) if known(earlier[0] == 0) else (later, earlier)
    is_filled = equal([first[0], second[0], first[2] + second[2]], [0, first[2], shape(joined)[-1]])
    return [first[1:], second[1:]] if is_filled else None


def _halves(heads: Node) -> list[_Columns] | None:
    """The two tensors that lie side by side in each head."""
    source = skip_while(heads, is_identity)
    source = skip_while(first_input(source), is_identity) if is_cast(source) else source
    view = Geometry.of(source)
    joined, spanning = view.base, spanning_dims(view.shape)
    parts = _side_by_side(joined) if value(joined).ndim == 4 else None
    dims = parts and dims_in(view, Geometry.of(joined))
    if not (parts and dims and dims[-1] == 3 == spanning[-1]):
        return None
    is_local = all(value(part).device == value(heads).device for part, _ in parts)
    if not (is_local and holds(dtype(joined), dtype(heads))):
        return None
    unused = (dim for dim in range(4) if dim not in dims)
    order = [dims[spanning.index(dim)] if dim in spanning else next(unused) for dim in range(4)]
    return [_Columns(_unrepeated(part), order, [*view.shape[:3], width]) for part, width in parts]


class _Expansion(NamedTuple):
    """`matmul` gives each head `latent @ weight.T`. The weight is `[heads, size, rank]`."""

    matmul: Node
    latent: Node
    weight: Callable[[Editor], Node]


def _by_one_matrix(part: _Columns, matmul: Matmul, offset: int) -> _Expansion:
    """The heads lie side by side in a row for each key."""
    (batch, heads, keys, size), strides = part.sizes, part.strides
    width = shape(matmul.node)[-1]
    heads, size, head_step, step, width = _static(heads, size, *strides[1::2], width)
    by_key = same_strides([batch, keys], strides[::2], [keys * width, width])
    by_key &= known(matmul.rows == batch * keys)
    require(by_key and offset + (heads - 1) * head_step + (size - 1) * step < width, _SCATTERED)
    require(not (matmul.bias or matmul.is_scaled), _MORE_THAN_A_MATMUL)
    digits = tuple((Digit(*d),) if d[0] > 1 else () for d in ((heads, head_step), (size, step)))

    def weight(edit: Editor) -> Node:
        columns = Layout(as_matrix(edit, matmul.matrix), (heads, size), digits, offset)
        return edit.permute(columns.view(edit, stacked=True), (1, 2, 0))

    return _Expansion(matmul.node, matmul.x, weight)


def _broadcast(operand: Node, leading: list[Any], dim: int) -> Node | None:
    """A `bmm`'s operand with two `leading` dimensions, if it is the same along `dim`."""
    sources = walk_while(operand, is_reshape)
    stacks = (node for node in sources if equal(shape(node), leading + shape(operand)[1:]))
    return next((n for n in stacks if known(value(n).stride(dim) * (leading[dim] - 1) == 0)), None)


def _by_a_matrix_for_each_head(part: _Columns, bmm: Node, offset: int) -> _Expansion | None:
    batch, heads, keys, size = part.sizes
    latents, stack = (_broadcast(argument(bmm, i), [batch, heads], 1 - i) for i in range(2))
    if latents is None or stack is None:
        return None
    size, width = _static(size, shape(bmm)[2])
    strides = strides_in_order([batch, heads, keys, width], range(4))
    in_order = same_strides(part.sizes, part.strides, strides)
    require(in_order and known(shape(bmm)[1] == keys) and offset + size <= width, _SCATTERED)

    def weight(edit: Editor) -> Node:
        matrices = edit.permute(edit.call(aten.select.int, stack, 0, 0), (0, 2, 1))
        return edit.call(aten.slice.Tensor, matrices, 1, offset, offset + size)

    return _Expansion(bmm, skip_while(latents, lambda node: calls(node, aten.expand)), weight)


def _expansion(part: _Columns) -> _Expansion | None:
    base, *_, offset = Geometry.of(part.node)
    if matmul := Matmul.of(base):
        return _by_one_matrix(part, matmul, *_static(offset))
    is_batched = calls(base, aten.bmm.default)
    return _by_a_matrix_for_each_head(part, base, *_static(offset)) if is_batched else None


def _query_halves(edit: Editor, query: Node, first: int) -> list[Node]:
    """The query's first `first` columns, and the rest."""
    parts = _halves(query)
    if parts and known(parts[0].sizes[3] == first):
        return [edit.cast(part.view(edit), dtype(query)) for part in parts]
    return [edit.call(aten.slice.Tensor, query, 3, *ends) for ends in ((0, first), (first, None))]


def _passes_on(node: Node) -> bool:
    joins = calls(node, aten.cat, aten.copy, aten.slice_scatter)
    return joins or is_view(node) or is_transparent(node)


@rule("latent_attention", Stage.PATTERN, Attention)
def match(node: Node) -> Match | None:
    call = call_at(node)
    batch, heads, queries, head_size = shape(call.query)
    keys = shape(call.key)[2]
    # With as many queries as keys, nothing is cached.
    if known(queries >= TILE) or known(queries >= keys) or not (parts := _halves(call.key)):
        return None
    own_first = known(parts[1].strides[1] == 0)
    own, shared = parts if own_first else parts[::-1]
    if not (known(own.sizes[1] == heads) and known(shared.strides[1] == 0)):
        return None
    values = _Columns(_unrepeated(call.value), [0, 1, 2, 3], shape(call.value))
    of_keys, of_values = _expansion(own), _expansion(values)
    if not (of_keys and of_values):
        sources = ({*nearby_sources(Geometry.of(part.node).base)} for part in (own, values))
        require(not any(map(Matmul.of, set.intersection(*sources))), _MORE_THAN_A_MATMUL)
        return None
    require_no_gradients(node)
    require(not call.dropout, "its attention has dropout")
    latent, other = of_keys.latent, of_values.latent
    rank, first_size, head_size = _static(shape(latent)[-1], parts[0].sizes[3], head_size)
    is_one = same_values(*(skip_while(x, is_reshape) for x in (latent, other)))
    require(is_one and known(shape(other)[-1] == rank), "it expands two different latents")
    require(known(value(latent).numel() == batch * keys * rank), "its latent is broadcast")
    require_head_sizes(rank)
    require_supported(call.query, latent, shared.node)
    for matmul in (of_keys.matmul, of_values.matmul):
        is_alike = dtype(latent) == dtype(matmul) == dtype(call.query)
        require(is_alike, "its expansion has another dtype than its query")
        is_private = all(end is node for end in readers(matmul, _passes_on))
        require(is_private, "the expanded latent is also used elsewhere")

    def rewrite(edit: Editor) -> None:
        halves = _query_halves(edit, call.query, first_size)
        own_query, shared_query = halves if own_first else halves[::-1]
        one_head = simplest(edit.call(aten.slice.Tensor, shared.view(edit), 1, 0, 1))
        changes = {
            "query": shared_query,
            "key": edit.cast(one_head, dtype(call.query)),
            "value": edit.reshape(latent, [batch, 1, keys, rank]),
            "scale": head_size**-0.5 if call.scale is None else call.scale,
            "latent": Latent(own_query, of_keys.weight(edit), of_values.weight(edit)),
        }
        edit.replace_call(node, FusedAttention(**vars(call) | changes))

    return Match(root=node, rewrite=rewrite)
