"""y = relu(a @ b + bias) ** 2, and (y != 0).sum(0)  ->  ntcompile::matmul_nnz

The rules start at the reduction. The kernel counts each column or each row, and Inductor makes a
total, a share or an `any` of that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.checks import require_ready, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.matmuls import Matmul, as_matrix, as_rows
from ntcompile.fx.nodes import dtype, item_of, shape, value
from ntcompile.fx.our_ops import outputs_of, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import equal, spanning_dims
from ntcompile.fx.views import exact, nearby_sources, widened
from ntcompile.ops import MatmulNnz
from ntcompile.ops.gemm.epilogues import Activate, Add, Multiply, Square
from ntcompile.patterns.counts.matmul import feeds_only, read_counted
from ntcompile.patterns.counts.total import REDUCTIONS, Total

_MAX_COUNTS = 8
_TOO_LATE = "its mask, its threshold or its gate is computed from the matmul, or long after"


def _follows(node: Node, is_matmul: Callable[[Node], Any]) -> bool:
    return any(map(is_matmul, nearby_sources(node, lambda step: value(step).is_floating_point())))


def _is_counted(node: Node) -> bool:
    return item_of(node, None, MatmulNnz.overload) is not None


def _require_no_other_test(reduction: Node) -> None:
    def is_matmul(node: Node) -> bool:
        return _is_counted(node) or Matmul.of(node) is not None

    source = exact(first_input(reduction))
    if value(source).is_floating_point() and _follows(source, is_matmul):
        return  # It adds up values, and counts nothing.
    tests = (node for node in nearby_sources(source) if dtype(node) == torch.bool)
    is_near = any(_follows(test, is_matmul) for test in tests)
    require(not is_near, "its test is more than one comparison and a mask of the rows")


@rule("matmul_nnz", Stage.PATTERN, *REDUCTIONS)
def match(reduction: Node) -> Match | None:
    if (total := Total.of(reduction)) is None:
        _require_no_other_test(reduction)
        return None
    flags = total.flags
    if (counted := read_counted(y := flags.tested)) is None:
        steps = "a bias, a ReLU, its square and a gate"
        require(not _follows(y, Matmul.of), f"more than {steps} lies between it and the matmul")
        return None
    matmul, a, b, bias = counted.matmul
    unsquared, factor = counted.unsquared, counted.factor
    require(equal(shape(y)[-1:], shape(b)[-1:]), "it counts in another shape than the matmul's")
    per = total.counted_per(matmul)
    if bias is not None:
        is_row = not spanning_dims(shape(bias)[:-1])
        is_row = is_row and equal(shape(bias)[-1:], shape(b)[-1:])
        require(is_row, "what is added to the matmul is not one row")
    require_supported(a, b, y, bias, factor)
    flags.require_fit(matmul)
    require(dtype(matmul) == dtype(a), "the matmul has another type than its operands")
    require(feeds_only(matmul, unsquared), "the matmul is also used before its activation")
    keep_rounded = unsquared is not y and not feeds_only(unsquared, y)
    late = require_ready([factor, *flags.operands], unsquared, _TOO_LATE)

    def rewrite(edit: Editor) -> None:
        early = edit.at(unsquared, late=late)
        sizes = early.find_sizes([counted.matmul.rows, shape(b)[-1]])
        added = (Add(early.reshape(widened(bias), sizes[1:])),) if bias else ()
        squared = (Square(),) if counted.is_squared else ()
        call = MatmulNnz(
            a=as_rows(early, a),
            b=as_matrix(early, b),
            epilogue=(*added, Activate("relu")) if counted.is_rectified else added,
            counts=(flags.count(early, matmul, per),),
            after_rounding=(*squared, Multiply(early.reshape(widened(factor), sizes)))
            if factor
            else squared,
            keep_rounded=keep_rounded,
            dtype=dtype(y) if unsquared is not y else None,
        )
        result, counts, *kept = early.op(call)
        total.replace(edit, counts, per)
        for old, new in zip((y, unsquared), (result, *kept)):
            edit.at(old).replace(old, edit.at(old).cast(new, dtype(old)))

    return Match(root=total.node, inputs=[a, b, bias, factor, *flags.operands], rewrite=rewrite)


@rule("further_count", Stage.FUSION, *REDUCTIONS)
def match_further(reduction: Node) -> Match | None:
    """Another count of a matmul that is counted already."""
    if (total := Total.of(reduction)) is None or not _follows(total.flags.tested, _is_counted):
        return None
    flags, y = total.flags, total.flags.tested
    call = require(producer(y, MatmulNnz), "the matmul's first count tests another step of it")
    node, per = first_input(y), total.counted_per(y)
    flags.require_fit(y)
    late = require_ready(flags.operands, node, _TOO_LATE)

    def rewrite(edit: Editor) -> None:
        early = edit.at(node, late=late)
        counts = tuple(dict.fromkeys([*call.counts, count := flags.count(early, y, per)]))
        require(len(counts) <= _MAX_COUNTS, f"the matmul has {_MAX_COUNTS} counts already")
        new = early.op(dataclasses.replace(call, counts=counts))
        counted = new[1 + counts.index(count)]
        if count in call.counts:  # The program has two tensors, and may write to one.
            counted = edit.copy(counted)
        total.replace(edit, counted, per)
        for index, old in outputs_of(node).items():
            edit.substitute(old, new[index if index <= len(call.counts) else -1])

    return Match(root=total.node, rewrite=rewrite)
