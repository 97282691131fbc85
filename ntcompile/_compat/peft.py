"""What is known of the insides of PEFT's LoRA. Only a model that has adapters imports this."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Any

from peft import LoraModel, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

BASE = "__base__"
# The layers that look at the active adapter.
ADAPTED = BaseTunerLayer, AuxiliaryTrainingWrapper
# These add `lora_B(lora_A(dropout(x))) * scaling` to their base layer's result.
_LINEAR_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
}


def is_linear_lora(kind: type) -> bool:
    """A wrapper may have taken the function's names, but not its globals."""
    forward: Any = getattr(kind, "forward", None)
    module = getattr(forward, "__globals__", {}).get("__name__")
    return (module, getattr(forward, "__qualname__", None)) in _LINEAR_FORWARDS


def takes_adapter_names(wrapper: Any) -> bool:
    return isinstance(wrapper, PeftModel) and isinstance(wrapper.base_model, LoraModel)


def check_names(wrapper: Any, names: Sequence[str]) -> None:
    """PEFT's errors for an unknown adapter, and for a model that is training. This is slow."""
    with wrapper.base_model._enable_peft_forward_hooks(adapter_names=names):
        pass


def check_rows(layer: Any, rows: Sized, names: Sequence[str]) -> None:
    """Its errors for a wrong count, a merged adapter and DoRA. Its own call would leave hooks."""
    layer._check_forward_args(rows, adapter_names=names)
