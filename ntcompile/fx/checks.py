"""The conditions that many rules share. Each declines with its reason."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.fx import FakeTensor, is_transformed
from ntcompile.fx.motion import late_inputs
from ntcompile.fx.nodes import FLOATS, argument, dtype, is_tensor, is_training, shape, value
from ntcompile.fx.rule import Decline, Match, require
from ntcompile.fx.search import first_input, users
from ntcompile.fx.sizes import hint
from ntcompile.fx.views import holds, is_cast, is_widening
from ntcompile.ops.devices import runs_on

GRADIENTS_ARE_ON = "gradients are on, and it is fused only in inference"
# These take a subgraph that must stay pointwise.
_POINTWISE_CALLERS = {"associative_scan", "flex_attention", "flex_gemm", "foreach_map"}


def require_supported(*operands: Node | torch.Tensor | None, floats: bool = True) -> None:
    """The kernels must be able to read these tensors together."""
    devices = set()
    for tensor in (value(x) if isinstance(x, Node) else x for x in operands if x is not None):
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
    require(not is_training(node.graph), GRADIENTS_ARE_ON)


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


def require_ready(needed: Iterable[Node | None], place: Node, reason: str) -> list[Node]:
    """What must move for `needed` to be ready at `place`."""
    if (late := late_inputs(needed, place)) is None:
        raise Decline(reason)
    return late
