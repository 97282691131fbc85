"""A matmul and the cross-entropy of its rows, for logits that are too large to hold."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.ops.base import LIBRARY, Op, operator, widen
from ntcompile.ops.parts import T

TRAINABLE = ("x", "weight", "bias")


def _like_a_factors_gradient(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autograd gives it by columns for a factor that is dense by columns, and else by rows."""
    rows, columns = factor.shape
    if factor.stride(0) == 1 and factor.stride(1) == rows:
        return factor.new_empty((columns, rows), dtype=dtype).T
    return factor.new_empty((rows, columns), dtype=dtype)


@operator("linear_cross_entropy")
@dataclass(kw_only=True)
class LinearCrossEntropy(Op[T]):
    """The loss of each row of `scale * (x @ weight.T + bias)`, or the sum of those if `summed`.

    With a `softcap`, the logits are `softcap * tanh(...)` of that. A row whose label is
    `ignore_index` has no loss. The further outputs are the gradients, of the sum of the losses
    times `loss_grad`, for the operands that `wanted` names, as in "x bias".
    """

    x: T
    weight: T
    bias: T | None = None
    labels: T
    loss_grad: T | None = None
    scale: float = 1.0
    softcap: float | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    summed: bool = False
    wanted: str = ""
    saved: ClassVar = (*TRAINABLE, "labels")

    def allocate(self: LinearCrossEntropy[Tensor]) -> list[Tensor]:
        loss = self.x.new_empty(() if self.summed else self.labels.shape, dtype=torch.float32)
        return [loss, *map(self._allocate_gradient, self.wanted.split())]

    @property
    def widens_gradients(self: Any) -> bool:
        """Before the backward has scaled them, float16 lacks their range. They are then float32."""
        return self.x.dtype == torch.float16 and self.loss_grad is None

    def _allocate_gradient(self: LinearCrossEntropy[Tensor], name: str) -> Tensor:
        operand = getattr(self, name)
        dtype = torch.float32 if self.widens_gradients else operand.dtype
        if name == "weight":
            return _like_a_factors_gradient(operand.T, dtype).T
        if name == "x":
            return _like_a_factors_gradient(operand, dtype)
        return operand.new_empty(operand.shape, dtype=dtype)

    def reference(self: LinearCrossEntropy[Tensor]) -> list[Tensor]:
        x, weight = widen(self.x), widen(self.weight)
        logits = self.scale * widen(
            F.linear(x, weight, None if self.bias is None else widen(self.bias))
        )
        slope: Any = self.scale
        if self.softcap is not None:
            slope = slope * self.softcap * (1 - logits.tanh().square())
            logits = self.softcap * logits.tanh()
        smoothing, classes = self.label_smoothing, len(weight)
        losses = F.cross_entropy(
            logits,
            self.labels,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=smoothing,
        )
        is_label = self.labels[:, None] == torch.arange(classes, device=x.device)
        targets = is_label.to(logits.dtype) * (1 - smoothing) + smoothing / classes
        factors = 1.0 if self.loss_grad is None else self.loss_grad
        factors = torch.where(self.labels == self.ignore_index, 0.0, factors)
        grad = (logits.softmax(1) - targets) * factors[:, None] * slope
        grads = {"x": grad @ weight, "weight": grad.T @ x, "bias": grad.sum(0)}
        return [losses.sum() if self.summed else losses, *(grads[n] for n in self.wanted.split())]


def taken_in_forward(trained: list[str], summed: bool) -> str:
    """The gradients that the backward need only scale, and so without the logits made again."""
    return " ".join(name for name in trained if summed or name == "x")


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    call = LinearCrossEntropy.from_arguments(inputs)
    ctx.save_for_backward(*(getattr(call, name) for name in call.saved), *output[1:])
    ctx.call = dataclasses.replace(call, **dict.fromkeys(call.saved))
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, output_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    count, loss_grad = len(ctx.call.saved), output_grads[0]
    call = dataclasses.replace(ctx.call, **dict(zip(ctx.call.saved, ctx.saved_tensors[:count])))
    # Only the reference can be differentiated in turn, should an enclosing graph ask for that.
    early = [] if torch.is_grad_enabled() else call.wanted.split()
    by_row = torch.where(call.labels == call.ignore_index, 0.0, loss_grad)
    grads = {
        name: (widen(unscaled) * (by_row[:, None] if name == "x" else loss_grad)).to(call.x.dtype)
        for name, unscaled in zip(early, ctx.saved_tensors[count:])
    }
    needed = itertools.compress(TRAINABLE, ctx.needs_input_grad)
    if late := [name for name in needed if name not in grads]:
        again = dataclasses.replace(call, wanted=" ".join(late), loss_grad=by_row)
        grads |= zip(late, (again.reference() if torch.is_grad_enabled() else again.run())[1:])
    return tuple(grads.get(name) for name in call.arguments())


torch.library.register_autograd(
    LinearCrossEntropy.overload, _differentiate, setup_context=_save, lib=LIBRARY
)
