"""A model with some of its modules exchanged, which leaves the model itself as it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ntcompile._compat.modules import LEFTOVER, children_of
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


def without_leftovers(model: Any) -> Any:
    """A step hands back the last call's `rope_deltas`, and would be compiled for their shape."""
    for path, module in {"": model, **children_of(vars(model))}.items():
        if module is not None and vars(module).get(LEFTOVER) is not None:
            twin = twin_of(module, {})
            vars(twin)[LEFTOVER] = None
            model = overlaid(model, {path: twin})
    return model
