"""Find a model's MTP head: kept when the model was loaded, or read now from its checkpoint."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from transformers.modeling_layers import MtpLayer, MtpModel

from ntcompile.errors import require_support
from ntcompile.heads.base import DraftHead
from ntcompile.heads.mtp import MtpHead, place_of_head
from ntcompile.heads.qwen import KeptHead, is_qwen

_CANNOT_LOAD = "use_mtp needs the model's MTP head, which cannot be loaded"
# By the model's decoder, which its wrappers share.
_loaded: weakref.WeakKeyDictionary[Any, MtpHead] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def mtp_head(model: Any) -> DraftHead:
    """The same head at every call, on the model's device and in its type.

    Raises a `ValueError` if the model has none, and `Unsupported` if only transformers can run it.
    """
    with _lock, torch.inference_mode(False):
        head, (device, dtype) = _find(model), place_of_head(model)
        # A cast that is not needed would round the tensors that are kept in float32.
        return head.to(device, None if head.layer.eh_proj.weight.dtype == dtype else dtype)


def _find(model: Any) -> MtpHead:
    if isinstance(kept := getattr(model, "mtp", None), KeptHead):
        if kept.held is None:
            raise ValueError(f"{_CANNOT_LOAD}: {kept.fault}")
        return kept.held
    if is_qwen(model):
        raise ValueError(
            "use_mtp needs the model's mtp.* weights, which transformers drops: "
            "load a checkpoint that has them with ntcompile.from_pretrained"
        )
    config = model.config.get_text_config(decoder=True)
    if not getattr(config, "num_mtp_layers", None):
        raise ValueError(
            f"use_mtp needs an MTP head, and this {config.model_type} model has none: use one "
            "that has, such as Qwen3.5 or GLM-4.5, or pass prompt_lookup_num_tokens or "
            "assistant_model instead"
        )
    if (decoder := model.get_decoder()) not in _loaded:
        _loaded[decoder] = _load(model)
    return _loaded[decoder]


def _load(model: Any) -> MtpHead:
    kind, *_ = getattr(model.config.get_mtp_config(), "layer_types", None) or ["full_attention"]
    is_attention = kind in ("full_attention", "sliding_attention")
    require_support(is_attention, f"its MTP head has a layer of the type {kind}")
    # transformers would read the codes of quantised weights without their scales.
    is_quantised = getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False)
    require_support(not is_quantised, "its MTP head is in a quantised checkpoint")
    if not model.config.name_or_path:
        raise ValueError(f"{_CANNOT_LOAD}: the model was not loaded from a checkpoint")
    try:
        mtp = MtpModel.from_pretrained(model, device_map={"": place_of_head(model)[0]})
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{_CANNOT_LOAD}: {error}") from error
    layer = mtp.layers[0]
    is_usual = type(layer) is MtpLayer and layer.use_post_norm and mtp.rotary_emb is not None
    require_support(is_usual, "its MTP head is of another kind")
    return MtpHead(layer, kind if getattr(mtp, "has_per_layer_rope", False) else None)
