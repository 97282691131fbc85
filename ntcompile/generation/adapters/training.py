"""Hide from the compiled steps that a model is being trained, so that one graph serves each turn.

Dynamo guards on each module's mode, hooks and checkpointing, and on which weights need gradients.
None of that should matter to a step, so the engine runs twins of the modules that differ.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from torch import nn

from ntcompile._compat import training as compat
from ntcompile._compat.modules import tensor_tables_of
from ntcompile.generation.adapters import rope
from ntcompile.generation.adapters.overlay import overlaid, without_leftovers
from ntcompile.generation.adapters.read_only import with_fixed_buffers
from ntcompile.generation.adapters.shards import localised
from ntcompile.generation.adapters.state import modules_of, parameters_of
from ntcompile.generation.adapters.twins import with_twins

# Which weights needed gradients when the engine first met each model. To keep to that, and not to
# one value for all, spares twins to a model that never changes it.
_FIRST_FLAGS: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


class Overlay(rope.Frequencies):
    def applied_to(
        self, model: Any, is_traced: bool = False, layers: Mapping[str, Any] | None = None
    ) -> Any:
        return localised(self.keeping_dtensors(with_layers(model, layers or {}), is_traced))

    def keeping_dtensors(self, model: Any, is_traced: bool = False) -> Any:
        model = super().applied_to(_as_traced(model) if is_traced else _in_eager(model))
        return without_leftovers(with_fixed_buffers(model) if is_traced else model)


def with_layers(model: Any, layers: Mapping[str, nn.Module]) -> Any:
    """A view, which has the model's history."""
    view = overlaid(model, layers)
    _FIRST_FLAGS[view] = _FIRST_FLAGS.get(model, [])
    return view


def _in_eager(model: Any) -> Any:
    """Its modes stay as they are, since the probe must see what they do."""
    chosen = filter(compat.is_unfit_for_eager, modules_of(model))
    return with_twins(model, chosen, compat.remove_training_aids)


def hidden_from_steps(model: Any, modules: list[nn.Module]) -> Hashable:
    """What the steps do not see, though the model's code could read it. None if nothing."""
    flipped = tuple(_flipped(model, modules))
    return flipped if flipped or any(module.training for module in modules) else None


def _flipped(model: Any, modules: list[nn.Module]) -> dict[int, nn.Parameter]:
    """The weights whose `requires_grad` is not what it first was, by their places."""
    weights = parameters_of(modules)
    flags = [weight.requires_grad for weight in weights]
    if len(first := _FIRST_FLAGS.get(model, [])) != len(flags):
        first = _FIRST_FLAGS[model] = flags
    return {
        place: weight
        for place, weight in enumerate(weights if flags != first else ())
        if flags[place] != first[place]
        and type(weight) is nn.Parameter
        and weight.is_floating_point()
        and not weight.is_inference()
    }


def _as_traced(model: Any) -> Any:
    modules, aliases = modules_of(model), {}
    for weight in _flipped(model, modules).values():
        aliases[id(weight)] = alias = nn.Parameter(weight.detach(), not weight.requires_grad)
        vars(alias).update(vars(weight))

    def differs(module: nn.Module) -> bool:
        has_alias = aliases and any(id(w) in aliases for w in module.parameters(recurse=False))
        return module.training or bool(has_alias) or compat.has_training_aids(module)

    def edit(twin: nn.Module) -> None:
        vars(twin)["training"] = False
        compat.remove_training_aids(twin)
        weights, _ = tensor_tables_of(vars(twin))
        weights.update({name: aliases.get(id(weight), weight) for name, weight in weights.items()})

    return with_twins(model, filter(differs, modules), edit)
