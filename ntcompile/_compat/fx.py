"""What reading and editing graphs needs of torch's internals."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher

# How AOTAutograd describes the inputs and the outputs of its graphs.
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    PlainAOTInput,
    SubclassGetAttrAOTInput,
)
from torch._guards import TracingContext, detect_fake_mode

# The functional form of an op that writes in place.
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

# The types of a node's target, and of its value.
from torch._ops import OperatorBase, OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Node

# The functions that symbolic sizes are written in.
from torch.utils._sympy.functions import FloorDiv, Mod


def is_erased(node: Node) -> bool:
    """FX keeps no public record of it."""
    return node._erased


@contextlib.contextmanager
def faking(example: Any) -> Iterator[None]:
    """Run operators on the fake tensors of `example`'s graph as tracing did."""
    # Dynamo's example values belong to an earlier mode than the one that is current.
    mode: Any = example.fake_mode if isinstance(example, FakeTensor) else detect_fake_mode(example)
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def expression_of(number: Any) -> Any:
    """A symbolic number or condition in sympy."""
    return number.node.expr


def shape_env_of(number: Any) -> Any:
    return number.node.shape_env


def as_constant(size: torch.SymInt) -> int | None:
    return size.node.maybe_as_int()


def called_namespace(target: Any) -> str | None:
    """That of an operator or of a packet of them, which has no public name for it."""
    return getattr(target, "_qualified_op_name", "").partition("::")[0] or getattr(
        target, "namespace", None
    )


def parameter_names(target: Any) -> list[str]:
    """An operator's schema has no public name."""
    return [parameter.name for parameter in target._schema.arguments]


def saved_for_backward(output: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that autograd holds for `output`. Its hooks do not fire during a compile."""
    steps: list[Any] = [output.grad_fn]
    for step in steps:
        steps += (earlier for earlier, _ in step.next_functions if earlier and earlier not in steps)
        saved = (getattr(step, name) for name in dir(step) if name.startswith("_saved_"))
        yield from (item for item in saved if isinstance(item, torch.Tensor))


def is_transformed(tensors: list[torch.Tensor], graph: torch.fx.Graph) -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Neither can be asked in public."""
    return bool(
        any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors))
        or torch.autograd.forward_ad._current_level >= 0
        or graph.find_nodes(op="call_function", target=torch._C._enter_dual_level)
    )


def is_module_state(placeholder: Node) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer, which Dynamo marks static."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def switches_grad_mode(node: Node) -> bool:
    """Dynamo writes `no_grad` and `inference_mode` into its graph as these calls."""
    modes = torch.autograd.grad_mode
    switches = torch._C._set_grad_enabled, modes._enter_inference_mode, modes._exit_inference_mode
    return node.target in switches


def _marks(size: torch.SymInt) -> list[Any]:
    """What `mark_dynamic` demands of the symbols of `size`."""
    symbols = size.node.expr.free_symbols
    return [
        constraint
        for tracked in size.node.shape_env.tracked_fakes or ()
        for declared, constraint in zip(
            getattr(tracked.fake, "shape", ()),
            getattr(tracked.symbolic_context, "constraint_sizes", None) or (),
        )
        if constraint is not None
        and not constraint.warn_only
        and isinstance(declared, torch.SymInt)
        and not symbols.isdisjoint(declared.node.expr.free_symbols)
    ]


def is_marked_dynamic(size: torch.SymInt) -> bool:
    """If so, a guard that makes it a constant is an error."""
    return bool(_marks(size))


def has_declared_range(size: torch.SymInt) -> bool:
    """Whether `mark_dynamic` gave a range to a symbol of `size`. Narrowing it is an error."""
    from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

    return any(isinstance(mark, StrictMinMaxConstraint) for mark in _marks(size))


def range_of(size: torch.SymInt) -> Any:
    return size.node.shape_env.bound_sympy(size.node.expr)


def input_place(placeholder: Node) -> int | None:
    """The input of Dynamo's graph that this one of AOTAutograd's is, or is a part of."""
    origin = placeholder.meta.get("desc")
    while isinstance(origin, SubclassGetAttrAOTInput):
        origin = origin.base
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def returns_only_new_tensors(graph: torch.fx.Graph) -> bool:
    """Whether the outputs of AOTAutograd's graph are those of Dynamo's, with no view to remake."""
    facts: Any = TracingContext.get().fw_metadata
    kinds = [output.output_type.name for output in facts.output_info]
    has_no_more = len(graph.output_node().args[0]) == len(kinds)  # type: ignore[arg-type]
    return has_no_more and set(kinds) <= {"non_alias", "unsafe_view_alias"}
