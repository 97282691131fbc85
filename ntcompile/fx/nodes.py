"""What a node is, what it holds, and who uses it."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.fx import Node

from ntcompile._compat.fx import OpOverload, auto_functionalized_v2, is_erased
from ntcompile.fx.memo import per_graph
from ntcompile.ops import OPS, Op

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
OpType = TypeVar("OpType", bound=Op[Any])

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# In a node's `custom` metadata, which tracing passes on: the layer that it came from.
ORIGIN = "ntcompile_origin"

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = str(Path(torch.__file__).parent) + "/"


class _Named:
    """Equals the operator of this name, which need not exist."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __eq__(self, target: object) -> bool:
        return isinstance(target, OpOverload) and str(target) == self.name


# transformers defines it when it is imported, which may be never.
GROUPED_MM_FALLBACK = _Named("transformers.grouped_mm_fallback.default")


def value(node: Node) -> Any:
    """The node's fake tensor, or its symbolic number."""
    # Dynamo's graphs have the second.
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def shape(node: Node) -> list[Any]:
    return list(value(node).shape)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def calls(node: Any, *operators: Any) -> bool:
    """Whether `node` calls one of `operators`, each an overload or a packet of them.

    In Dynamo's graph it may also be a function, or the name of a method.
    """
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return False
    return node.target in operators or getattr(node.target, "overloadpacket", None) in operators


def argument(node: Node, index: int, name: str = "", default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def operands(node: Node) -> list[Any]:
    """A binary node's operands. An `alpha` or a rounding mode makes it another function."""
    plain = len(node.args) == 2 and all(v in (1, None) for v in node.kwargs.values())
    return list(node.args) if plain else []


def reduced_dims(node: Node) -> list[int]:
    """The dimensions that a reduction runs over, in order. A number has none."""
    dims, rank = argument(node, 1, "dim"), value(argument(node, 0)).ndim
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def is_pure(node: Node) -> bool:
    """Whether the node can move or go with no effect but on its own value."""
    if calls(node, operator.getitem, *OPS) or isinstance(value(node), torch.SymInt):
        return node.op == "call_function"
    target = node.target
    return (
        isinstance(target, OpOverload)
        and (target.namespace in ("aten", "prims") or target == GROUPED_MM_FALLBACK)
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not node.is_impure()
    )


def is_size(node: Node) -> bool:
    """Whether `node` reads its operand's layout, and none of its elements."""
    return calls(node, aten.sym_size, aten.sym_stride, aten.sym_numel)


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


@per_graph
def is_training(graph: torch.fx.Graph) -> bool:
    return any(map(is_backward, graph.nodes))


def each_user(node: Node) -> Iterator[Node]:
    """The forward nodes that need this one's elements. There may be thousands."""
    return itertools.filterfalse(_only_backward, node.users)


def users(node: Node) -> list[Node]:
    return list(each_user(node))


def downstream(start: Node, through: Callable[[Node], bool], depth: int) -> Iterator[Node]:
    """The users of `start`, breadth first, and theirs where `through` holds."""
    level = [start]
    for _ in range(depth):
        level = list(dict.fromkeys(user for node in level for user in node.users))
        yield from level
        level = list(filter(through, level))


def _only_backward(node: Node) -> bool:
    # Autograd saves a value through an alias, which is a forward node.
    pending = [node]
    for node in pending:
        if calls(node, aten.alias, aten.detach):
            pending += node.users
        elif not (is_backward(node) or is_size(node)):
            return False
    return True


def follow_single_user(node: Node, through: Callable[[Node], bool]) -> list[Node]:
    """`node`, its only user, that one's only user, and so on while `through` accepts them."""
    chain = [node]
    while True:
        following = list(itertools.islice(each_user(chain[-1]), 2))
        if len(following) != 1 or not through(following[0]):
            return chain
        chain.append(following[0])


def our_op(node: Node) -> type[Op[Any]] | None:
    """The op of ours that `node` calls, directly or in its functional form."""
    target = node.args[0] if calls(node, auto_functionalized_v2) else node.target
    return OPS.get(target) if node.op == "call_function" else None


def as_op(node: Any, op: type[OpType]) -> OpType | None:
    """The call that `node` makes, if it is one of `op`. Its operands are nodes."""
    return op.from_arguments(node.args) if calls(node, op.overload) else None


def producer(node: Node, op: type[OpType]) -> OpType | None:
    """The call of `op` whose first output `node` is."""
    is_first = calls(node, operator.getitem) and node.args[1] == 0
    return as_op(node.args[0], op) if is_first else None


def outputs_of(node: Node) -> dict[int, Node]:
    return {argument(user, 1): user for user in node.users if calls(user, operator.getitem)}


def calls_of(graph: torch.fx.Graph, *targets: Any) -> Iterable[Node]:
    """The nodes that call `targets`, in order. Those erased along the way are left out."""
    found = [node for node in graph.nodes if calls(node, *targets)]
    return (node for node in found if not is_erased(node))


def source_line(node: Node) -> str:
    """The innermost line outside PyTorch that led to `node`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(outside[-1]) if outside else "an unknown line"
