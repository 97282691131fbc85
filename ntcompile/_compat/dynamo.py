"""What the backend and `explain` need of Dynamo's internals."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo import config, eval_frame, pgo
from torch._dynamo.exc import (
    FailOnRecompileLimitHit,
    TensorifyScalarRestartAnalysis,
    TorchDynamoException,
)
from torch._dynamo.source import DictGetItemSource, GetItemSource, LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, is_concrete_int
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

# A backend is named through Dynamo alone.
register_backend = torch._dynamo.register_backend
maybe_mark_dynamic = torch._dynamo.maybe_mark_dynamic
# Tells the tracer that a condition on sizes holds.
check = torch._check

CompileError, RecompileLimitHit = TorchDynamoException, FailOnRecompileLimitHit
_copies = itertools.count()


class FloatInput(NamedTuple):
    """A Python float that Dynamo made an input of the graph, and its present value."""

    symbol: str
    source: str
    value: float
    is_argument: bool


def graph_modules(module: GraphModule) -> list[GraphModule]:
    """Dynamo's graph and its subgraphs, such as a checkpointed block."""
    return [inner for inner in module.modules() if isinstance(inner, GraphModule)]


def copy_input(placeholder: Node, graph: Graph) -> Node:
    """Dynamo keeps an input's source in an attribute, which `node_copy` leaves out."""
    copy = graph.node_copy(placeholder)
    vars(copy).update({k: v for k, v in vars(placeholder).items() if k not in vars(copy)})
    return copy


def with_graph(module: GraphModule, graph: Graph) -> GraphModule:
    """Another of Dynamo's graphs for the same inputs, with all that Dynamo notes on its module."""
    other = GraphModule(module, graph)
    vars(other).update({k: v for k, v in vars(module).items() if k not in vars(other)})
    other.meta.update(module.meta)
    return other


def float_input(placeholder: Node) -> FloatInput | None:
    """Such a float is a tensor that remembers its symbol."""
    number = getattr(placeholder.meta.get("example_value"), "item_memo", None)
    if not isinstance(number, torch.SymFloat) or number.node.hint is None:
        return None
    source = holder = placeholder.meta["grapharg"].source
    while isinstance(holder, (DictGetItemSource, GetItemSource)):  # As in `*args` and `**kwargs`.
        holder = holder.base
    # A variable of an enclosing function is a local too.
    is_argument = isinstance(holder, LocalSource) and holder.is_input
    return FloatInput(str(number.node._expr), repr(source), number.node.hint, is_argument)


def skips_every_frame() -> bool:
    """Newer versions then raise under `fullgraph=True`."""
    return config.disable or _get_current_dispatch_mode() is not None


def recompile_limit() -> int:
    return config.recompile_limit


def is_dynamic_by_default() -> bool:
    """Whether `dynamic=True` is in force. Otherwise a float is an input because it has changed."""
    return not config.assume_static_by_default


def current_frame() -> tuple[int | None, bool] | None:
    """The number of the frame that is being compiled, and whether we meet it for the first time."""
    if (compile_id := CompileContext.current_compile_id()) is None:
        return None
    return compile_id.frame_id, not (compile_id.frame_compile_id or _specialised)


def traced_code() -> types.CodeType | None:
    """The code of the frame that is being compiled."""
    return next(iter(TracingContext.get_traced_code() or ()), None)


# The names that we added to Dynamo's set, which is one for the process and is never emptied.
_specialised: set[str] = set()


def retrace_with_constants(symbols: set[str]) -> NoReturn:
    """Have Dynamo trace the frame again, with a guard on each of these floats."""
    _specialised.update(symbols - TensorifyState.force_specializations)
    TensorifyState.force_specializations.update(symbols)
    raise TensorifyScalarRestartAnalysis


def specialise(module: GraphModule, symbols: Iterable[str]) -> set[str]:
    """Make guarded constants of the floats that the frame was traced again for, and name them."""
    wanted = set(filter(TensorifyState.should_specialize, symbols))
    for inner in graph_modules(module) if wanted else ():
        for read in inner.graph.find_nodes(op="call_method", target="item"):
            number = read.meta.get("example_value")
            if isinstance(number, torch.SymFloat) and str(number.node._expr) in wanted:
                read.replace_all_uses_with(guard_scalar(number))  # type: ignore[arg-type]
                inner.graph.erase_node(read)
                inner.recompile()
    return wanted


@contextlib.contextmanager
def forgetting_constants() -> Iterator[None]:
    """Once a graph is done, a float of the same name in another function is free again."""
    retraces = False
    try:
        yield
    except TensorifyScalarRestartAnalysis:
        retraces = True
        raise
    finally:
        if not retraces:
            TensorifyState.force_specializations.difference_update(_specialised)
            _specialised.clear()


def wrap_checkpoint_policy(module: GraphModule, wrap: Callable[[Any], Any]) -> None:
    """If `module` is a selectively checkpointed block, have it follow `wrap(policy)`."""
    if (make_contexts := module.meta.get("_checkpoint_context_fn")) is None:
        return

    def wrapped_contexts() -> Any:
        contexts = make_contexts()
        for context in contexts:
            if hasattr(context, "policy_fn"):
                context.policy_fn = wrap(context.policy_fn)
        return contexts

    # AOTAutograd's cache knows a policy by this, which is inside any `functools.partial`.
    for holder in (make_contexts, getattr(make_contexts, "func", None)):
        if hasattr(holder, "cache_hash"):
            wrapped_contexts.cache_hash = holder.cache_hash  # type: ignore[attr-defined, union-attr]
    module.meta["_checkpoint_context_fn"] = wrapped_contexts


def _use_eager_checkpoints(module: GraphModule) -> None:
    """Dynamo's only tag their blocks for AOTAutograd, and fail in eager if one takes a gradient."""
    for inner in graph_modules(module):
        for node in inner.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
        inner.recompile()


def without_aot_autograd(module: GraphModule) -> Callable[..., Any]:
    """Runs the graph in eager, and has Dynamo trace what follows it as after a compiled one."""
    _use_eager_checkpoints(module)
    outputs: Any = module.graph.output_node().args[0]
    dynamic_dims = [
        (place, dim)
        for place, node in enumerate(outputs)
        for dim, size in enumerate(getattr(node.meta.get("example_value"), "shape", ()))
        if not is_concrete_int(size)
    ]

    def run(*inputs: Any) -> Any:
        results = module.forward(*inputs)
        for place, dim in dynamic_dims:
            maybe_mark_dynamic(results[place], dim)
        return results

    return run


def uncompiled(model: Any) -> Any:
    """What was given to `torch.compile`, if `model` is its result."""
    is_compiled_module = isinstance(model, eval_frame.OptimizedModule)
    return eval_frame.innermost_fn(model._orig_mod if is_compiled_module else model)


def with_its_own_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy whose graphs count towards no other's limit. Dynamo keeps them with the code."""
    name = f"{function.__name__}_{next(_copies)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


def only_calls_forward(module: torch.nn.Module) -> bool:
    """A module's hooks cannot be listed in public."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = torch.nn.modules.module
    return type(module).__call__ is torch.nn.Module.__call__ and not any(
        getattr(module, name) or getattr(everywhere, f"_global{name}") for name in hooks
    )


@contextlib.contextmanager
def apart_from_other_compiles() -> Iterator[Callable[[], None]]:
    """Compile with no history of sizes, and leave none. The backend calls what this yields.

    Dynamo keeps both its entries and the sizes that it has seen with the code of each frame.
    """
    had_entries: dict[types.CodeType, bool] = {}

    def note_frame() -> None:
        if code := traced_code():
            had_entries.setdefault(code, bool(eval_frame._debug_get_cache_entry_list(code)))

    history, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield note_frame
    finally:
        pgo._CODE_STATE = history
        for code, in_use in had_entries.items():
            if not in_use:
                eval_frame.reset_code(code)
