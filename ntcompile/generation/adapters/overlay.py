"""A model with some of its modules exchanged, which leaves the model itself as it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ntcompile._compat.modules import children_of
from ntcompile.generation.adapters.twins import twin_of


def overlaid(model: Any, modules: Mapping[str, nn.Module]) -> Any:
    """Only the modules on the way to those are copied. The weights are the model's own."""
    if not modules or "" in modules:
        return modules.get("", model)
    below: dict[str, dict[str, nn.Module]] = {}
    for path, module in modules.items():
        name, _, rest = path.partition(".")
        below.setdefault(name, {})[rest] = module
    copy = twin_of(model, {})
    children = children_of(vars(copy))
    children |= {name: overlaid(children[name], inner) for name, inner in below.items()}
    return copy
