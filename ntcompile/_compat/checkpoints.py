"""What loading needs of transformers that is private: how a checkpoint's names become a model's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations import moe

_STACKINGS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Place(NamedTuple):
    """Where a checkpoint's tensor goes."""

    parameter: str
    # Its name with the model's prefixes, before any tensors are joined.
    renamed: str
    # Whether it is one expert's, and then which of the `parts` that are joined along the rows.
    is_stacked: bool = False
    part: int = 0
    parts: int = 1
    # Any other steps by which transformers would change it.
    steps: tuple[str, ...] = ()


class Names:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def place_of(self, name: str) -> Place | None:
        scope = self._prefix, self._state
        parameter, pattern = rename_source_key(name, self._renamings, self._converters, *scope)
        if parameter not in self._state:
            return Place(name, name) if name in self._state else None
        if pattern is None:
            return Place(parameter, parameter)
        renamed, _ = rename_source_key(name, self._renamings, [], *scope)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        steps, patterns = (
            [type(s).__name__ for s in converter.operations],
            converter.source_patterns,
        )
        if steps in _STACKINGS:
            return Place(parameter, renamed, True, patterns.index(pattern), len(patterns))
        return Place(parameter, renamed, steps=tuple(s for s in steps if s != "Transpose"))


def expect_unused(model: Any, names: Iterable[str]) -> None:
    """Keep the tensors whose names begin so out of transformers' report."""
    patterns = {f"^{re.escape(name)}" for name in names}
    model._keys_to_ignore_on_load_unexpected = {
        *patterns,
        *(model._keys_to_ignore_on_load_unexpected or ()),
    }


def finish_loading(model: Any) -> None:
    """Saving is to restore the names of tensors, but not to take apart what was never joined."""
    kept = [each for each in model._weight_conversions if isinstance(each, WeightRenaming)]
    model._weight_conversions = kept
    with contextlib.suppress(AttributeError):
        del model._keys_to_ignore_on_load_unexpected


def dtype_of(model: Any, name: str, planned: torch.dtype) -> torch.dtype:
    """A model may keep some of its parameters in float32."""
    kept = model._get_dtype_plan(planned).items()
    return next(
        (dtype for part, dtype in kept if re.search(part.replace("*", ".*"), name)), planned
    )


def saves_only_adapters(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def grouped_mm(rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """torch's own, or transformers' loop where that has no kernel."""
    return moe._grouped_mm(rows, stack, ends)


def post_expert_norm(module: Any, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    """transformers 5.17 has no such experts."""
    has_norm = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm(rows, experts) if has_norm else rows
