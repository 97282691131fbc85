"""Layers that each join the same bias with the same mask, as T5's do, get one tensor.

It is then computed once in a decode step, and so is its block mask.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import Node, map_arg

from ntcompile._compat.fx import is_erased
from ntcompile.fx.editing import Editor
from ntcompile.fx.memo import shared_by_layers
from ntcompile.fx.nodes import aten, calls, dtype, is_pure, is_tensor, is_training, shape
from ntcompile.fx.our_ops import call_at
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.search import MAX_DEPTH
from ntcompile.fx.selections import as_selection
from ntcompile.fx.sizes import known
from ntcompile.fx.views import is_elementwise
from ntcompile.ops import Attention
from ntcompile.ops.attention.masking import TILE


def _is_cheap(node: Node) -> bool:
    is_step = is_elementwise(node) or calls(node, aten.full, aten.scalar_tensor, aten.amax)
    return is_step and is_tensor(node) and is_pure(node)


@rule("masks", Stage.PREPARE, Attention)
def match(node: Node) -> Match | None:
    call = call_at(node)
    if call.mask is None or dtype(call.mask) == torch.bool or as_selection(call.mask):
        return None
    if is_training(node.graph) or not known(shape(call.query)[2] < TILE):
        return None

    def rewrite(edit: Editor) -> None:
        edit, made = edit.at(node, shared=True), shared_by_layers(node.graph, "biases")

        @functools.cache
        def shared(step: Node, depth: int) -> Node:
            if depth == 0 or not _is_cheap(step):
                return step
            args, kwargs = map_arg((step.args, step.kwargs), lambda n: shared(n, depth - 1))
            identity = step.target, repr((args, kwargs))
            if identity not in made or is_erased(made[identity]):
                made[identity] = edit.call(step.target, *args, **kwargs)
            return made[identity]

        edit.update(node, mask=shared(call.mask, MAX_DEPTH))

    return Match(root=node, rewrite=rewrite)
