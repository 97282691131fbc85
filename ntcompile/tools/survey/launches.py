"""Count the launches of a decode layer from its graph, without a GPU."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
from torch.fx import Graph, Node

from ntcompile._compat import inductor
from ntcompile._compat.transformers import cache_argument
from ntcompile.backend import compile_graph
from ntcompile.dependencies import require_module
from ntcompile.fx.nodes import is_tensor, value
from ntcompile.fx.our_ops import as_op, our_op
from ntcompile.ops import Attention, BlockMask, CachedAttention, Experts, RoutedExperts
from ntcompile.ops.attention.fused import FusedAttention
from ntcompile.passes.coverage import runner_of
from ntcompile.report import INDUCTOR, VIEW, Report

# A decode attention is split over its keys, and then merged. A block mask serves all the layers.
_LAUNCHES: dict[Any, int] = {
    **dict.fromkeys((Attention, FusedAttention, CachedAttention, Experts, RoutedExperts), 2),
    BlockMask: 0,
}


def _has_latent(node: Node) -> bool:
    """Its two weights take a launch each."""
    call = as_op(node, FusedAttention)
    return bool(call.latent if call else node.kwargs.get("latent_operands"))


def _layer(node: Node) -> int | None:
    paths = (path for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    numbers = (re.search(r"[.\[]'?(\d+)", re.sub(r"slice\(.*?\)", "", path)) for path in paths)
    return next((int(number[1]) for number in numbers if number), None)


def _count(graph: Graph) -> tuple[int, set[int]]:
    """Operators that Inductor compiles count once for each group of them between other launches."""
    launches, layers = 0, set()
    # How many launches that are not Inductor's lie on the longest way to each node.
    depths: dict[Node, int] = {}
    groups: set[int] = set()
    for node in graph.nodes:
        runner = runner_of(node, force=True)
        depth = max((depths[earlier] for earlier in node.all_input_nodes), default=0)
        depths[node] = depth + (runner not in (None, VIEW, INDUCTOR))
        if runner in (None, VIEW) or (layer := _layer(node)) is None:
            continue
        layers.add(layer)
        if runner != INDUCTOR:
            launches += _LAUNCHES.get(our_op(node), 1) + 2 * _has_latent(node)
        elif depth and is_tensor(node) and value(node).is_floating_point():
            groups.add(depth)
    return launches + len(groups), layers


def launches_per_layer(model: Any, tokens: torch.Tensor) -> float | None:
    """For one row and a static cache. None if the model has no such step in one graph."""
    counts = []

    def count(module: Any, *args: Any, **kwargs: Any) -> Any:
        counts.append(_count(module.graph))
        return inductor.skip_codegen(module)

    def backend(module: Any, inputs: Any) -> Any:
        compile_graph(module, inputs, None, {"ntops.force": True}, Report(), count)
        return module.forward

    torch.compiler.reset()
    try:
        model = copy.deepcopy(model)
        cache = require_module("transformers").StaticCache(model.config, max_cache_len=8)
        arguments = cache_argument(model, cache) | {"use_cache": True}
        model(tokens[:1, :3], **arguments)
        step = torch.compile(model, backend=backend, fullgraph=True)
        step(tokens[:1, 3:4], **arguments)
    except Exception:  # Each family refuses a static cache in its own way.
        return None
    launches, layers = counts[-1]
    return round(launches / len(layers), 1) if layers and cache.layers else None
