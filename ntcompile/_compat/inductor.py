"""What the backend and its passes need of Inductor, none of which is public."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config, lowering
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import Match, PatternMatcherPass
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx


def config_patches(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a mode and options stand for, checked as Inductor's backend checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def skip_codegen(module: GraphModule, *_: Any, **__: Any) -> Any:
    """In place of `compile_fx_inner`, for a compile that only runs the passes."""
    return make_boxed_func(module.forward)


def is_fallback(target: Any) -> bool:
    """Whether Inductor calls the operator, and generates no code for it."""
    return target in lowering.fallbacks or target not in lowering.lowerings


def trace(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    """`function` in the operators that Inductor's passes see. Their fake mode must be active."""
    functional = torch.func.functionalize(function)
    return make_fx(functional, select_decomp_table(), _allow_non_fake_inputs=True)(*fakes)


def apply_joint_patterns(module: GraphModule, accepts: Callable[[Match], bool]) -> None:
    """Make now those of Inductor's rewrites of a joint graph that `accepts` lets through."""
    from torch._inductor.fx_passes import joint_graph, post_grad

    # Its patterns are written for a graph that has been through these.
    post_grad.remove_noop_ops(module.graph)
    if config.joint_graph_constant_folding:
        joint_graph.constant_fold_uniform_value(module)
    joint_graph.early_patterns.apply(module.graph)

    def checked(entry: Any) -> Any:
        def check(match: Match) -> bool:
            return accepts(match) and entry.extra_check(match)

        return dataclasses.replace(entry, extra_check=check)

    chosen = PatternMatcherPass()
    for anchor, entries in joint_graph.patterns.patterns.items():
        chosen.patterns[anchor] = [checked(entry) for entry in entries]
    if chosen.apply(module.graph):
        joint_graph.stable_topological_sort(module.graph)


def caching_apart() -> Any:
    """A context or a decorator, under which no graph comes from plain Inductor's cache."""
    settings: Any = torch.compiler.config
    return settings.patch(cache_key_tag=f"{settings.cache_key_tag} ntcompile")
