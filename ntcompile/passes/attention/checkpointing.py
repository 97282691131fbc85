"""Have a selective checkpoint policy that saves SDPA save our attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from ntcompile._compat.dynamo import wrap_checkpoint_policy
from ntcompile.ops import Sdpa
from ntcompile.patterns.attention.library import SDPA_KERNELS

SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, True)


def _asking_about_sdpa(policy: Callable[..., Any]) -> Callable[..., Any]:
    def translated(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is not Sdpa.overload:
            return policy(context, op, *args, **kwargs)
        call = Sdpa.from_arguments(args)
        for kernel in SDPA_KERNELS:
            verdict = policy(context, kernel.default, call.query, call.key, call.value)
            if verdict in SAVING:
                break
        return verdict

    return translated


def follow_policy_for_sdpa(module: GraphModule) -> None:
    inner = (m for m in module.modules() if isinstance(m, GraphModule))
    if any(m.graph.find_nodes(op="call_function", target=Sdpa.overload) for m in inner):
        wrap_checkpoint_policy(module, _asking_about_sdpa)
