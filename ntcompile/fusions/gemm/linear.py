"""Products of few rows become ntcompile::linear, and take in their neighbours:

gate(x @ w1.T, x @ w2.T)        one launch, from separate or packed weights
x @ wq.T, x @ wk.T, x @ wv.T    one launch
rms_norm(x) @ w.T               a prologue
x @ w.T + residual              an epilogue
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from torch.fx import Node

from ntcompile.fusions.gemm.gated import match_gate
from ntcompile.fusions.gemm.preload_weights import match_preload
from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import (
    FLOATS,
    as_op,
    aten,
    dtype,
    follow_single_user,
    is_tensor,
    is_training,
    operands,
    outputs_of,
    producer,
    shape,
    users,
    value,
)
from ntcompile.fx.rule import Match, Rule, Stage
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import first_input, is_reshape, skip_while, view_chain
from ntcompile.ops import GatedActivation, Linear, RmsNorm
from ntcompile.ops.devices import INTERPRETED, runs_on
from ntcompile.ops.linear import MAX_ROWS, MAX_WEIGHTS

# A program reads whole rows of a weight. Longer ones want a split, which cuBLAS has.
_MAX_DEPTH = 1 << 16


def _is_bias(node: Any, columns: Any) -> bool:
    return is_tensor(node) and equal(shape(node), [columns]) and dtype(node) in FLOATS


def _streams_a_weight(product: Node, x: Node, transposed: Node) -> bool:
    rows, depth = shape(x)
    sizes = [rows, *shape(transposed)]
    return (
        all(isinstance(size, int) and size > 0 for size in map(static, sizes))
        and known(rows <= MAX_ROWS)
        and known(depth <= _MAX_DEPTH)
        and dtype(x) == dtype(product)
        # Several float32 rows are bound by arithmetic, not by memory.
        and (dtype(x) in FLOATS[:2] or (dtype(x) in FLOATS and (INTERPRETED or known(rows == 1))))
        and runs_on(value(x).device)
        and view_chain(transposed)[-1].op in ("placeholder", "get_attr")
        and known(value(transposed).stride(0) == 1)
    )


def match_matmul(product: Node) -> Match | None:
    *bias, x, transposed = product.args
    assert isinstance(x, Node) and isinstance(transposed, Node)
    plain = all(scale == 1 for scale in product.kwargs.values())
    if not (plain and _streams_a_weight(product, x, transposed)) or is_training(product.graph):
        return None
    if not all(_is_bias(node, shape(product)[1]) for node in bias):
        return None

    def rewrite(edit: Editor) -> None:
        call: Any = Linear(x=x, weights=[edit.permute(transposed, (1, 0))], biases=bias or [None])
        edit.replace(product, *edit.op(call))

    return Match(root=product, rewrite=rewrite)


def _readers(tensor: Node) -> list[Node]:
    """The users of `tensor` and of its reshapes."""
    pending = [tensor]
    readers: list[Node] = []
    for node in pending:
        for user in users(node):
            (pending if is_reshape(user) else readers).append(user)
    return readers


def match_sibling(node: Node) -> Match | None:
    call: Any = as_op(node, Linear)
    rows = skip_while(call.x, is_reshape)

    def is_open(other: Node) -> bool:
        group = as_op(other, Linear)
        if group is None or group.gate or not other < node:
            return False
        return skip_while(group.x, is_reshape) is rows and equal(shape(group.x), shape(call.x))

    first = max(filter(is_open, _readers(rows)), default=None)
    group = as_op(first, Linear)
    if call.gate or first is None or group is None or len(group.weights) == MAX_WEIGHTS:
        return None
    if (late := late_inputs([*call.weights, *call.biases], first)) is None:
        return None

    def rewrite(edit: Editor) -> None:
        edit = edit.at(first)
        edit.hoist(late)
        merged = dataclasses.replace(
            group, weights=[*group.weights, *call.weights], biases=[*group.biases, *call.biases]
        )
        old = [outputs_of(first)[index] for index in range(len(group.weights))]
        for old_output, new_output in zip([*old, outputs_of(node)[0]], edit.op(merged)):
            edit.replace(old_output, new_output)

    return Match(root=node, rewrite=rewrite)


def match_norm(node: Node) -> Match | None:
    norm: Any = as_op(node, RmsNorm)
    products = _readers(outputs_of(node)[0])
    readers: list[Any] = [as_op(product, Linear) for product in products]
    if not readers or not all(
        call
        and call.eps is None
        and skip_while(call.x, is_reshape) is outputs_of(node)[0]
        and known(shape(call.x)[1] == shape(norm.x)[-1])
        for call in readers
    ):
        return None

    def rewrite(edit: Editor) -> None:
        for product, call in zip(products, readers):
            x = edit.at(product).reshape(norm.x, [int(size) for size in shape(call.x)])
            edit.update(
                product, x=x, eps=norm.eps, norm_weight=norm.weight, norm_offset=norm.offset
            )

    return Match(root=node, rewrite=rewrite)


def match_residual(total: Node) -> Match | None:
    for result, other in itertools.permutations(operands(total), 2):
        if not (is_tensor(result) and is_tensor(other)):
            continue
        output = skip_while(result, is_reshape)
        call: Any = producer(output, Linear)
        if call is None or call.residual is not None or len(value(first_input(output))) > 1:
            continue
        private = users(follow_single_user(output, is_reshape)[-1]) == [total]
        alike = all(
            equal(shape(n), shape(total)) and dtype(n) == dtype(total) for n in (result, other)
        )
        if private and alike and skip_while(other, is_reshape) is not output:
            break
    else:
        return None

    def rewrite(edit: Editor) -> None:
        edit = edit.at(total, like=output)
        residual = edit.reshape(other, [int(size) for size in shape(output)])
        edit.replace(total, *edit.op(dataclasses.replace(call, residual=residual)))

    return Match(root=total, rewrite=rewrite)


RULES = [
    Rule("linear", Stage.FUSION, (aten.mm.default, aten.addmm.default), match_matmul),
    Rule("linear_gate", Stage.FUSION, (GatedActivation.overload,), match_gate),
    Rule("linear_group", Stage.FUSION, (Linear.overload,), match_sibling),
    Rule("linear_norm", Stage.FUSION, (RmsNorm.overload,), match_norm),
    Rule("linear_residual", Stage.FUSION, (aten.add.Tensor,), match_residual),
    Rule("preload_weights", Stage.CLEAN_UP, (Linear.overload,), match_preload),
]
