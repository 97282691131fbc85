"""F.scaled_dot_product_attention  ->  ntcompile::sdpa  ->  ntcompile::attention

AOTAutograd would turn the call into one of several device-specific ops, or into its formula. So it
becomes a differentiable op in Dynamo's graph, and the plain op once autograd is done with it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node, map_arg

from ntcompile._compat.fx import is_module_state
from ntcompile.fx.checks import require_plain_autograd, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import inputs_by_storage, is_dense, memory_order
from ntcompile.fx.nodes import aten, is_tensor, value
from ntcompile.fx.our_ops import call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import upstream
from ntcompile.fx.sizes import static, unify
from ntcompile.ops import Attention, Sdpa
from ntcompile.patterns.attention.dropout import draw, why_not_to_draw
from ntcompile.patterns.attention.eager_sdpa import EagerSdpa, observe
from ntcompile.patterns.attention.heads import require_heads

_SDPA = (torch.nn.functional.scaled_dot_product_attention, aten.scaled_dot_product_attention)
_QKV = ("query", "key", "value")
_TENSORS = (*_QKV, "attn_mask")
_PARAMETERS = (*_TENSORS, "dropout_p", "is_causal", "scale", "enable_gqa")


def was_declined(node: Node) -> bool:
    """Whether an ATen node comes from a call that `match` saw and left, with its reason."""
    sources = node.meta.get("source_fn_stack") or []
    return any(getattr(target, "overloadpacket", target) in _SDPA for _, target in sources[-1:])


def _require_tensors(
    node: Node, tensors: dict[str, torch.Tensor], grouped: bool, drops: bool
) -> None:
    result, (query, key, values, *masks) = value(node), tensors.values()
    require_plain_autograd(node, tensors.values())
    require_supported(result, query, key, values, *(m for m in masks if m.dtype != torch.bool))
    require_supported(result, *masks, floats=False)
    require_heads(query, key, values, grouped, is_training=result.requires_grad or drops)
    if static(values.shape[-1]) is None:  # AOTAutograd then makes sizes that it cannot guard on.
        aliases = inputs_by_storage(node.graph)[values.untyped_storage()]
        require(len(aliases) < 2, "its heads have a dynamic size, in inputs that share memory")
    for mask in masks:
        require(not (mask.requires_grad and result.requires_grad), "its mask needs a gradient")
        require(mask.ndim <= query.ndim, "its mask has more dimensions than its query")
        # Or no band could be proved of a mask that several layers share.
        unify(mask.shape[-1:], key.shape[-2:-1])
    require(is_dense(node, memory_order(result)), "its result is padded")


def _may_be_trained(mask: Node | None) -> bool:
    """An input that was computed without gradients may require one when it is computed again."""

    def is_float(node: Node) -> bool:
        return is_tensor(node) and value(node).is_floating_point()

    return any(
        value(node).requires_grad or (node.op == "placeholder" and not is_module_state(node))
        for node in filter(is_float, upstream(filter(None, [mask]), is_float, math.inf))
    )


def _noise(edit: Editor, rate: float, query: Node, key: Node) -> dict[str, Any]:
    sizes = [*(edit.size(query, dim) for dim in range(3)), edit.size(key, 2)]
    query_noise, key_noise = draw(edit, sizes, value(query).device)
    return {"dropout": rate, "query_noise": query_noise, "key_noise": key_noise}


@rule("attention", Stage.PRESERVE, *_SDPA)
def match(node: Node) -> Match:
    given: dict[str, Any] = dict(zip(_PARAMETERS, node.args)) | dict(node.kwargs)
    examples: Any = map_arg(given, value)
    tensors = {name: examples[name] for name in _TENSORS if examples.get(name) is not None}
    # SDPA's own argument parsing has already specialised any of these that was symbolic.
    dropout, causal, scale, grouped = map(examples.get, _PARAMETERS[4:])
    _require_tensors(node, tensors, bool(grouped), drops=isinstance(dropout, float) and dropout > 0)
    require(not isinstance(scale, torch.Tensor), "its scale is a tensor")
    require(not isinstance(dropout, torch.Tensor), "its rate of dropout is a tensor")
    if dropout:
        require(not (reason := why_not_to_draw(float(dropout))), reason or "")
        # PyTorch's kernel draws another mask, so what training declines, a run without it must.
        may_train = _may_be_trained(given.get("attn_mask"))
        require(not may_train, "it has dropout, and a mask that may be trained")
    result = value(node)
    added = 4 - result.ndim

    def in_four_dims(order: list[int]) -> list[int]:
        return [*range(added), *(dim + added for dim in order)]

    def rewrite(edit: Editor) -> None:
        eager = EagerSdpa({*tensors, "output"}, {})
        if result.requires_grad:
            flags = {"is_causal": bool(causal), "enable_gqa": bool(grouped)}
            eager = observe(tensors, result.dtype, dropout_p=float(dropout or 0), **flags)

        # The program may write to what eager does not save. Inductor drops these clones again.
        def private(name: str, tensor: Node) -> Node:
            return tensor if name in eager.saved else edit.call(aten.clone.default, tensor)

        operands: Any = {name: private(name, given[name]) for name in tensors}
        for name in _QKV:
            if value(operands[name]).dtype != result.dtype:  # Under autocast.
                operands[name] = edit.call(aten.to.dtype, operands[name], result.dtype)
            for _ in range(added):
                operands[name] = edit.call(aten.unsqueeze.default, operands[name], 0)
        mask, order = operands.pop("attn_mask", None), memory_order(result)
        call = Sdpa(
            **operands,
            **(_noise(edit, float(dropout), operands["query"], operands["key"]) if dropout else {}),
            mask=mask,
            upper=0 if causal else None,
            scale=None if scale is None else float(scale),
            from_unmasked_sdpa=mask is None,
            is_composite="output" not in eager.saved,
            order=in_four_dims(order),
            grad_orders=[
                d for name in _QKV for d in in_four_dims(eager.grad_orders.get(name, order))
            ],
        )
        output, _ = edit.op(call)
        for _ in range(added):
            output = edit.call(aten.squeeze.dim, output, 0)
        output = private("output", output)
        output.meta = dict(node.meta)
        edit.substitute(node, output)
        edit.remove(node)

    return Match(root=node, rewrite=rewrite)


@rule("attention", Stage.PATTERN, Sdpa)
def restore(node: Node) -> Match:
    call = Attention(
        **call_at(node).fields_of(Attention) | {"keep_statistics": 1 in outputs_of(node)}
    )
    return Match(root=node, rewrite=lambda edit: edit.replace_call(node, call))
