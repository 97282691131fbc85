"""The device-specific op that an SDPA became  ->  ntcompile::attention

`preserve_sdpa` misses a call inside a function that Dynamo keeps whole, as it does the one behind
`nn.MultiheadAttention`.
"""

from __future__ import annotations

from torch.fx import Node

from ntcompile._compat.fx import parameter_names
from ntcompile.fx.checks import require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import memory_order
from ntcompile.fx.nodes import argument, aten, shape, value
from ntcompile.fx.our_ops import outputs_of
from ntcompile.fx.rule import Decline, Match, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.sizes import known
from ntcompile.ops import Attention
from ntcompile.patterns.attention.heads import require_heads
from ntcompile.patterns.attention.preserve_sdpa import was_declined

SDPA_KERNELS = (
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
)
_FAST_PATHS = (aten._native_multi_head_attention, aten._transformer_encoder_layer_fwd)


@rule("attention", Stage.PATTERN, *SDPA_KERNELS)
def match(node: Node) -> Match | None:
    if was_declined(node):
        return None
    given = {name: argument(node, i, name) for i, name in enumerate(parameter_names(node.target))}
    query, key, values = node.args[:3]
    assert isinstance(query, Node) and isinstance(key, Node) and isinstance(values, Node)
    mask, causal = given.get("attn_mask") or given.get("attn_bias"), bool(given["is_causal"])
    outputs = outputs_of(node)
    require(not given["dropout_p"], "it uses dropout")
    require(list(outputs) == [0], "the backward needs the statistics of PyTorch's own kernel")
    root = outputs[0]
    require_supported(root, query, key, values, mask)
    require_heads(value(query), value(key), value(values), grouped=True)
    square = known(shape(query)[-2] == shape(key)[-2])
    require(square or not causal, "PyTorch's kernels align a causal rectangle in different ways")
    scale = constant(given["scale"])
    require(scale is not None or given["scale"] is None, "the scale is dynamic")

    def rewrite(edit: Editor) -> None:
        call = Attention(
            query=query,
            key=key,
            value=values,
            mask=mask,
            upper=0 if causal else None,
            scale=scale,
            from_unmasked_sdpa=mask is None,
            order=memory_order(value(root)),
        )
        edit.replace(root, *edit.op(call))
        edit.remove(node)  # It counts as random, though it has no dropout.

    return Match(root=root, inputs=[query, key, values, mask], rewrite=rewrite)


@rule("attention", Stage.PATTERN, *_FAST_PATHS)
def decline_fast_path(_: Node) -> None:
    raise Decline("a fast path hides it; call torch.backends.mha.set_fastpath_enabled(False)")
