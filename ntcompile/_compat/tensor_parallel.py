"""What transformers' tensor parallelism leaves on a module: a `forward` that encloses its style."""

from __future__ import annotations

import enum
from collections import OrderedDict
from typing import Any, NamedTuple

from torch import nn

_SOURCE = "transformers.distributed."
_HOOKS = "_forward_pre_hooks", "_backward_hooks"
_LOCAL_STYLES = {
    "TensorParallelLayer",
    "LocalParamsParallel",
    "MlaKvAProjParallel",
    "PackedColwiseParallel",
    "PackedRowwiseParallel",
    "UnitColwiseParallel",
}


class Role(enum.Enum):
    """What a rank does around the module's own `forward`, which it runs on its shards."""

    LOCAL = enum.auto()
    GATHERS = enum.auto()
    SUMS = enum.auto()
    # It sums, and its bias counts once. The second also cuts its share out of a whole input.
    ROWS = enum.auto()
    ROWS_OF_WHOLE = enum.auto()
    # An embedding that has some of the tokens.
    VOCABULARY = enum.auto()


class Style(NamedTuple):
    name: str
    group: Any
    # None if we do not know the style.
    role: Role | None


def is_theirs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_SOURCE)


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def local_shard(tensor: Any) -> nn.Parameter:
    return nn.Parameter(tensor._local_tensor, requires_grad=False)


def _role(style: Any, module: nn.Module) -> Role | None:
    name, is_embedding = type(style).__name__, isinstance(module, nn.Embedding)
    if not (is_theirs(style) and getattr(style, "use_local_output", True)):
        return None
    if name in _LOCAL_STYLES:
        return Role.LOCAL
    if name == "AllReduceParallel":
        return Role.SUMS
    if name == "MoeExpertsParallel":
        return Role.SUMS if any(map(is_dtensor, module.parameters())) else Role.LOCAL
    if name == "EmbeddingParallel":
        return Role.GATHERS if style.shard_dim else Role.VOCABULARY
    if name == "ColwiseParallel" and style.input_layouts.is_replicate():
        return Role.GATHERS if style.output_layouts.is_replicate() else Role.LOCAL
    if name == "RowwiseParallel" and style.output_layouts.is_replicate():
        is_whole = style.input_layouts.is_replicate()
        return Role.VOCABULARY if is_embedding else Role.ROWS_OF_WHOLE if is_whole else Role.ROWS
    return None


def has_style(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return getattr(forward, "__name__", None) == "tp_forward" and is_theirs(forward)


def style_of(module: nn.Module) -> Style:
    forward = vars(module)["forward"]
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__))
    style, mesh, inner = (cells[n].cell_contents for n in ("self", "mesh", "original_forward"))
    is_plain = getattr(inner, "__func__", None) is type(module).forward
    group = mesh.get_group("tp" if mesh.ndim > 1 else None)
    return Style(type(style).__name__, group, _role(style, module) if is_plain else None)


def has_gradient_hooks(module: nn.Module) -> bool:
    """Those that sum the gradients of a weight which every rank has whole."""
    own = vars(module)
    return any(is_theirs(hook) for name in _HOOKS for hook in own[name].values())


def remove_gradient_hooks(copy: nn.Module) -> None:
    own = vars(copy)
    for name in _HOOKS:
        own[name] = OrderedDict(item for item in own[name].items() if not is_theirs(item[1]))
