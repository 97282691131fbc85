"""A recurrence that stands for a function's call takes in what its operands are computed with.

That is the gates' arithmetic, the norms of its queries and keys, and the repeats of their heads.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import generic_shape
from ntcompile.fx.matmuls import MATMULS
from ntcompile.fx.nodes import FLOATS, aten, calls, dtype, is_tensor, value
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import upstream
from ntcompile.fx.views import is_elementwise
from ntcompile.ops.recurrent.conv import CausalConv
from ntcompile.ops.recurrent.gates import Formula, product
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.patterns.recurrent.axes import (
    BATCH,
    HEAD,
    KEY,
    TOKEN,
    VALUE,
    Axes,
    along,
    axes_in,
    broadcast_from,
)
from ntcompile.patterns.recurrent.step import DELTA_RULE, SCAN
from ntcompile.patterns.recurrent.terms import Operands, Reader, Term

# The gates that a factor of each vector goes into.
_SCALED = {"query": ("read",), "key": ("write", "erase", "erase"), "value": ("write", "skip")}


def _is_rounded(values: Node) -> bool:
    """Whether they come from a matmul or a convolution in their own type."""

    def is_between(node: Node) -> bool:
        return is_elementwise(node) or calls(node, operator.getitem, aten.cat)

    sources = upstream([values], is_between, budget=32)
    return any(calls(node, *MATMULS, aten.convolution, CausalConv.overload) for node in sources)


def _operands(call: Recurrence[Node]) -> Operands:
    by_gate = {axis: (call.value, dim) for dim, axis in enumerate((BATCH, TOKEN, HEAD))}
    axes = Axes(by_gate | {KEY: (call.key, 3), VALUE: (call.value, 3)})
    values = along(call.value, BATCH, TOKEN, HEAD, VALUE)
    group = values.shape[2] // generic_shape(call.key)[2]
    given = {
        name: along(getattr(call, name), BATCH, TOKEN, HEAD * group, KEY)
        for name in ("query", "key")
    }
    leaves = {leaf.first for f in call.gates.formulas.values() for leaf in f.leaves()}
    terms = {}
    for name, layout in (given | {"value": values}).items():
        (term,) = Reader(axes).terms(layout)
        is_split: Any = (
            term.tensors
            and axes.is_viewable(term.tensors[0])
            and dtype(term.tensors[0].base) in FLOATS
        )
        is_split = is_split and {KEY, VALUE} & axes_in(term.tensors[0]) and name not in leaves
        terms[name] = term if is_split else Term(tensors=(axes.stored(layout),))
    vectors = {name: term.tensors[0] for name, term in terms.items()}
    reader, heads = Reader(axes, {name: vectors[name] for name in given}), values.with_dim(3, [])
    heads = dataclasses.replace(heads, shape=heads.shape[:3], dims=heads.dims[:3])
    inputs = [reader.gate(broadcast_from(heads, node)) for node in call.gates.inputs]
    gates = {name: _substituted(formula, inputs) for name, formula in call.gates.formulas.items()}
    for name, term in terms.items():
        for gate in filter(gates.get, _SCALED[name]):
            gates[gate] = product(gates[gate], reader.coefficient(term))
    return Operands(axes, **vectors, gates=gates)


def _substituted(formula: Formula, inputs: list[Any]) -> Formula:
    if formula.function == "input":
        return inputs[formula.first]
    terms = [_substituted(term, inputs) for term in formula.terms]
    return Formula(formula.function, *terms) if terms else formula


def _match(erases: bool, node: Node) -> Match | None:
    call = call_at(node)
    if (call.gates.erase is not None) != erases:
        return None
    operands = _operands(call)

    def rewrite(edit: Editor) -> None:
        edit.update(node, **operands.fields(edit), is_rounded=_is_rounded(operands.value.base))

    found = Match(root=node, inputs=[*operands.nodes, call.state], rewrite=rewrite)
    kept = {torch.float32, *(dtype(x) for x in (*call.vectors, *call.gates.inputs))}
    if any(
        dtype(x) not in kept and value(x).is_floating_point()
        for x in filter(is_tensor, found.interior())
    ):
        return Match(root=node, inputs=call.operands, rewrite=lambda _: None)
    return found


match_delta_rule, match_scan = (
    rule(name, Stage.PATTERN, Recurrence)(functools.partial(_match, name == DELTA_RULE))
    for name in (DELTA_RULE, SCAN)
)
