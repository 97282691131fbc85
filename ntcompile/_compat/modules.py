"""The insides of modules and tensors, which have no public names."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

# Where transformers notes the positions of its last call. A step that is given them ignores it.
LEFTOVER = "rope_deltas"
# With that, the attributes that every module has for PyTorch's own use.
_BOOKKEEPING = frozenset([LEFTOVER, *vars(nn.Module())]) - {"training"}

# A tensor's count of updates in place.
version_of = operator.attrgetter("_version")
# Of a module's `vars`.
children_of = operator.itemgetter("_modules")
tensor_tables_of = operator.itemgetter("_parameters", "_buffers")
hook_tables_of = operator.itemgetter("_forward_hooks", "_forward_pre_hooks")


@functools.lru_cache(maxsize=1024)
def own_attributes(names: tuple[str, ...]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    """What gets the values of the others, from the `vars` of a module with these `names`."""
    return operator.itemgetter("training", *(name for name in names if name not in _BOOKKEEPING))


def shallow_copy(module: nn.Module) -> Any:
    """Its children, tensors and attributes can be replaced, with no effect on `module`."""
    copy = object.__new__(type(module))
    tables = {name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")}
    vars(copy).update(vars(module) | tables)
    vars(copy).pop("_compiled_call_impl", None)  # It would call `module`.
    return copy


def module_at(model: nn.Module, path: str) -> Any:
    """`get_submodule`, several times as fast."""
    for name in path.split("."):
        model = children_of(vars(model))[name]
    return model


def global_hooks() -> tuple[dict[int, Any], ...]:
    return nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class WatchedTensor(torch.Tensor):
    """It notes whether anything is computed from it."""

    is_read = False

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, cls):
                argument.is_read = True
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})
