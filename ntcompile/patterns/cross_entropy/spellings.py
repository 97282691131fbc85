"""The calls of Dynamo's graph, where one step has several spellings, some of them in place.

A string is the name of a method.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ntcompile.fx.nodes import argument, aten, calls


def _function_or_method(*names: str) -> tuple[Any, ...]:
    return (*names, *(getattr(torch, name) for name in names))


MATMULS = (operator.matmul, *_function_or_method("matmul", "mm"))
ADDMM = _function_or_method("addmm")
RESHAPES = (
    *_function_or_method("reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("view", "view_as", "reshape_as"),
)
TRANSPOSES = (
    *_function_or_method("t", "transpose", "swapaxes", "swapdims"),
    *_function_or_method("permute", "movedim", "moveaxis"),
    *(aten.numpy_T, aten.mT),
)
NARROW = _function_or_method("narrow")
COPIES = (
    *_function_or_method("clone"),
    *("contiguous", "float", "double", "half", "bfloat16", "to", "type", "type_as"),
)
TIMES = (operator.mul, operator.imul, "mul_", *_function_or_method("mul", "multiply"))
OVER = (
    *(operator.truediv, operator.itruediv, "div_"),
    *_function_or_method("div", "divide", "true_divide"),
)
PLUS = (operator.add, operator.iadd, "add_", *_function_or_method("add"))
TANH = (F.tanh, "tanh_", *_function_or_method("tanh"))
LOG_SOFTMAX = (F.log_softmax, torch.special.log_softmax, *_function_or_method("log_softmax"))
SOFTMAX = (F.softmax, torch.special.softmax, *_function_or_method("softmax"))
LOGSUMEXP = (torch.special.logsumexp, *_function_or_method("logsumexp"))
LOG = ("log_", *_function_or_method("log"))
SUMS = (operator.sub, F.kl_div, torch.einsum, *_function_or_method("sub", "sum", "mean"))
GATHER = _function_or_method("gather")
TAKE_ALONG_DIM = _function_or_method("take_along_dim")
LAYOUT_QUERIES = ("size", "numel", "stride")


def spells(node: Any, *targets: Any) -> bool:
    return calls(node, *targets) and node.kwargs.get("out") is None


def input_of(node: Node) -> Any:
    return argument(node, 0, "input")


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))
