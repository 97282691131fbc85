"""F.scaled_dot_product_attention  ->  ntcompile::sdpa, in Dynamo's graph

AOTAutograd would turn the call into one of several device-specific ops, or into its formula.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from ntcompile.fx.nodes import aten, calls
from ntcompile.fx.rule import Match, Rule, require, require_supported
from ntcompile.fx.sizes import unify
from ntcompile.fx.views import memory_order, same_strides
from ntcompile.ops import Sdpa
from ntcompile.ops.base import strides_in_order
from ntcompile.patterns.attention.limits import require_heads, slower_sdpa

_SDPA = (torch.nn.functional.scaled_dot_product_attention, aten.scaled_dot_product_attention)
_PARAMETERS = (
    "query",
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def sdpa_calls(module: GraphModule) -> Iterator[Node]:
    """Those in subgraphs too, such as a checkpointed block."""
    for graph_module in module.modules():
        if isinstance(graph_module, GraphModule):
            yield from (node for node in list(graph_module.graph.nodes) if calls(node, *_SDPA))


def was_declined(node: Node) -> bool:
    """Whether an ATen node comes from a call that the pin saw and left, with its reason."""
    sources = node.meta.get("source_fn_stack") or []
    return any("scaled_dot_product_attention" in str(target) for _, target in sources[-1:])


def _require_plain(tensors: list[torch.Tensor], graph: torch.fx.Graph) -> None:
    transformed = any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors))
    forward_mode = torch.autograd.forward_ad._current_level >= 0 or graph.find_nodes(
        op="call_function", target=torch._C._enter_dual_level
    )
    require(not (transformed or forward_mode), "it is under a torch.func or forward-mode transform")
    for tensor in tensors:
        require(type(tensor) is FakeTensor, f"it takes a {type(tensor).__name__}")


def match(node: Node) -> Match:
    given: dict[str, Any] = dict(zip(_PARAMETERS, node.args)) | dict(node.kwargs)
    query, key, value, mask = (example(given.get(name)) for name in _PARAMETERS[:4])
    result = example(node)
    masks = [] if mask is None else [mask]
    _require_plain([result, query, key, value, *masks], node.graph)
    require_supported([result, query, key, value, *(m for m in masks if m.dtype != torch.bool)])
    require_supported([result, *masks], floats=False)
    require_heads(query, key, value)
    require(
        not any(m.requires_grad and result.requires_grad for m in masks),
        "its mask needs a gradient",
    )
    require(all(m.ndim <= query.ndim for m in masks), "its mask has more dimensions than its query")
    for m in masks:  # Or no band could be proved of a mask that several layers share.
        unify(m.shape[-1:], key.shape[-2:-1])
    # SDPA's own argument parsing has already specialised any of these that was symbolic.
    dropout, causal, scale = (example(given.get(name)) for name in _PARAMETERS[4:7])
    require(not any(isinstance(n, torch.Tensor) for n in (dropout, scale)), "its scale is a tensor")
    require(not dropout, "it uses dropout")
    order = memory_order(result)
    require(
        same_strides(result.shape, result.stride(), strides_in_order(result.shape, order)),
        "its result is padded",
    )

    def rewrite(_: Any) -> None:
        graph, added = node.graph, 4 - query.ndim

        def call(target: Any, *args: Any) -> Node:
            new = graph.call_function(target, args)
            new.meta = {name: item for name, item in node.meta.items() if name != "example_value"}
            return new

        def in_four_dims(tensor: Node) -> Node:
            for _ in range(added):
                tensor = call(aten.unsqueeze.default, tensor, 0)
            return tensor

        with graph.inserting_before(node):
            pinned = Sdpa(
                query=in_four_dims(given["query"]),
                key=in_four_dims(given["key"]),
                value=in_four_dims(given["value"]),
                mask=given.get("attn_mask"),
                upper=0 if causal else None,
                scale=None if scale is None else float(scale),
                from_unmasked_sdpa=mask is None,
                order=[*range(added), *(dim + added for dim in order)],
            )
            output = call(operator.getitem, call(Sdpa.overload, *pinned.arguments().values()), 0)
            for _ in range(added):
                output = call(aten.squeeze.dim, output, 0)
        output.meta = node.meta
        node.replace_all_uses_with(output)
        graph.erase_node(node)

    slower = slower_sdpa(result, key, masked=mask is not None, causal=bool(causal))
    return Match(root=node, inputs=[], rewrite=rewrite, slower=slower)


RULE = Rule("attention", _SDPA, match)
