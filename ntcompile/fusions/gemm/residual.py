"""x @ weight.T + residual  ->  the sum as the product's epilogue"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import (
    aten,
    dtype,
    follow_single_user,
    is_tensor,
    operands,
    producer,
    shape,
    users,
    value,
)
from ntcompile.fx.rule import Decline, Match, Rule, Stage, require, require_supported
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_reshape, skip_while
from ntcompile.lowerings.gemm.epilogues import Add
from ntcompile.ops import Gemm


def _take_in(total: Node, output: Node, other: Node) -> Match:
    call: Any = producer(output, Gemm)
    require(len(call.projections) == 1, "the product shares its launch with others")
    is_private = users(follow_single_user(output, is_reshape)[-1]) == [total]
    is_private &= skip_while(other, is_reshape) is not output
    require(is_private, "the product is also used elsewhere")
    require(all(equal(shape(n), shape(total)) for n in operands(total)), "the sum broadcasts")
    require_supported(map(value, (total, output, other)))

    def rewrite(edit: Editor) -> None:
        edit = edit.at(total, like=output)
        residual = edit.reshape(other, edit.find_sizes(shape(output)))
        projections = (call.projections[0].then(Add(residual)),)
        added = dataclasses.replace(call, projections=projections, dtype=dtype(total))
        edit.replace(total, *edit.op(added))

    return Match(root=total, rewrite=rewrite)


def match(total: Node) -> Match | None:
    near_miss = None
    for result, other in itertools.permutations(filter(is_tensor, operands(total)), 2):
        if producer(output := skip_while(result, is_reshape), Gemm):
            try:
                return _take_in(total, output, other)
            except Decline as decline:
                near_miss = decline
    if near_miss is not None:
        raise near_miss
    return None


RULES = [Rule("linear_residual", Stage.FUSION, (aten.add.Tensor,), match)]
