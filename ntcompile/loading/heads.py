"""Read drafting heads: an EAGLE-3 checkpoint, and the MTP tensors that transformers drops."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from ntcompile._compat.checkpoints import Place
from ntcompile._compat.heads import checkpoint_files
from ntcompile.heads import qwen
from ntcompile.heads.eagle3 import Eagle3Config, Eagle3Head
from ntcompile.heads.weights import Weights
from ntcompile.loading.files import CheckpointError, Files, require_scheme
from ntcompile.loading.formats import Format, format_of
from ntcompile.loading.quantizer import PackedQuantizer
from ntcompile.loading.targets import Target

_ALGORITHM = "speculators_model_type"
_FILE_OPTIONS = ("variant", "use_safetensors")
# They are often passed to every model alike, and mean nothing to a head.
_IGNORED = ("attn_implementation", "low_cpu_mem_usage", "trust_remote_code")
_HEAD_OPTIONS = {"dtype", "torch_dtype", "device_map", *_FILE_OPTIONS, *_IGNORED}


def _open(source: str, hub: dict[str, Any], kwargs: dict[str, Any], config: Any = None) -> Files:
    options = {name: kwargs.get(name) for name in _FILE_OPTIONS}
    return Files(checkpoint_files(source, hub, config, **options))


def _weights(files: Files, format: Format | None, prefix: str = "") -> Weights:
    def unpack(name: str, like: Tensor) -> Tensor | None:
        if format is None or like.ndim < 2:
            return None
        sources = {(0, 0): (name, Place(name, name))}
        target = Target(name, tuple(like.shape), False, False, sources)
        if not target.keys(files, format):
            return None
        return target.read(files, format, like.device).unpacked(like.dtype)

    keys = (key for key in files.handles if key.startswith(prefix))
    return Weights({key: files.read(key) for key in keys}, unpack)


def keep_mtp_head(model: Any, source: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> None:
    if not (qwen.is_qwen(model) and model.can_generate()) or kwargs.get("gguf_file"):
        return
    quantizer = getattr(model, "hf_quantizer", None)
    format = quantizer.format if isinstance(quantizer, PackedQuantizer) else None
    with _open(source, hub | {"force_download": False}, kwargs, model.config) as files:
        if (weights := _weights(files, format, qwen.PREFIX)).stored:
            model.mtp = qwen.KeptHead(model, weights)


def speculator_settings(
    source: str, hub: dict[str, Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """The config.json of a checkpoint that holds only a head."""
    if kwargs.get("config") or kwargs.get("gguf_file"):
        return None
    settings, _ = PreTrainedConfig.get_config_dict(source, **hub)
    is_unconverted = "draft_vocab_size" in settings and settings.get("num_hidden_layers") == 1
    return settings if _ALGORITHM in settings or is_unconverted else None


def _device_of(device_map: Any) -> torch.device:
    if device_map is None:
        return torch.get_default_device()
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    first, *others = set(device_map.values()) if isinstance(device_map, dict) else [device_map]
    require_scheme(not others and first != "disk", "a head that is not whole on one device")
    return torch.device(first)


def _facts_of_target(settings: dict[str, Any], cache_dir: Any) -> dict[str, Any]:
    """The config of the model that the head names tells most, but is not worth a download."""
    verifier = (settings.get("speculators_config") or {}).get("verifier") or {}
    name, architectures = verifier.get("name_or_path"), verifier.get("architectures") or ()
    if name:
        with contextlib.suppress(Exception):  # The name is only a hint, and may lead anywhere.
            options = {"local_files_only": True, "trust_remote_code": False, "cache_dir": cache_dir}
            config = AutoConfig.from_pretrained(name, **options)
            depth = config.get_text_config(decoder=True).num_hidden_layers
            return {"target_architectures": config.architectures or (), "target_depth": depth}
        # Early releases of speculators wrote this whatever the model was.
        if architectures == ["LlamaForCausalLM"] and "llama" not in name.lower():
            architectures = ()
    return {"target_architectures": architectures}


def load_speculator(
    source: str, settings: dict[str, Any], hub: dict[str, Any], kwargs: dict[str, Any]
) -> Eagle3Head:
    algorithm = settings.get(_ALGORITHM)
    require_scheme(algorithm, "a head in another format than that of the speculators package")
    require_scheme(algorithm == "eagle3", f"the speculators algorithm {algorithm}, only eagle3")
    if unknown := sorted(kwargs.keys() - hub.keys() - _HEAD_OPTIONS):
        raise TypeError(f"an EAGLE-3 head does not take {', '.join(unknown)}")
    device, quantization = _device_of(kwargs.get("device_map")), settings.get("quantization_config")
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
    format = format_of(quantization) if quantization else None
    with _open(source, hub, kwargs) as files:
        try:
            config = Eagle3Config.from_dict(
                settings, **_facts_of_target(settings, hub.get("cache_dir"))
            )
            weights = _weights(files, format)
            if dtype == "auto":  # Configs often name float32 for weights of 16 bits.
                dtype = weights.stored.get("norm.weight", torch.empty(0)).dtype
            dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
            return Eagle3Head.from_weights(config, weights, dtype, device)
        except ValueError as error:
            raise CheckpointError(f"cannot load the EAGLE-3 head {source}: {error}") from None
