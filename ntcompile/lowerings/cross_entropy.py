"""A loss in chunks. cuBLAS makes the logits, and a kernel turns them into their gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import looped, power_of_two, tiled
from ntcompile.lowerings.loss_matmuls import (
    ROW_ALIGNMENT,
    logit_steps,
    padded_for_a_bias,
    weight_grad_steps,
    x_grad_steps,
)
from ntcompile.ops import LinearCrossEntropy
from ntcompile.ops.arithmetic import INFINITY, LOG2_E, Tile, f32, finite, tanh
from ntcompile.runtime import (
    Candidates,
    Config,
    DeviceInfo,
    Kernel,
    Library,
    Operands,
    Steps,
    TorchCall,
    lowers,
)

_CHUNK_BYTES = 1 << 30
# The interpreter's chunks, so that small tests have several.
_INTERPRETER_ROWS = 32
# Each chunk that cuBLAS adds to the weight's gradient rounds it. More than these add up in float32.
_CHUNKS_IN_PLACE = 4
# The neighbouring columns that one thread holds.
_GROUP = 8
_FLOAT16_EXPONENT = 15


@dataclass(frozen=True, kw_only=True)
class CrossEntropyConfig(Config):
    block_m: int
    block_n: int
    writes_gradient: bool
    # The rows are padded beyond this.
    classes: int


def arrangement(config: CrossEntropyConfig, tensors: Operands) -> Operands:
    logits = looped(tiled(tensors.pop("logits"), config.block_m, config.block_n), 1).squeeze(1)
    return {name: tiled(row, config.block_m) for name, row in tensors.items()} | {"logits": logits}


def _capped(raw: Tile, scale: Tile, softcap: Tile) -> tuple[Tile, Tile]:
    """The logits, and their derivative."""
    scaled = f32(raw) * scale
    if softcap is None:
        return scaled, scale
    bounded = tanh(scaled)
    return softcap * bounded, scale * softcap * (1 - bounded * bounded)


def _in_groups(config: CrossEntropyConfig, values: Tile) -> Tile:
    return ntl.reshape(values, (config.block_m, config.block_n // _GROUP, _GROUP))


def _exp(values: Tile) -> Tile:
    """`ntl.exp` takes three more instructions, for results that are subnormal."""
    return ntl.exp2(values * LOG2_E)


def application(
    config, losses, logits, labels, loss_grad, scale, softcap, ignore_index, smoothing
) -> None:
    classes, blocks = config.classes, logits.shape[0]
    rows = ntl.program_id(0) * config.block_m + ntl.arange(0, config.block_m)
    is_class = (rows < logits.source.shape[0]) & (labels >= 0) & (labels < classes)
    start = logits.source.data_ptr() + ntl.cast(rows, ntl.int64) * logits.source.stride(0)
    picked, _ = _capped(ntl.load(start + labels, is_class, 0.0), scale, softcap)
    # Each group has its own sums, so the loop has no barrier.
    group_max = ntl.full((config.block_m, config.block_n // _GROUP), -INFINITY, ntl.float32)
    group_sum = ntl.zeros((config.block_m, config.block_n // _GROUP), ntl.float32)
    group_total = group_sum
    tile = logits[0]
    for block in range(blocks):
        inside = logits[block].offsets(1)[None, :] < classes
        values, _slope = _capped(tile, scale, softcap)
        tile = logits[ntl.minimum(block + 1, blocks - 1)]
        if smoothing is not None:
            group_total += ntl.sum(_in_groups(config, ntl.where(inside, values, 0.0)), 2)
        parts = _in_groups(config, ntl.where(inside, values, -INFINITY))
        new_max = ntl.maximum(group_max, ntl.max(parts, 2))
        shift = finite(new_max)
        group_sum = group_sum * _exp(group_max - shift) + ntl.sum(
            _exp(parts - shift[:, :, None]), 2
        )
        group_max = new_max
    row_max = ntl.max(group_max, 1)
    row_sum = ntl.sum(group_sum * _exp(group_max - finite(row_max)[:, None]), 1)
    log_sum = ntl.log(row_sum)
    loss = log_sum - (picked - row_max)
    if smoothing is not None:
        mean = ntl.sum(group_total, 1) / classes
        loss = (1 - smoothing) * loss + smoothing * (log_sum - (mean - row_max))
    is_ignored = labels == ignore_index
    losses = ntl.where(is_ignored, 0.0, loss)

    if config.writes_gradient:
        factor = ntl.where(is_ignored, 0.0, 1.0 if loss_grad is None else f32(loss_grad))[:, None]
        inverse_sum = (1 / row_sum)[:, None]  # `log_sum` in the exponent would round more.
        label = ntl.cast(labels, ntl.int32)[:, None]
        for turn in range(blocks):
            block = blocks - 1 - turn  # Backwards, since L2 still holds what was read last.
            values, slope = _capped(tile, scale, softcap)
            tile = logits[ntl.maximum(block - 1, 0)]
            columns = logits[block].offsets(1)[None, :]
            target = f32(columns == label)
            if smoothing is not None:
                target = target * (1 - smoothing) + smoothing / classes
            probs = _exp(values - row_max[:, None]) * inverse_sum
            grad = (probs - target) * (factor * slope)
            # oneDNN reads past a row's end, and multiplies that by zero.
            if classes < logits.source.shape[1]:
                grad = ntl.where(columns < classes, grad, 0.0)
            logits[block] = grad


KERNEL = Kernel(
    "cross_entropy",
    arrangement,
    application,
    logits="rows PADDED",
    **dict.fromkeys(("losses", "labels", "loss_grad"), "rows"),
)


def _add_column_sums(scale: float, total: Tensor, rows: Tensor) -> None:
    total.add_(rows.sum(0, dtype=total.dtype), alpha=scale)


def _boost(call: LinearCrossEntropy[Tensor]) -> float:
    """The power of two that lifts the logits' gradient to the top of float16's range, if needed."""
    _, exponent = math.frexp(call.scale * (call.softcap or 1))
    return 2.0 ** (_FLOAT16_EXPONENT - exponent) if call.widens_gradients else 1.0


def _sum(total: Tensor, losses: Tensor) -> None:
    torch.sum(losses, 0, out=total)


def _weight_steps(
    grad: Tensor, total: Tensor, rows: Tensor, x: Tensor, index: int, count: int, scale: float
) -> Steps:
    """Add one chunk's share to `grad`, and move that to `total` before it is rounded too often."""
    is_fresh = index == 0 if total is grad else index % _CHUNKS_IN_PLACE == 0
    steps = weight_grad_steps(grad, rows, x, not is_fresh, scale)
    if total is not grad and (index + 1 == count or (index + 1) % _CHUNKS_IN_PLACE == 0):
        steps.append(TorchCall(Tensor.add_, (total, grad)))
    return steps


@lowers(LinearCrossEntropy)
def lower(gpu: DeviceInfo, call: LinearCrossEntropy[Tensor], outputs: list[Tensor]) -> Candidates:
    rows, classes = len(call.x), len(call.weight)
    stride = triton.cdiv(classes, ROW_ALIGNMENT) * ROW_ALIGNMENT
    most = (
        _INTERPRETER_ROWS if gpu.interpreted else max(_CHUNK_BYTES // (stride * call.x.itemsize), 1)
    )
    count = triton.cdiv(rows, most)
    if count < 2:
        yield Library(
            f"its logits take under {_CHUNK_BYTES >> 30} GiB, so chunks save nothing", None
        )
    if count == 0:
        yield [TorchCall(Tensor.zero_, (output,)) for output in outputs]
        return
    # A forced call has chunks too. They also shorten the sum in the weight's gradient.
    chunk_rows = min(triton.cdiv(rows, 8 * max(count, 2)) * 8, rows)
    starts = range(0, rows, chunk_rows)
    padded = call.x.new_empty((chunk_rows, stride))
    losses = outputs[0].new_empty(rows) if call.summed else outputs[0]
    grads = dict(zip(call.wanted.split(), outputs[1:]))
    drifts = len(starts) > _CHUNKS_IN_PLACE and not call.widens_gradients
    widened, boost = ("bias", "weight") if drifts else ("bias",), _boost(call)
    totals = {n: torch.empty_like(grads[n], dtype=torch.float32) for n in widened if n in grads}
    # Long rows take an SM each, so that L2 holds more of them until the second pass.
    widest = 16384 if classes > 1 << 16 else 8192
    block_n = power_of_two(stride, most=widest)
    config = CrossEntropyConfig(
        block_m=gpu.coarsened(1, _INTERPRETER_ROWS),
        block_n=block_n,
        num_warps=power_of_two(block_n // 512),
        registers=64,
        writes_gradient=bool(grads),
        classes=classes,
    )
    constants = {
        "scale": call.scale,
        "softcap": call.softcap,
        "ignore_index": call.ignore_index,
        "smoothing": call.label_smoothing or None,
    }
    if call.widens_gradients:
        constants["loss_grad"] = boost

    steps, weight, bias = padded_for_a_bias(call.weight, call.bias, stride)
    steps += [TorchCall(Tensor.zero_, (total,)) for total in totals.values()]
    for index, start in enumerate(starts):
        chunk = slice(start, start + chunk_rows)
        x = call.x[chunk]
        logits = padded[: len(x), :classes]
        by_row = {"losses": losses, "labels": call.labels, "loss_grad": call.loss_grad}
        operands = {name: row[chunk] for name, row in by_row.items() if row is not None}
        steps += logit_steps(padded[: len(x)], x, weight, bias)
        steps.append(KERNEL(config, logits=padded[: len(x)], **operands, **constants))
        if "x" in grads:
            steps += x_grad_steps(grads["x"][chunk], logits, call.weight, 1 / boost)
        if (grad := grads.get("weight")) is not None:
            total = totals.get("weight", grad)
            steps += _weight_steps(grad, total, logits, x, index, len(starts), 1 / boost)
        if "bias" in grads:
            steps.append(TorchCall(partial(_add_column_sums, 1 / boost), (totals["bias"], logits)))
    steps += [TorchCall(Tensor.copy_, (grads[name], total)) for name, total in totals.items()]
    yield [*steps, TorchCall(_sum, (outputs[0], losses))] if call.summed else steps
