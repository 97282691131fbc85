"""Load a transformers causal LM from a hub name, a folder, or a config.json alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ntcompile.dependencies import require_module
from ntcompile.errors import UsageError


def load_config(source: str) -> Any:
    transformers = require_module("transformers", extra="models")
    is_path = source.endswith(".json") or source.startswith((".", "/", "~"))
    if is_path and not Path(source).exists():
        raise UsageError(f"{source} does not exist")
    try:
        config = transformers.AutoConfig.from_pretrained(source)
    except Exception as error:  # The hub's client and each config class raise their own kinds.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot read a model config from {source}: {reason}") from None

    causal_lms = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in causal_lms or config.is_encoder_decoder:
        raise UsageError(f"{source} is a {config.model_type} model, which is not a causal LM")
    # BERT and its kin have a causal head, but are causal only when configured as decoders.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        raise UsageError(f"{source} is a {config.model_type} encoder, which is not a causal LM")
    return config


def random_model(config: Any, device: str, dtype: torch.dtype, attention: str | None = None) -> Any:
    models = require_module("transformers", extra="models").AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        return models.from_config(config, dtype=dtype, attn_implementation=attention).eval()


def load_model(source: str, device: str, dtype: torch.dtype, attention: str | None = None) -> Any:
    """The weights are random if `source` is a config file, or a folder that holds nothing else."""
    config, path = load_config(source), Path(source)
    if path.is_file() or (path.is_dir() and [f.name for f in path.iterdir()] == ["config.json"]):
        return random_model(config, device, dtype, attention)
    models = require_module("transformers", extra="models").AutoModelForCausalLM
    try:
        model = models.from_pretrained(source, dtype=dtype, attn_implementation=attention)
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        hint = "Pass its config.json to use random weights."
        raise UsageError(f"cannot read the weights of {source}: {reason} {hint}") from None
    return model.to(device).eval()
