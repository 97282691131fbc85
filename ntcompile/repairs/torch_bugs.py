"""The small repairs. Each names the private parts of torch that it needs."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._inductor.dependencies import StarDep, WeakDep
from torch.fx import GraphModule, Node
from torch.utils import _config_module

from ntcompile._compat.dynamo import FloatInput, float_input, specialise
from ntcompile._compat.overrides import patched
from ntcompile.repairs import repair


@repair("torch", fixed_by=None)
def caching_only_if_sound(module: GraphModule) -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd's cache loses the guard on a float that it specialises, as in `x ** power`."""
    if any(map(float_input, module.graph.find_nodes(op="placeholder"))):
        return functorch_config.patch(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        )
    return contextlib.nullcontext()


@repair("torch", fixed_by=None)
def specialise_overlooked(
    module: GraphModule, floats: dict[int, FloatInput]
) -> dict[int, FloatInput]:
    """Dynamo fails to make a constant of a float that a subgraph reads. Returns the others."""
    overlooked = specialise(module, (found.symbol for found in floats.values()))
    return {index: found for index, found in floats.items() if found.symbol not in overlooked}


@repair("torch", fixed_by="2.12")
@functools.cache
def allow_compiling_in_any_thread() -> None:
    """Without a GPU, torch 2.11 crashes once the first thread that ever traced has ended.

    That thread registered a stand-in for CUDA's device guard, which lives in its own storage.
    """
    if torch.cuda.is_available():
        return None
    register = torch._C._ensureCUDADeviceGuardSet  # type: ignore[attr-defined]
    if threading.current_thread() is threading.main_thread():  # It may never trace.
        return register()
    is_registered = threading.Event()

    def register_for_good() -> None:
        register()
        is_registered.set()
        threading.Event().wait()

    threading.Thread(target=register_for_good, daemon=True).start()
    is_registered.wait()


# For each call under way, what puts Dynamo's settings back as they were before the first of them.
_restorers: list[Callable[[], None]] = []
_restorers_lock = threading.Lock()


def _restorer_of_settings() -> Callable[[], None]:
    names = "automatic_dynamic_shapes", "assume_static_by_default"
    values = {name: getattr(dynamo_config, name) for name in names}
    frames: Any = torch._C._dynamo.eval_frame
    if has_override := hasattr(frames, "set_eval_frame_override"):
        override = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
        frames.set_eval_frame_override(override)

    def restore() -> None:
        if has_override:
            frames.set_eval_frame_override(override)
        for name in (name for name in names if getattr(dynamo_config, name) != values[name]):
            setattr(dynamo_config, name, values[name])

    return restore


@repair("torch", fixed_by="2.14")
@contextlib.contextmanager
def restoring_dynamos_settings() -> Iterator[None]:
    """A call under `dynamic=False` and `fullgraph=True` patches some for the whole process.

    If two such calls overlap, the patches stay, and nothing after a graph break is compiled again.
    """
    if hasattr(_config_module, "ContextVar"):  # Each thread has its own.
        yield
        return
    with _restorers_lock:
        _restorers.append(_restorers[0] if _restorers else _restorer_of_settings())
    try:
        yield
    finally:
        with _restorers_lock:
            restore = _restorers.pop()
            if not _restorers:
                restore()


@repair("torch", fixed_by="2.12")
def keeping_write_order(inner_compile: Callable[..., Any]) -> Callable[..., Any]:
    """When torch 2.11's C++ backend fuses a write, it forgets the nodes that must come first."""
    from torch._inductor.scheduler import SchedulerNode

    recompute = SchedulerNode.recompute_size_and_body

    def remembering(node: Any, *args: Any, **kwargs: Any) -> None:
        earlier = [dep for dep in node.read_writes.reads if isinstance(dep, (StarDep, WeakDep))]
        recompute(node, *args, **kwargs)
        for dep in earlier:
            node.add_fake_dep(dep)

    return patched(SchedulerNode, recompute_size_and_body=remembering)(inner_compile)


@repair("torch", fixed_by="2.14")
def saving_no_tuples() -> contextlib.AbstractContextManager[None]:
    """Under a memory budget, a call that has several results is saved whole, which raises."""
    if functorch_config.activation_memory_budget == 1:
        return contextlib.nullcontext()
    choose = partitioners.choose_saved_values_set

    def results(node: Node) -> list[Node]:
        return list(node.users) if isinstance(node.meta.get("val"), (tuple, list)) else [node]

    def choose_results(*args: Any, **kwargs: Any) -> list[Node]:
        chosen = choose(*args, **kwargs)
        return list(dict.fromkeys(result for node in chosen for result in results(node)))

    return patched(partitioners, choose_saved_values_set=choose_results)


@repair("torch", fixed_by="2.13")
def give_assertions_a_value(graph: torch.fx.Graph) -> None:
    """Under a memory budget, the partitioner raises on a node that has none."""
    if functorch_config.activation_memory_budget < 1:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg):
            node.meta.setdefault("val", ())
