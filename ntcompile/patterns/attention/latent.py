"""Multi-head latent attention  ->  ntcompile::fused_attention, which reads the latent itself

    own_keys, values = split(latent @ weight.T)
    attention(q, cat([own_keys, shared_keys]), values)

Every head has the same `shared_keys`, which carry the rotation.
"""

from __future__ import annotations

from dataclasses import replace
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
from ntcompile.fx.search import first_input, readers, skip_while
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
from ntcompile.patterns.attention.heads import require_head_sizes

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


def _unrepeated(node: Node) -> Node:
    def copies(step: Node) -> bool:
        if not calls(step, aten.repeat):
            return is_identity(step)
        pairs = zip(reversed(shape(first_input(step))), reversed(argument(step, 1)))
        return all(times == 1 or known(size == 1) for size, times in pairs)

    return skip_while(widened(node), copies)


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
    if not (
        parts and dims and dims[-1] == 3 == spanning[-1] and holds(dtype(joined), dtype(heads))
    ):
        return None
    unused = (dim for dim in range(4) if dim not in dims)
    order = [dims[spanning.index(dim)] if dim in spanning else next(unused) for dim in range(4)]
    return [_Columns(_unrepeated(part), order, [*view.shape[:3], width]) for part, width in parts]


class _Expansion(NamedTuple):
    """Each head's columns of a matmul that has a row for each key."""

    matmul: Matmul
    columns: Layout

    @classmethod
    def of(cls, part: _Columns) -> _Expansion | None:
        geometry = Geometry.of(part.node)
        if (matmul := Matmul.of(geometry.base)) is None:
            return None
        (batch, heads, keys, size), strides = part.sizes, part.strides
        width = shape(matmul.node)[-1]
        numbers: Any = [static(n) for n in (heads, size, *strides[1::2], geometry.offset, width)]
        require(None not in numbers, "the sizes of its heads are dynamic")
        heads, size, head_step, step, offset, width = numbers
        by_key = same_strides([batch, keys], strides[::2], [keys * width, width])
        by_key &= known(matmul.rows == batch * keys)
        last = offset + (heads - 1) * head_step + (size - 1) * step
        require(by_key and last < width, "a key's heads are not one row of the expansion")
        require(not (matmul.bias or matmul.is_scaled), _MORE_THAN_A_MATMUL)
        digits = ((Digit(*d),) if d[0] > 1 else () for d in ((heads, head_step), (size, step)))
        return cls(matmul, Layout(None, (heads, size), tuple(digits), offset))

    def weight(self, edit: Editor) -> Node:
        """As `[heads, size, rank]`."""
        columns = replace(self.columns, base=as_matrix(edit, self.matmul.matrix))
        return edit.permute(columns.view(edit, stacked=True), (1, 2, 0))


def _query_halves(edit: Editor, query: Node, first: int) -> list[Node]:
    """The query's first `first` columns, and the rest."""
    parts = _halves(query)
    if parts and known(parts[0].sizes[3] == first):
        return [edit.cast(part.view(edit), dtype(query)) for part in parts]
    return edit.items(
        edit.call(aten.split_with_sizes.default, query, [first, shape(query)[3] - first], 3)
    )


def _passes_on(node: Node) -> bool:
    joins = calls(node, aten.cat, aten.copy, aten.slice_scatter)
    return joins or is_view(node) or is_transparent(node)


def _require_no_other_expansion(parts: list[_Columns], values: Node) -> None:
    """Keys and values that are made of one matmul in any other way are a near miss."""
    tensors = values, *(part.node for part in parts)
    sources = ({*nearby_sources(Geometry.of(node).base)} for node in tensors)
    matmuls = set(filter(Matmul.of, next(sources)))
    require(not any(matmuls & found for found in sources), _MORE_THAN_A_MATMUL)


@rule("latent_attention", Stage.PATTERN, Attention)
def match(node: Node) -> Match | None:
    call = call_at(node)
    batch, heads, queries, head_size = shape(call.query)
    keys = shape(call.key)[2]
    # With as many queries as keys, nothing is cached.
    if known(queries >= TILE) or known(queries >= keys) or not (parts := _halves(call.key)):
        return None
    own_first = Matmul.of(Geometry.of(parts[0].node).base) is not None
    own, shared = parts if own_first else parts[::-1]
    values = _Columns(_unrepeated(call.value), [0, 1, 2, 3], shape(call.value))
    if not (equal(own.sizes[1:2], [heads]) and any(known(p.strides[1] == 0) for p in parts)):
        return None
    of_keys, of_values = _Expansion.of(own), _Expansion.of(values)
    if not (of_keys and of_values):
        _require_no_other_expansion(parts, call.value)
        return None
    matmuls = of_keys.matmul, of_values.matmul
    latent, other = (skip_while(matmul.x, is_reshape) for matmul in matmuls)
    require_no_gradients(node)
    require(not call.dropout, "its attention has dropout")
    require(known(shared.strides[1] == 0), "the heads do not share the rest of their keys")
    is_one = same_values(latent, other) and equal(*(shape(m.x)[-1:] for m in matmuls))
    require(is_one, "its keys and its values expand different latents")
    require(static(head_size), "the sizes of its heads are dynamic")
    rank = shape(of_keys.matmul.x)[-1]
    require_head_sizes(rank)
    require_supported(call.query, latent, shared.node, *(matmul.matrix for matmul in matmuls))
    for matmul in matmuls:
        is_alike = dtype(matmul.x) == dtype(matmul.node) == dtype(call.query)
        require(is_alike, "its expansion has another dtype than its query")
        ends = readers(matmul.node, _passes_on)
        require(all(end is node for end in ends), "the expanded latent is also used elsewhere")

    def rewrite(edit: Editor) -> None:
        halves = _query_halves(edit, call.query, static(parts[0].sizes[3]) or 0)
        own_query, shared_query = halves if own_first else halves[::-1]
        one_head = simplest(edit.call(aten.slice.Tensor, shared.view(edit), 1, 0, 1))
        changes = {
            "query": shared_query,
            "key": edit.cast(one_head, dtype(call.query)),
            "value": edit.reshape(of_keys.matmul.x, [batch, 1, keys, rank]),
            "scale": int(head_size) ** -0.5 if call.scale is None else call.scale,
            "latent": Latent(own_query, of_keys.weight(edit), of_values.weight(edit)),
        }
        edit.replace_call(node, FusedAttention(**vars(call) | changes))

    return Match(root=node, rewrite=rewrite)
