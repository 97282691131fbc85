"""Inductor's calls of external kernels, at the moment when it writes them into its wrapper."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.compile_fx import get_static_input_idxs
from torch._inductor.graph import SubgraphLowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

# Given a call's arguments and a set that the calls of one launch order share, its final arguments.
Reviser = Callable[[Sequence[Any], set[Hashable]], Sequence[Any]]
# Given a call's final arguments and keywords, and a dict that the calls of one graph share.
Observer = Callable[[Sequence[Any], dict[str, Any], dict[Any, Any]], None]


def call_externally(
    overload: Any,
    name: str,
    function: Callable[..., Any],
    observe: Observer,
    revise: Reviser | None = None,
) -> None:
    """Have Inductor's Python code call `function` for `overload`, without the dispatcher."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(
            ir.IRNode, ir.TensorBox.create, _Call.create(overload, *args, **kwargs)
        )

    setattr(extern_kernels, name, function)
    _CALLS[overload] = name, observe, revise
    lowering.make_fallback(overload)
    lowering.lowerings[overload] = lower


def is_never_written(operand: Any) -> bool:
    """Whether an emitted operand is a view of a static input that the graph only reads."""
    graph, name = V.graph, operand.get_name()
    if name in graph.mutated_inputs or name in graph.mutated_buffers:
        return False
    if name in graph.constants:
        return True
    if isinstance(graph, SubgraphLowering) or name not in graph.graph_input_names:
        return False
    # Newer versions copy an input that they check for alignment just before its first reader.
    index = graph.graph_input_names.index(name)
    return index in get_static_input_idxs(0) and index not in (graph.inputs_to_check or ())


def layout_of(operand: Any) -> tuple[Any, ...]:
    """An emitted operand's sizes, strides, offset and dtype."""
    layout, simplify = operand.get_layout(), V.graph.sizevars.simplify  # Equal symbols become one.
    sizes, strides = (tuple(map(simplify, part)) for part in (layout.size, layout.stride))
    return sizes, strides, simplify(layout.offset), operand.get_dtype()


def size_hints() -> dict[str, list[int]]:
    """The value of each of the graph's symbols in its example inputs."""
    inputs = (size for size in V.graph.example_inputs or () if isinstance(size, torch.SymInt))
    return {str(size.node.expr): [size.node.hint] for size in inputs if size.node.hint is not None}


_CALLS: dict[Any, tuple[str, Observer, Reviser | None]] = {}


def _launch_order(wrapper: Any) -> set[Hashable]:
    """Calls run in the order of their emission within one wrapper, device and stream."""
    scheduler = V.graph.scheduler
    queue = scheduler.current_device, getattr(scheduler, "current_stream_idx", None)
    return vars(wrapper).setdefault("ntcompile_launch_orders", {}).setdefault(queue, set())


class _Call(ir.FallbackKernel):
    def __str__(self) -> str:
        """Inductor prints an external kernel with all that it reads, at each new operator.

        A model that is external kernels from end to end would take time exponential in its depth.
        """
        return f"{self.op_overload}({', '.join(operand.get_name() for operand in self.inputs)})"  # type: ignore[union-attr]

    __repr__ = __str__

    def codegen(self, wrapper: Any) -> None:
        name, observe, revise = _CALLS[self.op_overload]
        if not V.graph.cpp_wrapper:
            self.python_kernel_name = f"extern_kernels.{name}"
        if revise is not None:
            self._revise_constants(revise, wrapper)
        arguments, keywords = self.unflatten_args(self.inputs, self.constant_args)
        observe(arguments, keywords, vars(wrapper).setdefault("ntcompile_observed", {}))
        outputs: Any = self.outputs
        # The C++ wrapper mistakes a list of one tensor for a tensor, and skips a None.
        if V.graph.cpp_wrapper and len(outputs) == 1 and outputs[0].indices:
            self.outputs = [*outputs, None]
        try:
            super().codegen(wrapper)
        finally:
            self.outputs = outputs

    def _revise_constants(self, revise: Reviser, wrapper: Any) -> None:
        arguments, _ = self.unflatten_args(self.inputs, self.constant_args)
        changes = zip(arguments, revise(arguments, _launch_order(wrapper)), strict=True)
        texts = {old: new for old, new in changes if isinstance(old, str)}
        self.constant_args = tuple(
            texts.get(value, value) if isinstance(value, str) else value
            for value in self.constant_args
        )
