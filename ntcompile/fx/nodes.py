"""What a node calls, and what it holds."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.fx import OpOverload, is_erased
from ntcompile.fx.memo import per_graph
from ntcompile.ops import OPS

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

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


# Their libraries define them when they are imported, which may be never.
GROUPED_MM_FALLBACK = _Named("transformers.grouped_mm_fallback.default")
BITSANDBYTES_GEMM = _Named("bitsandbytes.gemm_4bit.default")
FOREIGN_MATMULS = (GROUPED_MM_FALLBACK, BITSANDBYTES_GEMM)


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


def tensor_pairs(node: Node) -> list[tuple[Node, ...]]:
    """A binary node's operands in both orders, if both are tensors."""
    return list(itertools.permutations(filter(is_tensor, operands(node)), 2))


def item_of(node: Any, index: int | None, *operators: Any) -> Node | None:
    """The call of `operators` that `node` is this result of, or with no `index` any result of."""
    is_item = calls(node, operator.getitem) and index in (None, node.args[1])
    return node.args[0] if is_item and calls(node.args[0], *operators) else None


def slice_of(node: Node) -> tuple[Any, ...]:
    """The dimension, the start and the step of a slice or a selection, or of a scatter to one."""
    first = 2 if calls(node, aten.slice_scatter) else 1
    dim, start = argument(node, first, "dim", 0), argument(node, first + 1, "start") or 0
    numbers = dim, start, argument(node, first + 3, "step", 1)
    return tuple(value(number) if isinstance(number, Node) else number for number in numbers)


def is_index(node: Node) -> bool:
    return dtype(node) in (torch.int32, torch.int64)


def is_integer(number: Any) -> bool:
    """Whether an argument is a Python integer, or a size."""
    return (
        isinstance(value(number), torch.SymInt) if isinstance(number, Node) else type(number) is int
    )


def name_of(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target))


def reduced_dims(node: Node) -> list[int]:
    """The dimensions that a reduction runs over, in order. A number has none."""
    dims, rank = argument(node, 1, "dim"), value(argument(node, 0)).ndim
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def is_last_dim(node: Node, dim: int) -> bool:
    return dim in (-1, value(node).ndim - 1)


def reduces_rows(node: Node) -> bool:
    """Whether a reduction runs over the last dimension alone."""
    return reduced_dims(node) == [value(argument(node, 0)).ndim - 1]


def is_pure(node: Node) -> bool:
    """Whether the node can move or go with no effect but on its own value."""
    if calls(node, operator.getitem, *OPS) or isinstance(value(node), torch.SymInt):
        return node.op == "call_function"
    target = node.target
    return (
        isinstance(target, OpOverload)
        and (target.namespace in ("aten", "prims", "ntcompile") or target in FOREIGN_MATMULS)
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


def calls_of(graph: torch.fx.Graph, *targets: Any) -> Iterable[Node]:
    """The nodes that call `targets`, in order. Those erased along the way are left out."""
    found = [node for node in graph.nodes if calls(node, *targets)]
    return (node for node in found if not is_erased(node))


def source_line(node: Node) -> str:
    """The innermost line outside PyTorch that led to `node`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(outside[-1]) if outside else "an unknown line"
