"""Read a model's hidden states. `output_hidden_states` would leave hooks on the model for good."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ntcompile._compat.modules import shallow_copy
from ntcompile.errors import require_support
from ntcompile.generation.adapters.overlay import overlaid

_LAST = -1


class _Tapped:
    """First among a module's bases. It keeps a layer's input, or the decoder's output."""

    tap: int
    tapped_states: dict[int, Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)  # type: ignore[misc]
        self.tapped_states[self.tap] = output[0] if self.tap == _LAST else args[0]
        return output


@functools.lru_cache(maxsize=32)
def _tapped_class(kind: type) -> type:
    return type(kind.__name__, (_Tapped, kind), {"__module__": kind.__module__})


def _tapped(module: Any, tap: int, states: dict[int, Tensor]) -> Any:
    copy = shallow_copy(module)
    copy.__class__, copy.tap, copy.tapped_states = _tapped_class(module.__class__), tap, states
    return copy


def _path_to(model: Any, decoder: Any) -> str:
    """Searched level by level, since a decoder is near the top and has many modules below it."""
    level = [("", model)]
    while not (found := [path for path, module in level if module is decoder]):
        level = [(f"{p}.{n}", child) for p, module in level for n, child in module.named_children()]
    return found[0][1:]


class Taps:
    """`model` is a view of the given one. After its forward, `take` gives the states at `taps`."""

    def __init__(self, model: Any, taps: Sequence[int]) -> None:
        decoder = model.get_decoder()
        require_support(hasattr(decoder, "layers"), "its head cannot find the model's layers")
        # A model runs only as many of its layers as its config says.
        depth = model.config.get_text_config(decoder=True).num_hidden_layers
        count = min(len(decoder.layers), depth)
        self._taps = [_LAST if tap in (_LAST, count) else tap % (count + 1) for tap in taps]
        self._states: dict[int, Tensor] = {}
        layers = {
            f"layers.{tap}": _tapped(decoder.layers[tap], tap, self._states)
            for tap in self._taps
            if tap != _LAST
        }
        tapped = _tapped(overlaid(decoder, layers), _LAST, self._states)
        self.model = overlaid(model, {_path_to(model, decoder): tapped})

    def take(self) -> list[Tensor]:
        all_ran = all(tap in self._states for tap in self._taps)
        require_support(all_ran, "its head reads a layer that the model skips")
        taken = [self._states[tap] for tap in self._taps]
        self._states.clear()  # Or a compiled step would have to return them.
        return taken
