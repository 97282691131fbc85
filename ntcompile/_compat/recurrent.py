"""The layer of a transformers cache that holds a convolution's inputs or a recurrent state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

_FIELDS = "conv_states", "recurrent_states"


def holds_no_keys(layer: Any) -> bool:
    """A layer of the model that caches nothing, such as a lone MLP, has one of these too."""
    is_recurrent = type(layer) is LinearAttentionLayer and not layer.record_past
    return is_recurrent or type(layer).__name__ == "DummyLayer"


class Slots(NamedTuple):
    """Which tensors such a layer holds once it has read a token."""

    names: tuple[tuple[str, int], ...]
    has_previous_state: tuple[bool, ...]

    @classmethod
    def of(cls, layer: Any) -> Slots:
        held = ((field, getattr(layer, field, {})) for field in _FIELDS)
        names = tuple((field, i) for field, states in held for i in states if states[i] is not None)
        return cls(names, tuple(getattr(layer, "has_previous_state", {0: False}).values()))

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
    """The model updates `states` in place. With none, it starts a text."""

    def __init__(self, slots: Slots, states: Sequence[Tensor], length: Tensor) -> None:
        super().__init__(number_of_states=len(slots.has_previous_state))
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
