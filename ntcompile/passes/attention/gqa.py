"""attention(q, repeat_heads(k), repeat_heads(v))  ->  attention(q, k, v)"""

from __future__ import annotations

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import Geometry, dims_in, simplest
from ntcompile.fx.nodes import aten, calls, dtype, shape, value
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import MAX_DEPTH, first_input
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import is_cast, is_identity
from ntcompile.ops import Attention, AttentionBackward


def _distinct_heads(edit: Editor, node: Node, steps: int = MAX_DEPTH) -> Node | None:
    """A view with each head of `node` once, if neighbouring heads are copies."""
    geometry = Geometry.of(node)
    heads, stride = geometry.shape[1], geometry.strides[1]
    if known(stride == 0) and not known(heads == 1):
        return simplest(edit.call(aten.slice.Tensor, node, 1, 0, 1))
    if steps == 0:
        return None
    if is_cast(node):
        inner = _distinct_heads(edit, first_input(node), steps - 1)
        return inner and edit.cast(inner, dtype(node))
    if is_identity(node) and (inner := _distinct_heads(edit, first_input(node), steps - 1)):
        return inner
    if not calls(geometry.base, aten.clone):
        return None

    # The copy of a broadcast. Its repeated dimension must be the inner part of the heads.
    copy, broadcast = Geometry.of(geometry.base), first_input(geometry.base)
    for dim, (group, step) in enumerate(zip(copy.shape, copy.strides)):
        repeats = known(value(broadcast).stride(dim) == 0) and not known(group == 1)
        if not (repeats and known(step == stride) and known(heads // group * group == heads)):
            continue
        sizes = [geometry.shape[0], heads // group, *geometry.shape[2:]]
        strides = [geometry.strides[0], stride * group, *geometry.strides[2:]]
        once = copy._replace(shape=[1 if d == dim else size for d, size in enumerate(copy.shape)])
        if (dims := dims_in(geometry._replace(shape=sizes, strides=strides), once)) is not None:
            first = edit.call(aten.slice.Tensor, broadcast, dim, 0, 1)
            ordered = edit.permute(
                first, dims + [d for d in range(len(once.shape)) if d not in dims]
            )
            return simplest(edit.call(aten.reshape.default, ordered, edit.find_sizes(sizes)))
    return None


@rule("gqa", Stage.PREPARE, Attention, AttentionBackward)
def match(node: Node) -> Match:
    call = call_at(node)

    def rewrite(edit: Editor) -> None:
        key, values = (_distinct_heads(edit, tensor) for tensor in (call.key, call.value))
        if key is not None and values is not None and equal(shape(key)[:2], shape(values)[:2]):
            edit.update(node, key=key, value=values)

    return Match(root=node, rewrite=rewrite)
