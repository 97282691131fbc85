"""Give a head that was built without memory the weights of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    stored: Mapping[str, Tensor]
    # From the name of a weight and a tensor like it, its values if it is stored quantised.
    unpack: Callable[[str, Tensor], Tensor | None] = lambda *_: None

    def is_plain(self, name: str, place: Tensor) -> bool:
        """Whether it needs only a cast. Quantised weights are integers, or floats of a byte."""
        if (tensor := self.stored.get(name)) is None:
            return False
        return tensor.is_floating_point() == place.is_floating_point() and tensor.itemsize > 1

    @torch.no_grad()
    def fill(self, places: Mapping[str, Tensor]) -> None:
        """Raise a `ValueError` that names the first tensor that does not fit."""
        for name, place in places.items():
            tensor = self.stored[name] if self.is_plain(name, place) else self.unpack(name, place)
            if tensor is not None and tensor.shape == place.shape:
                place.copy_(tensor)
            elif (found := self.stored.get(name)) is None:
                raise ValueError(f"the checkpoint lacks {name}")
            else:
                has, needs = (f"{list(each.shape)} of {each.dtype}" for each in (found, place))
                raise ValueError(f"the checkpoint has {name} as {has}, not {needs}")
