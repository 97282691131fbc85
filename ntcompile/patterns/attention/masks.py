"""Turn the masks of a spelled-out attention into the op's one mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.checks import require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, dtype, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.selections import Selection, as_selection, bias_where, where_kept
from ntcompile.fx.sizes import equal, spanning_dims
from ntcompile.ops.attention.masking import NEGLIGIBLE
from ntcompile.patterns.attention.scores import Bias, Scores

# From here on, a bias swallows an ordinary score in float32, and must go on doing so.
_SWALLOWS_SCORES = 2.0**29


def _only_selects(masks: Sequence[Bias | Selection]) -> bool:
    fills = {mask.fill if isinstance(mask, Selection) else None for mask in masks}
    return len(fills) == 1 and None not in fills


def require_one_mask(masks: Sequence[Bias | Selection], result: torch.Tensor) -> None:
    for mask in masks:
        require_supported(result, mask[0], floats=False)
        if isinstance(mask, Bias):
            require(dtype(mask.tensor) != torch.float64, "the kernels do not take torch.float64")
        elif not _only_selects(masks):
            # Only a fill that swallows any score is the same replacing it as added to it.
            require(mask.fill < NEGLIGIBLE, "a finite fill is combined with another mask")


def _as_bias(edit: Editor, masks: Sequence[Bias | Selection], sum_dtype: torch.dtype) -> Node:
    first = masks[0]
    is_sole_bias = len(masks) == 1 and isinstance(first, Bias) and first.factor == 1
    if is_sole_bias and value(first[0]).is_floating_point():
        return first[0]
    total = edit.full([], 0.0, sum_dtype, beside=first[0])
    for mask in masks:
        if isinstance(mask, Selection):
            kept, fill = where_kept(edit, [mask[:2]]), edit.full([], mask.fill, sum_dtype, first[0])
            total = edit.call(aten.where.self, kept, total, fill)
        else:
            term = edit.call(aten.mul.Tensor, edit.cast(mask.tensor, sum_dtype), float(mask.factor))
            total = edit.call(aten.add.Tensor, total, term)
    return total


def _centred(edit: Editor, bias: Node) -> Node:
    """Less each row's maximum, so that a row of -10000 does not round the other biases away."""
    peak = edit.call(aten.amax.default, bias, [-1], True)
    is_moderate = edit.call(aten.lt.Scalar, edit.call(aten.abs.default, peak), _SWALLOWS_SCORES)
    centred = edit.call(aten.sub.Tensor, bias, peak)
    return edit.cast(edit.call(aten.where.self, is_moderate, centred, bias), torch.float32)


def _lowest_in_float32(edit: Editor, mask: Bias | Selection, has_floor: bool) -> Bias | Selection:
    """Adding float16's lowest value swallows a score there, but not in a float32 kernel."""
    if isinstance(mask, Bias) and mask.factor == 1 and dtype(mask.tensor) == torch.float16:
        selection = as_selection(mask.tensor)
        if selection is not None and selection.fill == torch.finfo(torch.float16).min:
            lowest = selection._replace(fill=torch.finfo(torch.float32).min)
            if has_floor:  # It lifts the fill again, which then swallows nothing.
                return lowest
            return Bias(
                bias_where(edit, where_kept(edit, [lowest[:2]]), lowest.fill, torch.float32), 1
            )
    return mask


def _moved(edit: Editor, mask: Any, sizes: list[Any], wanted: list[Any]) -> Bias | Selection:
    """A mask of scores in the shape `sizes`, for the same scores in the shape `wanted`."""
    if equal(sizes, wanted):
        return mask
    whole = edit.expand(mask[0], sizes)
    return type(mask)(edit.call(aten.reshape.default, whole, edit.find_sizes(wanted)), *mask[1:])


def build_mask(edit: Editor, scores: Scores, centres: bool) -> dict[str, Any]:
    """The op's `mask` and `fill`. If it `centres`, a sum of biases may be shifted in each row."""
    if not scores.masks:
        return {}
    sizes = max(scores.masked_shapes, key=len)
    masks: list[Any] = [
        _moved(edit, _lowest_in_float32(edit, mask, scores.floor is not None), own_sizes, sizes)
        for mask, own_sizes in zip(scores.masks, scores.masked_shapes)
    ]
    fill, floor = None, -math.inf if scores.floor is None else scores.floor
    if _only_selects(masks):
        mask = where_kept(edit, (mask[:2] for mask in masks))
        fill = None if max(masks[0].fill, floor) == -math.inf else max(masks[0].fill, floor)
    else:
        if centres and sum(isinstance(mask, Bias) for mask in masks) > 1:
            mask = _centred(edit, _as_bias(edit, masks, torch.float64))
        else:
            mask = _as_bias(edit, masks, torch.float32)
        # A selection drops its score, even a NaN.
        if fills := [mask.fill for mask in masks if isinstance(mask, Selection)]:
            fill = -math.inf if max(floor, *fills) == -math.inf else NEGLIGIBLE
        if scores.floor is not None:
            mask = edit.call(aten.clamp_min.default, edit.cast(mask, torch.float32), floor)

    rank = len(sizes)
    if rank > 4:  # Several dimensions of heads become one.
        padded = [1] * (rank - value(mask).ndim) + shape(mask)
        if spanning_dims(padded[1:-2]):
            padded[1:-2] = sizes[1:-2]
            mask = edit.expand(mask, padded)
        merged = [padded[0], math.prod(padded[1:-2]), *padded[-2:]]
        mask = edit.call(aten.reshape.default, mask, edit.find_sizes(merged))
    return {"mask": mask, "fill": fill}
