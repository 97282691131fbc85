"""Read the nodes that call our own ops. The operands of such a call are nodes."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

from torch.fx import Node

from ntcompile._compat.fx import auto_functionalized_v2
from ntcompile.fx.nodes import argument, calls, item_of
from ntcompile.ops import OPS, Op

OpType = TypeVar("OpType", bound=Op[Any])


def called(node: Node) -> Any:
    """The operator that `node` calls, directly or in its functional form."""
    return node.args[0] if calls(node, auto_functionalized_v2) else node.target


def our_op(node: Node) -> type[Op[Any]] | None:
    return OPS.get(called(node)) if node.op == "call_function" else None


def call_at(node: Node) -> Any:
    """The call of a node that is known to make one, such as a rule's anchor."""
    return OPS[node.target].from_arguments(node.args)


def as_op(node: Any, op: type[OpType]) -> OpType | None:
    """The call that `node` makes, if it is one of `op`."""
    return op.from_arguments(node.args) if calls(node, op.overload) else None


def producer(node: Any, op: type[OpType]) -> OpType | None:
    """The call of `op` whose first output `node` is."""
    return as_op(item_of(node, 0, op.overload), op)


def outputs_of(node: Node) -> dict[int, Node]:
    return {argument(user, 1): user for user in node.users if calls(user, operator.getitem)}
