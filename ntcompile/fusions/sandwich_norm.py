"""total = rms_norm(x) + residual; rms_norm(total)  ->  one launch that gives both"""

from __future__ import annotations

import itertools

from torch.fx import Node

from ntcompile.fusions.residual_norm import with_sum
from ntcompile.fx.nodes import aten, calls, operands, shape
from ntcompile.fx.our_ops import call_at, producer
from ntcompile.fx.rule import Match, Rule, Stage, require
from ntcompile.fx.search import users
from ntcompile.fx.sizes import known
from ntcompile.ops import RmsNorm, SandwichNorm
from ntcompile.ops.norm import MAX_WHOLE_ROW


def match(node: Node) -> Match | None:
    norm = call_at(node)
    total = norm.x
    for branch, residual in itertools.permutations(
        operands(total) if calls(total, aten.add) else [], 2
    ):
        first = producer(branch, RmsNorm) if isinstance(branch, Node) else None
        if first is not None and branch is not residual and users(branch) == [total]:
            break
    else:
        return None
    require(
        known(shape(total)[-1] <= MAX_WHOLE_ROW), f"its rows may be longer than {MAX_WHOLE_ROW}"
    )
    same_block = branch.meta.get("ac_graph_id") == total.meta.get("ac_graph_id")
    require(same_block, "the first norm is in another checkpointed block")
    call = SandwichNorm(
        **norm.arguments() | {"x": first.x, "residual": residual},
        first_weight=first.weight,
        first_eps=first.eps,
        first_offset=first.offset,
        first_dtype=first.dtype,
    )
    return with_sum(node, call)


RULES = [Rule("sandwich_norm", Stage.FUSION, (RmsNorm.overload,), match)]
