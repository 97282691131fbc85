"""x @ weight.T + bias, where x may have few rows  ->  ntcompile::gemm"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fusions.gemm.outputs import matmuls_of
from ntcompile.fx.checks import require_no_gradients, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_strides
from ntcompile.fx.matmuls import MATMULS, Matmul, as_matrix, as_rows
from ntcompile.fx.nodes import (
    FLOATS,
    aten,
    calls,
    dtype,
    is_training,
    shape,
    tensor_pairs,
    value,
)
from ntcompile.fx.our_ops import call_at, producer
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input, follow_single_user, skip_while, walk_while
from ntcompile.fx.sizes import equal, hint, known, static
from ntcompile.fx.views import exact, holds, is_cast, is_reshape, is_view, with_rounding
from ntcompile.ops import Dequantize, Gemm
from ntcompile.ops.devices import runs_on
from ntcompile.ops.gemm.epilogues import Add
from ntcompile.ops.gemm.gemm import FEW_ROWS, Projection, most_rows
from ntcompile.ops.gemm.weights import Dense, Rounded, Weight


def _stored(edit: Editor, chain: list[Node]) -> Node:
    """The views in `chain` without the casts between them."""
    stored = chain[-1]
    for node in reversed(chain[:-1]):
        if not is_cast(node):
            is_same = first_input(node) is stored
            stored = node if is_same else edit.call(node.target, stored, *node.args[1:])
    return stored


def _quantised(chain: list[Node]) -> Weight[Node] | None:
    """The weight that the pattern `dequantize` has put before this matmul."""
    call = producer(chain[-1], Dequantize)
    return None if call is None else call.weight


def _weight(edit: Editor, chain: list[Node]) -> Weight[Node]:
    if (weight := _quantised(chain)) is not None:
        return weight
    matrix = edit.permute(as_matrix(edit, _stored(edit, chain)), (1, 0))
    if dtype(chain[0]) in (dtype(matrix), torch.float32):
        return Dense(matrix)
    return Rounded(matrix, dtype(chain[0]) == torch.bfloat16)


def _before_a_cast(edit: Editor, x: Node) -> Node:
    """The kernel casts x itself, where that would be a launch of its own."""
    cast = skip_while(x, is_reshape)
    source = skip_while(first_input(cast), is_reshape) if is_cast(cast) else x
    is_stored = source.op == "placeholder" or calls(source, operator.getitem)
    if not (is_stored and dtype(source) in FLOATS):
        return x
    return edit.reshape(source, shape(x))


def _require_a_stored_weight(chain: list[Node]) -> None:
    """`chain` leads from the matmul's operand to its source, through views and casts."""
    require(chain[-1].op in ("placeholder", "get_attr"), "the weight is computed in the graph")
    require(None not in map(static, shape(chain[0])), "the weight's sizes are dynamic")
    require(dtype(chain[-1]) in FLOATS, f"the weight is stored as {dtype(chain[-1])}")
    casts = [node for node in chain if is_cast(node)]
    require(len(casts) <= 1, "the weight is cast twice")
    for cast in casts:  # The views after it must fit the stored weight too.
        strides = value(cast).stride(), value(first_input(cast)).stride()
        require(same_strides(shape(cast), *strides), "the cast also moves the weight's elements")


@rule("linear", Stage.FUSION, *MATMULS)
def match(node: Node) -> Match | None:
    if (matmul := Matmul.of(node)) is None:
        return None
    x, rows = matmul.x, matmul.rows
    # A data-dependent count may be zero, and a call that launches nothing is no barrier for PDL.
    if known(rows > most_rows(dtype(x))) or not known(rows > 0) or not runs_on(value(x).device):
        return None
    chain = list(walk_while(matmul.matrix, lambda step: is_view(step) or is_cast(step)))
    is_stored = chain[-1].op in ("placeholder", "get_attr") or _quantised(chain)
    # Others may be those of an attention, which Inductor's own rewrite would look for.
    if calls(node, aten.bmm) and not (is_stored and value(chain[-1]).ndim < 4):
        return None
    if (not is_stored or is_training(node.graph)) and (hint(rows) or 0) > FEW_ROWS:
        return None
    require_no_gradients(node)
    if not _quantised(chain):
        _require_a_stored_weight(chain)
    require(not matmul.is_scaled, "the matmul is scaled")
    require_supported(*node.all_input_nodes)
    require(dtype(x) == dtype(node), "the matmul has another type than its operands")

    def rewrite(edit: Editor) -> None:
        added = (Add(matmul.bias),) if matmul.bias else ()
        projection: Any = Projection(_weight(edit, chain), added)
        types = dict.fromkeys(("dtype", "dot_dtype"), dtype(node))
        flat = _before_a_cast(edit, as_rows(edit, x))
        call = Gemm(x=flat, projections=(projection,), **types)  # type: ignore[arg-type]
        edit.replace(node, *edit.op(call))

    return Match(root=node, rewrite=rewrite)


@rule("linear", Stage.FUSION, aten.sum.dim_IntList)
def match_dot_product(total: Node) -> Match | None:
    """sum(x * weight), which is how Inductor may spell a matmul of one row and one column

    It is taken only where it can share a launch with another matmul of x.
    """
    product = first_input(total)
    if not (calls(product, aten.mul) and known(value(total).numel() == 1)):
        return None
    for x, weight in (map(exact, pair) for pair in tensor_pairs(product)):
        if weight.op == "placeholder" and weight is not x and (siblings := matmuls_of(x)):
            break
    else:
        return None
    sibling, row = call_at(siblings[0]), [1, value(product).numel()]
    result = with_rounding(follow_single_user(total, is_reshape)[-1])
    is_whole = all(equal(shape(factor), shape(product)) for factor in product.all_input_nodes)
    is_alike = dtype(result) == dtype(weight) == sibling.dtype and holds(
        dtype(total), sibling.dtype
    )
    if not (is_whole and is_alike and equal(shape(sibling.x), row)):
        return None
    require_supported(result, x, weight)

    def rewrite(edit: Editor) -> None:
        x_row, matrix = (edit.reshape(vector, row) for vector in (x, weight))
        call: Any = replace(sibling, x=x_row, projections=(Projection(Dense(matrix)),))
        edit.replace(result, *edit.op(call))

    return Match(root=result, rewrite=rewrite)
