"""The kinds of layer in a transformers cache, and the states that a recurrent one holds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

_FIELDS = "conv_states", "recurrent_states"
# They hold keys and values for each token, an indexer's keys, states, or nothing.
_PLAIN_LAYERS = re.compile(
    r"((Dynamic|Static)(SlidingWindow|Indexed)?|Dummy"
    r"|LinearAttention(And(Static)?(Full|SlidingWindow)Attention)?)Layer"
)


def is_plain_layer(layer: Any) -> bool:
    is_stock = type(layer).__module__ == CacheLayerMixin.__module__
    keeps_history = has_slots(layer) and getattr(layer, "record_past", False)
    return is_stock and bool(_PLAIN_LAYERS.fullmatch(type(layer).__name__)) and not keeps_history


def holds_no_keys(layer: Any) -> bool:
    return not isinstance(layer, CacheLayerMixin)


def has_slots(layer: Any) -> bool:
    """A layer of the model that caches nothing, such as a lone MLP, has no states in its own."""
    return isinstance(layer, LinearAttentionLayer) or holds_no_keys(layer)


class Slots(NamedTuple):
    """Which tensors such a layer holds once it has read a token."""

    names: tuple[tuple[str, int], ...]
    has_previous_state: tuple[bool, ...]
    has_keys: bool

    @classmethod
    def of(cls, layer: Any) -> Slots:
        held = ((field, getattr(layer, field, {})) for field in _FIELDS)
        names = tuple((field, i) for field, states in held for i in states if states[i] is not None)
        flags = tuple(getattr(layer, "has_previous_state", {0: False}).values())
        return cls(names, flags, not holds_no_keys(layer))

    def read(self, layer: Any) -> list[Tensor]:
        return [getattr(layer, field)[index] for field, index in self.names]

    def write(self, layer: Any, states: Sequence[Tensor], length: int) -> None:
        """In place, since a compiled step of the caller's may have recorded their addresses."""
        for (field, index), state in zip(self.names, states, strict=True):
            if getattr(layer, field)[index] is None:
                layer.lazy_initialization(**{field: state}, state_idx=index)
            getattr(layer, field)[index].copy_(state)
        if self.names:
            layer.has_previous_state.update(enumerate(self.has_previous_state))
        if self.names and hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)


class StateLayer(LinearAttentionLayer):
    """The model updates `states` in place."""

    def __init__(self, slots: Slots, states: Sequence[Tensor], length: Tensor) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=len(slots.has_previous_state))
        self.length = length
        for (field, index), state in zip(slots.names, states):
            getattr(self, field)[index] = state
            getattr(self, f"is_{field}_initialized")[index] = True
            self.has_previous_state[index] = slots.has_previous_state[index]
            if field == "conv_states":
                self.conv_kernel_size[index] = state.shape[-1]
                self.dtype, self.device = state.dtype, state.device

    def get_seq_length(self) -> Tensor:
        return self.length
