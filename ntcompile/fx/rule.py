"""A rule, what it returns, and the checks that matches share."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.fx import FakeTensor, is_transformed
from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.nodes import FLOATS, argument, dtype, is_tensor, is_training, shape, value
from ntcompile.fx.search import first_input, users
from ntcompile.fx.sizes import hint
from ntcompile.fx.views import holds, is_cast, is_widening, view_root
from ntcompile.ops.devices import runs_on

# These take a subgraph that must stay pointwise.
_POINTWISE_CALLERS = {"associative_scan", "flex_attention", "flex_gemm", "foreach_map"}


class Decline(Exception):
    """A near miss. The message completes "it was left to Inductor because ..."."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Decline(reason)


@dataclasses.dataclass(kw_only=True)
class Match:
    """The subgraph from `inputs` to `root`, and how to put an op in its place."""

    root: Node
    # The data comes first: its dtype is a precision that the formula may round to.
    inputs: Sequence[Node | None] = ()
    rewrite: Callable[[Editor], None]
    # Further results of the subgraph, in a backward pass.
    gradients: Sequence[Node] = ()
    # Why a part that the rule usually takes in is left to Inductor.
    left_out: str | None = None

    def interior(self) -> set[Node]:
        """The tensors between the inputs and the root, both ends left out."""
        inputs = [node for node in self.inputs if node is not None]
        origins = set(map(view_root, inputs))
        found: set[Node] = set()
        pending = [node for end in (self.root, *self.gradients) for node in end.all_input_nodes]
        while pending:
            node = pending.pop()
            is_number = not isinstance(value(node), (torch.Tensor, list, tuple))
            if node in found or is_number or view_root(node) in origins:
                continue
            if not any(same_values(node, known_input) for known_input in inputs):
                found.add(node)
                pending += node.all_input_nodes
        return found


class Stage(enum.IntEnum):
    """When a rule runs. The first stage sees Dynamo's graph, and the others functional ATen."""

    PRESERVE = enum.auto()
    PATTERN = enum.auto()
    PREPARE = enum.auto()
    FUSION = enum.auto()
    CLEAN_UP = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """`match` is tried at each call of `anchors`, and does not change the graph.

    It returns a `Match`, or None where nothing looks alike. At a near miss it raises `Decline`.
    """

    name: str
    stage: Stage
    anchors: tuple[Any, ...]
    match: Callable[[Node], Match | None]
    # False for a rule among the patterns that only respells a subgraph.
    fuses: bool = True

    @property
    def is_reported(self) -> bool:
        """Whether it has a count in `explain`."""
        return self.fuses and self.stage not in (Stage.PREPARE, Stage.CLEAN_UP)


def require_supported(tensors: Iterable[torch.Tensor], floats: bool = True) -> None:
    """The kernels must be able to read these tensors together."""
    devices = set()
    for tensor in tensors:
        devices.add(tensor.device)
        require(not floats or tensor.dtype in FLOATS, f"the kernels do not take {tensor.dtype}")
        require(tensor.layout == torch.strided, f"the kernels do not take {tensor.layout}")
        sizes = [hint(size) for size in tensor.shape]
        require(0 not in sizes, "a tensor is empty")
        require(all(size is None or size < 2**31 for size in sizes), "a dimension exceeds 2^31")
    require(len(devices) == 1, "its tensors are on several devices")
    device = devices.pop()
    require(runs_on(device), f"the kernels do not run on {device}")


def require_room_for_a_kernel(node: Node) -> None:
    callers = {str(target) for _, target in node.meta.get("source_fn_stack") or ()}
    for caller in callers & _POINTWISE_CALLERS:
        raise Decline(f"it is in a function that {caller} compiles into its own kernel")


def require_no_gradients(node: Node) -> None:
    require(not is_training(node.graph), "gradients are on; call the model under torch.no_grad()")


def require_plain_autograd(node: Node, operands: Iterable[torch.Tensor]) -> None:
    """An op in Dynamo's graph has one backward formula, for plain tensors."""
    tensors = [value(node), *operands]
    transformed = is_transformed(tensors, node.graph)
    require(not transformed, "it is under a torch.func or forward-mode transform")
    for tensor in tensors:
        require(type(tensor) is FakeTensor, f"it takes a {type(tensor).__name__}")
    gradients = node.graph.find_nodes(op="call_function", target=torch.autograd.grad)
    is_inside = value(node).requires_grad and any(argument(n, 4, "create_graph") for n in gradients)
    require(not is_inside, "the graph takes a gradient with `create_graph=True`")


def require_private(nodes: Iterable[Node], within: set[Node], what: str) -> None:
    escapes = any(user not in within for node in nodes for user in users(node))
    require(not escapes, f"{what} also used elsewhere")


def require_same_precision(match: Match) -> None:
    """A kernel computes in float32, and skips roundings to the data's or the result's type."""
    data: Any = match.inputs[0]
    for node in match.interior():
        if not (is_tensor(node) and shape(node) and value(node).is_floating_point()):
            continue
        require(dtype(node) in FLOATS, f"it computes in {dtype(node)}")
        if is_cast(node) and value(first_input(node)).is_floating_point() and not is_widening(node):
            ends = (dtype(data), dtype(match.root))
            harmless = any(holds(dtype(node), end) for end in ends) or ends[1] not in FLOATS
            require(harmless, f"it rounds to {dtype(node)} part of the way")
