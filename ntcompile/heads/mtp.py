"""A model's own multi-token prediction (MTP) head. Its first layer makes every draft."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ntcompile._compat.heads import choose_traceable_layers
from ntcompile.heads.base import DraftHead, require_same, window_of, within_window


class MtpHead(DraftHead):
    taps = (-1,)

    def __init__(self, layer: Any, rope_layer_type: str | None = None) -> None:
        """`layer` is an `MtpLayer` of transformers, with a config of its own."""
        super().__init__()
        choose_traceable_layers(layer.config)
        self.layer, self.window = layer, window_of(layer.config, 0)
        self.rope_options = {"layer_type": rope_layer_type} if rope_layer_type else {}
        self.eval().requires_grad_(False)

    def require_target(self, target: Any) -> None:
        own, text = self.layer.config, target.config.get_text_config(decoder=True)
        require_same("type", own.model_type, text.model_type)
        require_same("hidden size", own.hidden_size, text.hidden_size)

    def features(self, tapped: Sequence[Tensor]) -> Tensor:
        return tapped[0]

    def forward(
        self,
        target: Any,
        tokens: Tensor,
        features: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Cache,
    ) -> Tensor:
        rotary = target.get_decoder().rotary_emb
        # In text, the three axes of a multimodal RoPE are alike.
        axes = positions.expand(3, -1, -1) if hasattr(rotary, "mrope_section") else positions
        rotation = rotary(features, axes, **self.rope_options)
        embeddings, mask = target.get_input_embeddings()(tokens), within_window(mask, self.window)
        # The cache goes by position, as its parameter's name differs between versions.
        return self.layer(embeddings, features, rotation, mask, positions, cache)

    def logits(self, target: Any, features: Tensor) -> Tensor:
        return target.get_output_embeddings()(features)


def place_of_head(model: Any) -> tuple[torch.device, torch.dtype]:
    """The device and the type of the model's last hidden state."""
    weight = model.get_decoder().norm.weight
    return torch.device("cpu") if weight.is_meta else weight.device, weight.dtype
