"""Find a checkpoint's config and class, and have transformers load it."""

from __future__ import annotations

import contextlib
import copy
import json
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    cached_file,
    find_adapter_config_file,
)

from ntcompile.dependencies import require_module
from ntcompile.loading import heads, quantizer
from ntcompile.loading.files import CheckpointError, require_scheme, require_whole_files

_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# For a config that names no class that transformers has.
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}
_MAX_NAMED = 4


def _only(kwargs: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: kwargs[name] for name in names if name in kwargs}


def adapter_config(source: str, **hub: Any) -> dict[str, Any] | None:
    """The settings of an adapter whose base model lies elsewhere."""
    if Path(source).is_file() or Path(source, hub.get("subfolder") or "", CONFIG_NAME).exists():
        return None
    if (file := find_adapter_config_file(source, **hub)) is None:
        return None
    settings = json.loads(Path(file).read_bytes())
    if not settings.get("base_model_name_or_path"):
        raise CheckpointError(f"the {ADAPTER_CONFIG_NAME} of {source} names no base model")
    return settings


def model_class(config: Any, trust_remote_code: bool | None = None) -> Any:
    name = next(iter(config.architectures or ()), "")
    remote = getattr(config, "auto_map", None) or {}
    if trust_remote_code or not hasattr(transformers, name):
        for auto, path in remote.items():
            if auto.startswith("AutoModel") and path.endswith(f".{name}"):
                return getattr(transformers, auto)
    named = getattr(transformers, name, None)
    if named is not None and isinstance(config, named.config_class):
        return named
    autos = (
        a for a, known in _AUTO_CLASSES.items() if type(config) in getattr(transformers, known)
    )
    return getattr(transformers, next(autos, "AutoModel"))


def _config_of(source: str, kwargs: dict[str, Any]) -> Any:
    """A copy with the settings that `kwargs` override, which are taken out of those."""
    if isinstance(given := kwargs.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(given)
    options = _only(kwargs, *_HUB, "trust_remote_code", "code_revision", "gguf_file")
    config = AutoConfig.from_pretrained(given or source, **options)
    own = kwargs.keys() - options.keys() - {"dtype", "torch_dtype", "quantization_config"}
    if overrides := {name: kwargs.pop(name) for name in own if hasattr(config, name)}:
        config = AutoConfig.from_pretrained(given or source, **options, **overrides)
    return config


def _listed(names: list[str]) -> str:
    others = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return ", ".join(sorted(names)[:_MAX_NAMED]) + others


def _require_loaded(source: str, report: dict[str, Any], may_mismatch: bool) -> None:
    """transformers leaves such tensors at random values."""
    if missing := list(report["missing_keys"]):
        raise CheckpointError(f"{source} lacks {_listed(missing)}")
    shapes = [
        f"{n} as {list(has)}, not {list(needs)}" for n, has, needs in report["mismatched_keys"]
    ]
    if shapes and not may_mismatch:
        raise CheckpointError(f"{source} has {_listed(shapes)}")


def _load_model(source: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    hub = _only(kwargs, *_HUB)
    if (settings := heads.speculator_settings(source, hub, kwargs)) is not None:
        report: dict[str, Any] = {"missing_keys": [], "mismatched_keys": []}
        return heads.load_speculator(source, settings, hub, kwargs), report
    config = _config_of(source, kwargs)
    is_ours = kwargs.get("quantization_config") is None
    if is_ours and quantizer.take_over(config, kwargs.get("key_mapping")):
        is_whole = not any(map(kwargs.get, ("tp_plan", "tp_size", "distributed_config")))
        require_scheme(is_whole, "sharding packed weights among processes")
        kwargs.setdefault("use_kernels", False)  # The hub's kernels read a weight's memory.
    kind = model_class(config, kwargs.get("trust_remote_code"))
    options = kwargs | {"ignore_mismatched_sizes": True, "output_loading_info": True}
    model, report = kind.from_pretrained(source, *args, config=config, **options)
    if not getattr(
        model, "is_quantized", False
    ):  # It has cast the codes, and dropped their scales.
        scales = [key for key in report["unexpected_keys"] if "weight_scale" in key]
        require_scheme(not scales, f"{_listed(scales)} without a quantization_config")
    heads.keep_mtp_head(model, source, hub, kwargs)
    return model, report


def _load_adapted(
    source: str, adapter: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    require_module("peft")
    hub = _only(kwargs, *_HUB) | (kwargs.pop("adapter_kwargs", None) or {})
    name = kwargs.pop("adapter_name", "default")
    kwargs |= {"revision": adapter.get("revision") or "main", "subfolder": ""}
    model = from_pretrained(adapter["base_model_name_or_path"], args, kwargs)
    report = model.load_adapter(source, name, adapter_kwargs=hub, ignore_mismatched_sizes=True)
    return model, report.to_dict()


def from_pretrained(source: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wants_report, hub = kwargs.pop("output_loading_info", False), _only(kwargs, *_HUB)
    may_mismatch = kwargs.get("ignore_mismatched_sizes", False)
    adapter = adapter_config(source, **hub)
    try:
        if adapter is None:
            model, report = _load_model(source, args, kwargs)
        else:
            model, report = _load_adapted(source, adapter, args, kwargs)
    except (SafetensorError, RuntimeError):  # They do not say which file is broken.
        with contextlib.suppress(OSError):
            beside = cached_file(source, ADAPTER_CONFIG_NAME if adapter else CONFIG_NAME, **hub)
            require_whole_files(Path(beside).parent)
        raise
    _require_loaded(source, report, may_mismatch)
    return (model, report) if wants_report else model
