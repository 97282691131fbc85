"""Who runs each operator of a graph."""

from __future__ import annotations

from collections import Counter

from torch.fx import Graph, Node

from ntcompile._compat.fx import OperatorBase, auto_functionalized_v2
from ntcompile._compat.inductor import is_fallback
from ntcompile.fx.nodes import aten, calls, is_backward, is_tensor, item_of, value
from ntcompile.fx.our_ops import called
from ntcompile.fx.views import is_view
from ntcompile.ops import OPS
from ntcompile.passes.ranking import example_call
from ntcompile.report import INDUCTOR, LIBRARY, NINETOOTHED, VIEW
from ntcompile.runtime import library_reason

_LIBRARY_OPERATORS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)


def runner_of(node: Node, force: bool) -> str | None:
    """None for a node that is no operator of the forward."""
    target, computes = called(node), is_tensor(node) or isinstance(value(node), (list, tuple))
    if not (isinstance(target, OperatorBase) and computes) or is_backward(node):
        return None
    if target in OPS:
        is_plain = node.target is target
        reason = is_plain and library_reason(example_call(node), inside_op=True, force=force)
        return LIBRARY if reason else NINETOOTHED
    if is_view(node) or getattr(target, "is_view", False) or _stores_in_place(node):
        return VIEW
    return LIBRARY if is_fallback(target) or calls(node, *_LIBRARY_OPERATORS) else INDUCTOR


def _stores_in_place(node: Node) -> bool:
    """A `copy_` that only records what one of our kernels has already written."""
    return calls(node, aten.copy_) and bool(item_of(node.args[1], None, auto_functionalized_v2))


def count_operators(graph: Graph, force: bool) -> Counter[tuple[str, str]]:
    """The forward's calls, by operator and by who runs it."""
    runners = ((called(node), runner_of(node, force)) for node in graph.nodes)
    return Counter(
        (str(getattr(target, "overloadpacket", target)), runner)
        for target, runner in runners
        if runner
    )
