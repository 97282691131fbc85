"""Drafting heads with the shapes of published ones and random weights."""

from __future__ import annotations

from typing import Any

import torch
from shapes import LARGE, config_of

from ntcompile.heads import DraftHead, Eagle3Head, mtp_head
from ntcompile.heads.eagle3 import Eagle3Config
from ntcompile.heads.qwen import KeptHead, stored_shapes
from ntcompile.heads.weights import Weights

_DRAFT_VOCABULARY = 32000


def eagle3_head(device: str, dtype: torch.dtype, name: str = LARGE) -> DraftHead:
    """One layer of the model's own shape. Its default taps need a model of three layers."""
    layers = config_of(name, num_hidden_layers=1)
    with torch.device(device):
        head = Eagle3Head(Eagle3Config(layers, _DRAFT_VOCABULARY, norm_before_residual=True))
    return head.to(dtype).eval().requires_grad_(False)


def add_mtp_head(model: Any) -> DraftHead:
    """For a Qwen3.5, on its device and in its type. `use_mtp=True` then finds it."""
    shapes = stored_shapes(model).items()
    stored = {name: 0.02 * torch.randn(s, device=model.device) for name, s in shapes}
    model.mtp = KeptHead(model, Weights(stored))
    return mtp_head(model)
