"""y = relu(a @ b + bias) ** 2, and (y != 0).sum(0)  ->  ntcompile::matmul_nnz

The bias, the ReLU and the square are optional. The rule starts at the sum.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import (
    argument,
    aten,
    calls,
    dtype,
    is_tensor,
    operands,
    reduced_dims,
    shape,
    value,
)
from ntcompile.fx.rule import Match, Rule, Stage, require, require_supported
from ntcompile.fx.scalars import constant
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import (
    first_input,
    is_cast,
    is_widening,
    keeps_columns,
    same_values,
    skip_while,
    widened,
)
from ntcompile.lowerings.gemm.epilogues import Activate, Add
from ntcompile.ops import MatmulNnz


def _rows(node: Any) -> Any:
    return skip_while(node, keeps_columns)


def _exact(node: Any) -> Any:
    return skip_while(node, lambda node: keeps_columns(node) or is_widening(node))


def _tested(flags: Node) -> tuple[Node, str] | None:
    """The tensor that `flags` compares with zero, and which of its entries count."""

    def keeps_flags(node: Node) -> bool:
        is_test = is_cast(node) and dtype(node) == torch.bool
        return keeps_columns(node) or (is_cast(node) and not is_test)

    test = skip_while(flags, keeps_flags)
    if is_cast(test):
        tested, counted = first_input(test), "nonzero"
    elif calls(test, aten.ne, aten.gt) and constant(argument(test, 1)) == 0:
        tested, counted = first_input(test), "nonzero" if calls(test, aten.ne) else "positive"
    else:
        return None
    if not equal(shape(tested), shape(test)):
        return None
    tested = _exact(tested)
    if calls(tested, aten.abs):
        return _exact(first_input(tested)), "nonzero" if counted == "nonzero" else "magnitude"
    return tested, counted


def _rectified(node: Node) -> Node | None:
    """The x of `relu(x)`."""
    if calls(node, aten.relu):
        return first_input(node)
    # A clamp of 16-bit values is traced in float32, and cast back.
    if (
        is_cast(node)
        and not is_cast(first_input(node))
        and (x := _rectified(first_input(node))) is not None
    ):
        return x if dtype(widened(x)) == dtype(node) else None
    is_clamp = calls(node, aten.clamp_min) and constant(argument(node, 1)) == 0
    return first_input(node) if is_clamp else None


def _squared(node: Node) -> Node | None:
    if calls(node, aten.pow) and constant(argument(node, 1)) == 2:
        return first_input(node)
    pair = operands(node) if calls(node, aten.mul) else []
    return pair[0] if pair and same_values(*pair) else None


def _affine(node: Node) -> tuple[Node, Any] | None:
    """The product that `node` is, and its bias."""
    if calls(node, aten.mm):
        return node, None
    if calls(node, aten.addmm):
        require(all(scale == 1 for scale in node.kwargs.values()), "the product is scaled")
        return node, first_input(node)
    if calls(node, aten.add):
        for product, bias in itertools.permutations(operands(node), 2):
            if calls(_rows(product), aten.mm) and is_tensor(bias):
                require(dtype(node) == dtype(product), "the bias has a wider type than the product")
                require(equal(shape(node), shape(product)), "the bias is larger than the product")
                return _rows(product), bias
    return None


def _feeds_only(product: Node, result: Node) -> bool:
    """Whether nothing but `result` needs the steps from `product` to it."""
    pending, seen = [product], {result}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if node > result:
                return False
            pending += (user for user in node.users if not calls(user, aten.sym_size))
    return True


def match(total: Node) -> Match | None:
    if not (tested := _tested(first_input(total))):
        return None
    y, counted = tested
    squared = _squared(y)
    relu = _exact(squared) if squared is not None else y
    inner = _rectified(relu)
    if inner is None and squared is not None:
        return None
    if not (affine := _affine(y if inner is None else _exact(inner))):
        return None
    product, bias = affine
    a, b = product.args[-2:]
    assert isinstance(a, Node) and isinstance(b, Node)

    rank = value(first_input(total)).ndim
    dims = reduced_dims(total)
    rows = [
        dim
        for dim in range(rank - 1)
        if dim in dims or not known(shape(first_input(total))[dim] == 1)
    ]
    require(dims == rows, "it does not count down the columns")
    if bias is not None:
        is_row = all(known(size == 1) for size in shape(bias)[:-1])
        require(is_row and equal(shape(bias)[-1:], shape(b)[1:]), "the bias is not one row")
    require_supported(value(node) for node in (a, b, y, bias) if node is not None)
    require(dtype(product) == dtype(a), "the product has another type than its operands")
    require(_feeds_only(product, relu), "the product is also used before its activation")
    keep_relu = relu is not y and not _feeds_only(relu, y)

    def rewrite(edit: Editor) -> None:
        early = edit.at(relu)
        added = (Add(early.reshape(widened(bias), [early.size(b, 1)])),) if bias else ()
        call = MatmulNnz(
            a=a,
            b=b,
            epilogue=added if inner is None else (*added, Activate("relu")),
            counted=counted,
            squared=relu is not y,
            keep_unsquared=keep_relu,
            dtype=dtype(y) if relu is not y else None,
        )
        result, counts, *kept = early.op(call)
        if calls(total, aten.mean):
            counts = edit.call(aten.div.Tensor, edit.cast(counts, torch.float64), edit.size(a, 0))
        edit.replace(total, edit.cast(counts, dtype(total)))
        for old, new in zip((y, relu), (result, *kept)):
            edit.at(old).replace(old, edit.at(old).cast(new, dtype(old)))

    return Match(root=total, inputs=[a, b, bias], rewrite=rewrite)


RULES = [Rule("matmul_nnz", Stage.PATTERN, (aten.sum, aten.mean), match)]
