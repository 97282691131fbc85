"""The insides of modules and tensors, which have no public names."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

# A tensor's count of updates in place.
version_of = operator.attrgetter("_version")
# Of a module's `vars`: its parameters, buffers and children, and its two kinds of forward hook.
tables_of = operator.itemgetter(
    "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
)


def own_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    return [item for item in vars(module).items() if item[0] not in _BOOKKEEPING]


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
