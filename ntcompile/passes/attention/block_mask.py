"""attention(mask=m)  ->  attention(mask=m, block_mask=block_mask(m)), made once for all layers"""

from __future__ import annotations

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.memo import shared_by_layers
from ntcompile.fx.nodes import shape
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.scalars import as_sympy
from ntcompile.fx.sizes import known
from ntcompile.ops import Attention, AttentionBackward, BlockMask
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.ops.attention.masking import TILE, Masked


@rule("block_mask", Stage.PREPARE, Attention, FusedAttention, AttentionBackward)
def match(node: Node) -> Match | None:
    call = call_at(node)
    queries, keys = shape(call.query)[2], shape(call.key)[2]
    if call.mask is None or known(keys <= 2 * TILE):
        return None
    masking = call.fields_of(Masked)

    def rewrite(edit: Editor) -> None:
        edit, made = edit.at(node, shared=True), shared_by_layers(node.graph, "block masks")

        def block_mask(by_keys: bool) -> Node:
            identity = (*masking.values(), as_sympy(queries), as_sympy(keys), by_keys)
            if identity not in made:
                sizes = edit.find_sizes([*[1, 1, 1, 1, *shape(call.mask)][-4:-2], queries, keys])
                whole = edit.expand(call.mask, sizes)
                (made[identity],) = edit.op(BlockMask(**masking | {"mask": whole}, by_keys=by_keys))
            return made[identity]

        changes = {"block_mask": block_mask(by_keys=False)}
        if isinstance(call, AttentionBackward):
            changes["block_mask_by_keys"] = block_mask(by_keys=True)
        edit.update(node, **changes)

    return Match(root=node, rewrite=rewrite)
