"""y = relu(a @ b + bias) ** 2, and (y != 0).sum(0)  ->  ntcompile::matmul_nnz

The rules start at the reduction. The kernel counts each column or each row, and Inductor makes a
total, a share or an `any` of that.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import (
    aten,
    calls,
    dtype,
    is_tensor,
    outputs_of,
    producer,
    reduced_dims,
    shape,
    value,
)
from ntcompile.fx.rule import Decline, Match, Rule, Stage, require, require_supported
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import first_input, widened
from ntcompile.lowerings.gemm.epilogues import Activate, Add, Multiply
from ntcompile.ops import MatmulNnz
from ntcompile.patterns.counts.flags import Flags, exact, read_flags, read_truth
from ntcompile.patterns.counts.product import feeds_only, read_product

_REDUCTIONS = (aten.sum, aten.mean, aten.any)
_MAX_COUNTS = 8
_MAX_SEARCHED = 8


def _flags(total: Node) -> Flags | None:
    source = first_input(total)
    if calls(total, aten.any.dims) and total.args[1:2] == ([],):  # It reduces nothing.
        return None
    flags = (read_truth if calls(total, aten.any) else read_flags)(source)
    if flags and flags.complemented and flags.weights is None and known(value(total).numel() == 1):
        # Subtracting it from the size would take a launch.
        flags = dataclasses.replace(flags, negated=not flags.negated, complemented=False)
    return flags if flags and (flags.are_binary or dtype(total).itemsize >= 4) else None


def _counted_per(total: Node, product: Node) -> str:
    sizes, dims = shape(first_input(total)), reduced_dims(total)
    kept = [dim for dim, size in enumerate(sizes) if dim not in dims and not known(size == 1)]
    if not kept:
        return "all"
    require(equal(sizes[-1:], shape(product)[-1:]), "it counts in another shape than the product's")
    if kept == [len(sizes) - 1]:
        return "column"
    require(len(sizes) - 1 not in kept, "it counts the columns of some rows apart from the others'")
    return "row"


def _replace_total(edit: Editor, total: Node, flags: Flags, counts: Node, per: str) -> None:
    sizes, dims = shape(first_input(total)), reduced_dims(total)
    if per == "row" and not known(value(total).numel() == value(counts).numel()):
        by_token = edit.reshape(counts, [*edit.find_sizes(sizes[:-1]), 1])
        counts = edit.call(aten.sum.dim_IntList, by_token, dims)
    (size,) = edit.find_sizes([math.prod(sizes[dim] for dim in dims)])
    if flags.complemented:
        counts = edit.call(aten.add.Tensor, edit.call(aten.neg.default, counts), size)
    if calls(total, aten.mean):
        counts = edit.call(aten.div.Tensor, edit.cast(counts, torch.float64), size)
    elif calls(total, aten.any):
        counts = edit.call(aten.gt.Scalar, counts, 0)
    edit.replace(total, edit.cast(counts, dtype(total)))


def _hoisted(needed: list[Any], place: Node) -> list[Node]:
    if (late := late_inputs(needed, place)) is None:
        raise Decline(
            "its mask, its threshold or its gate is computed from the product, or long after"
        )
    return late


def _follows(node: Node, *targets: Any) -> bool:
    """Whether a few elementwise steps on floats lead from a call of `targets` to `node`."""
    pending = [node]
    for node in pending:
        if calls(first_input(node) if calls(node, operator.getitem) else node, *targets):
            return True
        if len(pending) < _MAX_SEARCHED and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            sources = map(exact, filter(is_tensor, node.all_input_nodes))
            pending += (source for source in sources if value(source).is_floating_point())
    return False


def match(total: Node) -> Match | None:
    if (flags := _flags(total)) is None:
        return None
    if (product := read_product(y := flags.tested)) is None:
        steps = "a bias, a ReLU, its square and a gate"
        require(
            not _follows(y, aten.mm, aten.addmm),
            f"more than {steps} lies between it and the product",
        )
        return None
    matmul, bias, unsquared, factor = (
        product.matmul,
        product.bias,
        product.unsquared,
        product.factor,
    )
    a, b = matmul.args[-2:]
    assert isinstance(a, Node) and isinstance(b, Node)
    require(equal(shape(y)[-1:], shape(b)[1:]), "it counts in another shape than the product's")
    per = _counted_per(total, matmul)
    if bias is not None:
        is_row = all(known(size == 1) for size in shape(bias)[:-1])
        require(is_row and equal(shape(bias)[-1:], shape(b)[1:]), "the bias is not one row")
    require_supported(value(node) for node in (a, b, y, bias, factor) if node is not None)
    flags.require_fit(matmul)
    require(dtype(matmul) == dtype(a), "the product has another type than its operands")
    require(feeds_only(matmul, unsquared), "the product is also used before its activation")
    keep_unsquared = unsquared is not y and not feeds_only(unsquared, y)
    late = _hoisted([factor, *flags.operands], unsquared)

    def rewrite(edit: Editor) -> None:
        early = edit.at(unsquared)
        early.hoist(late)
        added = (Add(early.reshape(widened(bias), [early.size(b, 1)])),) if bias else ()
        sizes = early.find_sizes(shape(matmul))
        call = MatmulNnz(
            a=a,
            b=b,
            epilogue=(*added, Activate("relu")) if product.is_rectified else added,
            counts=(flags.count(early, matmul, per),),
            squared=product.is_squared,
            gating=(Multiply(early.reshape(widened(factor), sizes)),) if factor else (),
            keep_unsquared=keep_unsquared,
            dtype=dtype(y) if unsquared is not y else None,
        )
        result, counts, *kept = early.op(call)
        _replace_total(edit, total, flags, counts, per)
        for old, new in zip((y, unsquared), (result, *kept)):
            edit.at(old).replace(old, edit.at(old).cast(new, dtype(old)))

    return Match(root=total, inputs=[a, b, bias, factor, *flags.operands], rewrite=rewrite)


def match_further(total: Node) -> Match | None:
    """Another count of a product that is counted already."""
    if (flags := _flags(total)) is None or not _follows(y := flags.tested, MatmulNnz.overload):
        return None
    call: Any = producer(y, MatmulNnz)
    require(call, "the product's first count tests another step of it")
    node, per = first_input(y), _counted_per(total, y)
    flags.require_fit(y)
    late = _hoisted(flags.operands, node)

    def rewrite(edit: Editor) -> None:
        early = edit.at(node)
        early.hoist(late)
        counts = tuple(dict.fromkeys([*call.counts, count := flags.count(early, y, per)]))
        require(len(counts) <= _MAX_COUNTS, f"the product has {_MAX_COUNTS} counts already")
        new = early.op(dataclasses.replace(call, counts=counts))
        counted = new[1 + counts.index(count)]
        if count in call.counts:  # The program has two tensors, and may write to one.
            counted = edit.copy(counted)
        _replace_total(edit, total, flags, counted, per)
        for index, old in outputs_of(node).items():
            edit.substitute(old, new[index if index <= len(call.counts) else -1])

    return Match(root=total, rewrite=rewrite)


RULES = [
    Rule("matmul_nnz", Stage.PATTERN, _REDUCTIONS, match),
    Rule("further_count", Stage.FUSION, _REDUCTIONS, match_further),
]
