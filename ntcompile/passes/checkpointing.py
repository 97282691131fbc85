"""Have a selective checkpoint policy save our ops where it saves those that they replace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ntcompile._compat.dynamo import graph_modules, wrap_checkpoint_policy
from ntcompile.fx.nodes import aten
from ntcompile.fx.training import SAVING
from ntcompile.ops import LinearCrossEntropy, Sdpa
from ntcompile.patterns.attention.library import SDPA_KERNELS


def _sdpa_calls(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    call = Sdpa.from_arguments(args)
    if call.is_composite:
        return [(aten.bmm.default, call.query, call.key.mT)]
    return [(kernel.default, call.query, call.key, call.value) for kernel in SDPA_KERNELS]


def _matmul_calls(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    call = LinearCrossEntropy.from_arguments(args)
    biased = [] if call.bias is None else [(aten.addmm.default, call.bias, call.x, call.weight.T)]
    return [*biased, (aten.mm.default, call.x, call.weight.T)]


# The calls that eager might have made in the place of each op.
_EAGER_CALLS = {Sdpa.overload: _sdpa_calls, LinearCrossEntropy.overload: _matmul_calls}


def _asking_about_eager(policy: Callable[..., Any]) -> Callable[..., Any]:
    def translated(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op not in _EAGER_CALLS:
            return policy(context, op, *args, **kwargs)
        for call in _EAGER_CALLS[op](args):
            verdict = policy(context, *call)
            if verdict in SAVING:
                break
        return verdict

    return translated


def follow_policy(module: GraphModule) -> None:
    graphs = (inner.graph for inner in graph_modules(module))
    if any(g.find_nodes(op="call_function", target=op) for g in graphs for op in _EAGER_CALLS):
        wrap_checkpoint_policy(module, _asking_about_eager)
