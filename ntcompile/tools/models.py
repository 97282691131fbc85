"""Load a model that generates text: by a hub name, from a folder, or from a config.json alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ntcompile.dependencies import require_module
from ntcompile.errors import UsageError
from ntcompile.loading import from_pretrained

_LFS_POINTER = b"version https://git-lfs"


def _settings_equal_to(value: Any, settings: Mapping[str, Any]) -> Iterator[str]:
    for name, setting in settings.items():
        if isinstance(setting, Mapping):
            yield from _settings_equal_to(value, setting)
        elif setting == value:
            yield name


def _reason(error: BaseException, config: Any) -> str:
    """The whole message on one line, and then its cause's."""
    reason = " ".join(str(error).split())
    # transformers looks an activation or a kind of RoPE up in a table, and names only the key.
    is_lookup = isinstance(error, KeyError) and error.args and config is not None
    if is_lookup and (names := " or ".join(_settings_equal_to(error.args[0], config.to_dict()))):
        return f"transformers knows no {names} {reason}"
    if not isinstance(error, (OSError, ValueError)):  # The others' messages may be a mere name.
        reason = f"{type(error).__name__}: {reason}"
    if error.__cause__ is not None and (cause := _reason(error.__cause__, config)) not in reason:
        return f"{reason} ({cause})"
    return reason


@contextlib.contextmanager
def blame_the_model(failure: str, config: Any = None) -> Iterator[None]:
    """Around code of transformers: its hub client, configs and models raise errors of any kind."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"{failure}: {_reason(error, config)}") from None


def _auto_class(config: Any) -> Any:
    transformers = require_module("transformers", extra="models")
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if has_images else None


def load_config(source: str) -> Any:
    transformers = require_module("transformers", extra="models")
    is_path = source.endswith(".json") or source.startswith((".", "/", "~"))
    if is_path and not Path(source).exists():
        raise UsageError(f"{source} does not exist")
    from ntcompile.loading.api import adapter_config

    with blame_the_model(f"cannot read a model config from {source}"):
        base = (adapter_config(source) or {}).get("base_model_name_or_path", source)
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)

    if _auto_class(config) is None or config.is_encoder_decoder:
        raise UsageError(f"{source} is a {config.model_type} model, which is not a causal LM")
    # BERT and its kin have a causal head, but are causal only when configured as decoders.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        raise UsageError(f"{source} is a {config.model_type} encoder, which is not a causal LM")
    return config


def random_model(config: Any, device: str, dtype: torch.dtype, attention: str | None = None) -> Any:
    models = _auto_class(config)
    torch.manual_seed(0)
    with torch.device(device):
        return models.from_config(config, dtype=dtype, attn_implementation=attention).eval()


def load_model(source: str, device: str, dtype: torch.dtype, attention: str | None = None) -> Any:
    """The weights are random if `source` is a config file, or a folder that holds nothing else."""
    config, path = load_config(source), Path(source)
    if path.is_file() or (path.is_dir() and [f.name for f in path.iterdir()] == ["config.json"]):
        with blame_the_model(f"cannot build {source}", config):
            return random_model(config, device, dtype, attention)
    options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
    named = getattr(require_module("transformers"), (config.architectures or [""])[0], None)
    if not hasattr(named, "generate"):  # Such as a model without its head, whose weights are tied.
        options["architectures"] = None
    try:
        with blame_the_model(f"cannot load {source}", config):
            return from_pretrained(source, **options).to(device).eval()
    except UsageError as error:
        if pointers := ", ".join(file.name for file in path.glob("*") if _is_lfs_pointer(file)):
            hint = f"These are Git LFS pointers, so run `git lfs pull`: {pointers}"
        elif not any(path.glob("*.safetensors")):
            hint = "To use random weights, pass its config.json"
        else:
            raise
        raise UsageError(f"{str(error).rstrip('.')}. {hint}") from None


def _is_lfs_pointer(file: Path) -> bool:
    return (
        file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(_LFS_POINTER)
    )
