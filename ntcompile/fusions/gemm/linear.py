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

from torch.fx import Graph, Node

from ntcompile.fusions.gemm.gated import absorb_gates
from ntcompile.fx.editing import Editor, hoist, update
from ntcompile.fx.nodes import (
    FLOATS,
    as_op,
    aten,
    calls_of,
    dtype,
    follow_single_user,
    is_tensor,
    operands,
    outputs_of,
    producer,
    shape,
    users,
    value,
)
from ntcompile.fx.sizes import equal, known, static
from ntcompile.fx.views import (
    first_input,
    is_reshape,
    skip_while,
    view_chain,
)
from ntcompile.ops import Linear, RmsNorm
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


def convert_products(graph: Graph) -> None:
    for product in calls_of(graph, aten.mm.default, aten.addmm.default):
        *bias, x, transposed = product.args
        assert isinstance(x, Node) and isinstance(transposed, Node)
        plain = all(scale == 1 for scale in product.kwargs.values())
        if not (plain and _streams_a_weight(product, x, transposed)):
            continue
        if all(_is_bias(node, shape(product)[1]) for node in bias):
            edit = Editor(product)
            call: Any = Linear(
                x=x, weights=[edit.permute(transposed, (1, 0))], biases=bias or [None]
            )
            edit.replace(product, *edit.op(call))


def _input(call: Linear[Any]) -> tuple[Node, int]:
    """What calls share if they read the same rows."""
    return skip_while(call.x, is_reshape), int(shape(call.x)[0])


def group_siblings(graph: Graph) -> None:
    open_groups: dict[Any, Node] = {}
    for node in calls_of(graph, Linear.overload):
        call: Any = as_op(node, Linear)
        if call.gate:
            continue
        first = open_groups.get(_input(call))
        group = as_op(first, Linear)
        if (
            first is None
            or group is None
            or len(group.weights) == MAX_WEIGHTS
            or not hoist([*call.weights, *call.biases], first)
        ):
            open_groups[_input(call)] = node
            continue
        edit = Editor(first)
        merged = dataclasses.replace(
            group, weights=[*group.weights, *call.weights], biases=[*group.biases, *call.biases]
        )
        old = [outputs_of(first)[index] for index in range(len(group.weights))] + [
            outputs_of(node)[0]
        ]
        new = edit.op(merged)
        open_groups[_input(call)] = first_input(new[0])
        for old_output, new_output in zip(old, new):
            edit.replace(old_output, new_output)


def absorb_norms(graph: Graph) -> None:
    for node in calls_of(graph, RmsNorm.overload):
        norm: Any = as_op(node, RmsNorm)
        products: list[Node] = []
        pending = [outputs_of(node)[0]]
        while pending:
            tensor = pending.pop()
            for user in users(tensor):
                (pending if is_reshape(user) else products).append(user)
        readers: list[Any] = [as_op(product, Linear) for product in products]
        if all(
            call
            and call.eps is None
            and _input(call)[0] is outputs_of(node)[0]
            and known(shape(call.x)[1] == shape(norm.x)[-1])
            for call in readers
        ):
            for product, call in zip(products, readers):
                x = Editor(product).reshape(norm.x, [int(size) for size in shape(call.x)])
                update(product, x=x, eps=norm.eps, norm_weight=norm.weight, norm_offset=norm.offset)


def absorb_residuals(graph: Graph) -> None:
    for total in calls_of(graph, aten.add.Tensor):
        for result, other in itertools.permutations(operands(total), 2):
            if not (is_tensor(result) and is_tensor(other)):
                continue
            output = skip_while(result, is_reshape)
            call = producer(output, Linear)
            if call is None or call.residual is not None or len(value(first_input(output))) > 1:
                continue
            private = users(follow_single_user(output, is_reshape)[-1]) == [total]
            alike = all(
                equal(shape(n), shape(total)) and dtype(n) == dtype(total) for n in (result, other)
            )
            if private and alike and skip_while(other, is_reshape) is not output:
                edit = Editor(total, like=output)
                residual = edit.reshape(other, [int(size) for size in shape(output)])
                edit.replace(total, *edit.op(dataclasses.replace(call, residual=residual)))
                break


def fuse(graph: Graph) -> None:
    for step in (convert_products, absorb_gates, group_siblings, absorb_norms, absorb_residuals):
        step(graph)
