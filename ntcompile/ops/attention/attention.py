from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.ops.attention.dropout import is_kept, threshold
from ntcompile.ops.attention.masking import Masked
from ntcompile.ops.base import LIBRARY, empty_in_order, operator, widen
from ntcompile.ops.parts import T

# Only the forward kernels take the wider heads.
MAX_HEAD_SIZE, MAX_INFERENCE_HEAD_SIZE = 256, 576
# Above it, PyTorch's softplus is its argument.
SOFTPLUS_THRESHOLD = 20.0


def gather_pages(pool: Tensor, page_table: Tensor, keys: int) -> Tensor:
    return pool[page_table].transpose(1, 2).flatten(2, 3)[:, :, :keys]


@dataclass(kw_only=True)
class Attending(Masked[T]):
    """The arguments that the forward and the backward share.

    `query` is `[batch, heads, queries, size]`. `key` and `value` may have fewer heads, each
    serving a group of neighbouring query heads. `block_mask` is the mask's `BlockMask`. `scale` is
    `size ** -0.5` if None. `sinks` holds one more score for each head, which takes weight and has
    no value. With `dropout`, the noises hold a word for each query head's queries and keys.
    """

    query: T
    key: T
    value: T
    block_mask: T | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: T | None = None
    dropout: float = 0.0
    query_noise: T | None = None
    key_noise: T | None = None

    @property
    def num_keys(self: Any) -> int:
        return self.key.shape[2]

    def softmax_scale(self: Attending[Tensor]) -> float:
        return self.query.shape[3] ** -0.5 if self.scale is None else self.scale

    def per_query_head(self: Attending[Tensor], tensor: Tensor) -> Tensor:
        return widen(tensor).repeat_interleave(self.query.shape[1] // tensor.shape[1], 1)

    def capped_scores(self: Attending[Tensor]) -> Tensor:
        scores = widen(self.query) @ self.per_query_head(self.key).mT * self.softmax_scale()
        return scores if self.softcap is None else self.softcap * torch.tanh(scores / self.softcap)

    def logits(self: Attending[Tensor]) -> Tensor:
        """The masked scores, and then any sinks."""
        scores = self.apply_mask(self.capped_scores())
        if self.sinks is None:
            return scores
        return torch.cat([scores, self.sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)

    def dropped(self: Attending[Tensor], weights: Tensor) -> Tensor:
        if self.query_noise is None or self.key_noise is None:
            return weights
        words = self.query_noise[..., None], self.key_noise[..., None, :]
        return weights * is_kept(*words, threshold(self.dropout)) / (1 - self.dropout)


@operator("attention")
@dataclass(kw_only=True)
class Attention(Attending[T]):
    """`dropout(softmax(mask(softcap(query @ key.T * scale)))) @ value`.

    A query that sees nothing gives zeros, as in SDPA, or with `empty_is_nan` a plain softmax's NaN.
    `keep_statistics` adds `[2, batch, heads, queries]` for the backward: each row's greatest
    score, and the base-2 logarithm of its softmax's denominator. `from_unmasked_sdpa` changes no
    value: the program called SDPA with no mask tensor, so PyTorch's fastest kernels compete.

    With a `page_table` of `[batch, pages]`, `key` and `value` are pools of `[pages, heads,
    page size, size]`, and each row attends to the pages that it lists, all of which must exist. A
    mask then has a column for each key, and may end before the last page does.

    A `gate` has the output's shape. The output is scaled by its sigmoid, or by its `softplus`.
    """

    empty_is_nan: bool = False
    keep_statistics: bool = False
    from_unmasked_sdpa: bool = False
    page_table: T | None = None
    gate: T | None = None
    softplus: bool = False
    order: list[int]

    @property
    def num_keys(self: Any) -> int:
        if self.page_table is None:
            return self.key.shape[2]
        listed = self.page_table.shape[1] * self.key.shape[2]
        return listed if self.mask is None else self.mask.shape[-1]

    @property
    def output_size(self: Any) -> int:
        return self.value.shape[3]

    def gated(self: Attention[Tensor], output: Tensor) -> Tensor:
        if self.gate is None:
            return output
        gate = widen(self.gate)
        return output * (F.softplus(gate) if self.softplus else gate.sigmoid())

    def gathered(self: Attention[Tensor]) -> Attention[Tensor]:
        """The same attention, on a copy of each row's pages."""
        if self.page_table is None:
            return self
        key, value = (
            gather_pages(pool, self.page_table, self.num_keys) for pool in (self.key, self.value)
        )
        return dataclasses.replace(self, key=key, value=value, page_table=None)

    def allocate(self: Attention[Tensor]) -> list[Tensor]:
        rows = self.query.shape[:3]
        output = empty_in_order(self.query, (*rows, self.output_size), self.order)
        if not self.keep_statistics:
            return [output]
        return [output, output.new_empty((2, *rows), dtype=torch.float32)]

    def reference(self: Attention[Tensor]) -> list[Tensor]:
        if self.page_table is not None:
            return self.gathered().reference()
        scores = self.logits()
        peak = scores.amax(-1, keepdim=True)
        empty = peak == -math.inf
        peak = peak.masked_fill(empty, 0)
        powers = (scores - peak).exp()
        total = powers.sum(-1, keepdim=True)
        if not self.empty_is_nan:
            total = total.masked_fill(empty, math.inf)
        weights = self.dropped((powers / total)[..., : self.key.shape[2]])
        output = self.gated(weights @ self.per_query_head(self.value))
        statistics = torch.stack([peak, total.log2()]).squeeze(-1)
        return [output, statistics] if self.keep_statistics else [output]


@operator("attention_backward")
@dataclass(kw_only=True)
class AttentionBackward(Attending[T]):
    """The gradients of `query`, `key` and `value`, the last two for each *query* head.

    `block_mask_by_keys` is the mask's `BlockMask` with `by_keys`. With `masks_gradients`, a score
    of minus infinity gets a gradient of zero and never a NaN, as under `masked_fill`. `orders` is
    their memory orders, one after the other. Sinks add their gradient for each query.
    """

    block_mask_by_keys: T | None = None
    output: T
    statistics: T
    output_grad: T
    masks_gradients: bool = False
    # Heads inside positions is the layout of the projections that the gradients flow into.
    orders: list[int] = dataclasses.field(default_factory=lambda: [0, 2, 1, 3] * 3)

    def allocate(self: AttentionBackward[Tensor]) -> list[Tensor]:
        grads = [
            empty_in_order(x, (*self.query.shape[:2], *x.shape[2:]), self.orders[4 * i : 4 * i + 4])
            for i, x in enumerate((self.query, self.key, self.value))
        ]
        if self.sinks is None:
            return grads
        return [*grads, self.query.new_empty(self.query.shape[:3], dtype=torch.float32)]

    def reference(self: AttentionBackward[Tensor]) -> list[Tensor]:
        scores, keys = self.logits(), self.key.shape[2]
        empty = scores.amax(-1, keepdim=True) == -math.inf
        weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        output_grad = widen(self.output_grad)
        weights, sink_weights = weights[..., :keys], weights[..., keys:]
        weight_grad = self.dropped(output_grad @ self.per_query_head(self.value).mT)
        delta = (weights * weight_grad).sum(-1, keepdim=True)
        score_grad = weights * (weight_grad - delta) * self.softmax_scale()
        if self.softcap is not None:
            score_grad = score_grad * (1 - (self.capped_scores() / self.softcap).square())
        return [
            score_grad @ self.per_query_head(self.key),
            score_grad.mT @ widen(self.query),
            self.dropped(weights).mT @ output_grad,
            *(-sink_weights * delta).unbind(-1),
        ]


@operator("sdpa")
@dataclass(kw_only=True)
class Sdpa(Attention[T]):
    """A call of `scaled_dot_product_attention`, held whole while AOTAutograd traces the graph.

    It is differentiable and `Attention` is not, which spares running graphs an autograd kernel.
    `grad_orders` is the memory orders of the gradients of `query`, `key` and `value`.
    `is_composite` says that eager would differentiate the formula, and not one of its kernels.
    """

    keep_statistics: bool = True
    is_composite: bool = False
    grad_orders: list[int] = dataclasses.field(default_factory=lambda: [0, 2, 1, 3] * 3)
    saved: ClassVar = ("query", "key", "value", "mask", "sinks", "query_noise", "key_noise")


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    call = Sdpa.from_arguments(inputs)
    ctx.save_for_backward(*(getattr(call, name) for name in Sdpa.saved), *output)
    ctx.call = dataclasses.replace(call, **dict.fromkeys(Sdpa.saved))
    ctx.mark_non_differentiable(output[1])


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _differentiate(ctx: Any, output_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    call = ctx.call
    shared = call.fields_of(Attending)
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
