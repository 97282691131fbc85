"""experts(x, *route(logits))  ->  the choice inside the experts' first launch"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node

from ntcompile.fx.nodes import shape
from ntcompile.fx.our_ops import as_op, call_at, outputs_of
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import readers
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import exact, is_reshape
from ntcompile.ops import Experts, Route, RoutedExperts
from ntcompile.ops.experts import MAX_ROUTED_TOKENS


@rule("experts_choice", Stage.FUSION, Route)
def match(node: Node) -> Match | None:
    route = call_at(node)
    topk_weights, ids = map(outputs_of(node).get, (0, 1))
    if ids is None or known(shape(ids)[0] > MAX_ROUTED_TOKENS):
        return None
    reader, *others = readers(ids, is_reshape)
    experts: Any = as_op(reader, Experts)
    require(experts is not None and not others, "the experts' ids are also used elsewhere")
    require(equal(shape(experts.ids), shape(ids)), "the experts take the ids in another shape")
    given = exact(experts.topk_weights)
    require(given is topk_weights, "the routing weights are changed after the choice")
    unrouted = dataclasses.replace(experts, ids=None, topk_weights=None)
    uses = list(readers(given, is_reshape))
    is_private = len(uses) == 1 and list(readers(experts.topk_weights, is_reshape)) == [reader]
    require(is_private, "the routing weights are also used elsewhere")
    routed = RoutedExperts(route=route, experts=unrouted)
    return Match(root=reader, rewrite=lambda edit: edit.replace_call(reader, routed))
