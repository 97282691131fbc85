"""attention(rope(rms_norm(q)), k, v)  ->  ntcompile::fused_attention

This is for keys that are stored already: those of an encoder, or of an earlier layer. New keys are
prepared together with the queries, by `cache_write` or by `rope_qk`.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from ntcompile._compat.fx import auto_functionalized_v2
from ntcompile.fusions.kv_cache.preparation import Heads, is_prepared, take_in
from ntcompile.fx.editing import Editor
from ntcompile.fx.memo import per_graph
from ntcompile.fx.nodes import calls_of, is_training, item_of, shape
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import skip_while
from ntcompile.fx.sizes import known
from ntcompile.fx.views import is_reshape, is_view
from ntcompile.ops import Attention
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.attention.masking import TILE


def _keys_of(attention: Node) -> Node:
    return skip_while(call_at(attention).key, lambda node: is_view(node) or is_reshape(node))


@per_graph
def _first_readers(graph: Graph) -> dict[Node, Node]:
    attentions = reversed(list(calls_of(graph, Attention.overload)))
    return {_keys_of(node): node for node in attentions}


@rule("attention_query", Stage.FUSION, Attention)
def match(node: Node) -> Match | None:
    call = call_at(node)
    # PyTorch's own kernel may get a long call that has no mask.
    is_ours = not call.from_unmasked_sdpa or known(shape(call.query)[2] < TILE)
    if is_training(node.graph) or call.dropout or not (is_ours and is_prepared(Heads(call.query))):
        return None
    keys = _keys_of(node)
    is_cache = keys.op == "placeholder" or item_of(keys, None, auto_functionalized_v2)
    if not is_cache and _first_readers(node.graph).get(keys, node) is node:
        return None

    def rewrite(edit: Editor) -> None:
        fused = FusedAttention(**vars(call) | take_in(edit, Heads(call.query)))
        require(fused.prepares_query, "the kernel lacks its query's kind of norm or rotation")
        edit.replace_call(node, fused)

    return Match(root=node, rewrite=rewrite)
