from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ntcompile.ops.attention.masking import Masked
from ntcompile.ops.base import LIBRARY, T, empty_in_order, operator, widen

MAX_HEAD_SIZE = 256


@dataclass(kw_only=True)
class Attending(Masked[T]):
    """The arguments that the forward and the backward share.

    `query` is `[batch, heads, queries, size]`. `key` and `value` may have fewer heads, each
    serving a run of neighbouring query heads. `block_mask` is the mask's `BlockMask`. `scale` is
    `size ** -0.5` if None.
    """

    query: T
    key: T
    value: T
    block_mask: T | None = None
    scale: float | None = None

    def softmax_scale(self: Attending[Tensor]) -> float:
        return self.query.shape[3] ** -0.5 if self.scale is None else self.scale

    def per_query_head(self: Attending[Tensor], tensor: Tensor) -> Tensor:
        return widen(tensor).repeat_interleave(self.query.shape[1] // tensor.shape[1], 1)

    def scores(self: Attending[Tensor], softcap: float | None = None) -> Tensor:
        scores = widen(self.query) @ self.per_query_head(self.key).mT * self.softmax_scale()
        return self.apply_mask(
            scores if softcap is None else softcap * torch.tanh(scores / softcap)
        )


@operator("attention")
@dataclass(kw_only=True)
class Attention(Attending[T]):
    """`softmax(hide(softcap(query @ key.T * scale))) @ value`.

    `sinks` holds one more score for each head, which takes weight and has no value. A query that
    sees nothing gives zeros, as in SDPA, or NaN with `empty_is_nan`, as a plain softmax does.
    `keep_statistics` adds `[2, batch, heads, queries]` for the backward: each row's greatest
    score, and the base-2 logarithm of its softmax's denominator. `from_unmasked_sdpa` changes no
    value: the program called SDPA with no mask tensor, so PyTorch's fastest kernels compete.
    """

    softcap: float | None = None
    sinks: T | None = None
    empty_is_nan: bool = False
    keep_statistics: bool = False
    from_unmasked_sdpa: bool = False
    order: list[int]

    def allocate(self: Attention[Tensor]) -> list[Tensor]:
        rows = self.query.shape[:3]
        output = empty_in_order(self.query, (*rows, self.value.shape[3]), self.order)
        if not self.keep_statistics:
            return [output]
        return [output, output.new_empty((2, *rows), dtype=torch.float32)]

    def reference(self: Attention[Tensor]) -> list[Tensor]:
        scores = self.scores(self.softcap)
        if self.sinks is not None:
            sinks = self.sinks[:, None, None].expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], -1)
        peak = scores.amax(-1, keepdim=True)
        empty = peak == -math.inf
        peak = peak.masked_fill(empty, 0)
        shares = (scores - peak).exp()
        total = shares.sum(-1, keepdim=True)
        if not self.empty_is_nan:
            total = total.masked_fill(empty, math.inf)
        output = (shares / total)[..., : self.key.shape[2]] @ self.per_query_head(self.value)
        statistics = torch.stack([peak, total.log2()]).squeeze(-1)
        return [output, statistics] if self.keep_statistics else [output]


@operator("attention_backward")
@dataclass(kw_only=True)
class AttentionBackward(Attending[T]):
    """The gradients of `query`, `key` and `value`, the last two for each *query* head.

    `block_mask_by_keys` is the mask's `BlockMask` with `by_keys`. With `masks_gradients`, a score
    of minus infinity gets a gradient of zero and never a NaN, as under `masked_fill`. `orders` is
    the outputs' memory orders, one after the other.
    """

    block_mask_by_keys: T | None = None
    output: T
    statistics: T
    output_grad: T
    masks_gradients: bool = False
    # Heads inside positions is the layout of the projections that the gradients flow into.
    orders: list[int] = dataclasses.field(default_factory=lambda: [0, 2, 1, 3] * 3)

    def allocate(self: AttentionBackward[Tensor]) -> list[Tensor]:
        return [
            empty_in_order(x, (*self.query.shape[:2], *x.shape[2:]), self.orders[4 * i : 4 * i + 4])
            for i, x in enumerate((self.query, self.key, self.value))
        ]

    def reference(self: AttentionBackward[Tensor]) -> list[Tensor]:
        scores = self.scores()
        empty = scores.amax(-1, keepdim=True) == -math.inf
        weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        output_grad = widen(self.output_grad)
        weight_grad = output_grad @ self.per_query_head(self.value).mT
        centred = weight_grad - (weights * weight_grad).sum(-1, keepdim=True)
        score_grad = weights * centred * self.softmax_scale()
        return [
            score_grad @ self.per_query_head(self.key),
            score_grad.mT @ widen(self.query),
            weights.mT @ output_grad,
        ]


@operator("sdpa")
@dataclass(kw_only=True)
class Sdpa(Attention[T]):
    """A call of `scaled_dot_product_attention`, held whole while AOTAutograd traces the graph.

    It is differentiable and `Attention` is not, which spares running graphs an autograd kernel.
    `grad_orders` is the memory orders of the gradients of `query`, `key` and `value`.
    """

    keep_statistics: bool = True
    grad_orders: list[int] = dataclasses.field(default_factory=lambda: [0, 2, 1, 3] * 3)
    saved: ClassVar = ("query", "key", "value", "mask")


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    call = Sdpa.from_arguments(inputs)
    ctx.save_for_backward(*(getattr(call, name) for name in Sdpa.saved), *output)
    ctx.call = dataclasses.replace(call, **dict.fromkeys(Sdpa.saved))
    ctx.mark_non_differentiable(output[1])


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _differentiate(ctx: Any, output_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    call = ctx.call
    shared = {field.name: getattr(call, field.name) for field in dataclasses.fields(Attending)}
    shared.update(zip((*Sdpa.saved, "output", "statistics"), ctx.saved_tensors))
    backward = AttentionBackward(**shared, output_grad=output_grads[0], orders=call.grad_orders)
    # Only the reference can be differentiated in turn, should an enclosing graph ask for that.
    per_query_head = backward.reference() if torch.is_grad_enabled() else backward.run()
    grads = {}
    for index, (name, grad) in enumerate(zip(("query", "key", "value"), per_query_head)):
        heads = shared[name].shape[1]
        grad = grad if heads == grad.shape[1] else grad.unflatten(1, (heads, -1)).sum(2)
        grads[name] = _in_order(grad, call.grad_orders[4 * index : 4 * index + 4])
    return tuple(grads.get(name) for name in call.arguments())


def _autocast(*arguments: Any) -> list[Tensor]:
    """Under autocast, SDPA casts each floating-point argument."""
    call = Sdpa.from_arguments(arguments)
    device = call.query.device.type
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return call.map(lambda t: t.to(dtype) if t.is_floating_point() else t).run()


torch.library.register_autograd(Sdpa.overload, _differentiate, setup_context=_save, lib=LIBRARY)
LIBRARY.impl(Sdpa.name, _autocast, "AutocastCUDA")
LIBRARY.impl(Sdpa.name, _autocast, "AutocastCPU")
