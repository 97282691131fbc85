"""Shrink any transformers family to a few small layers, by the names of its config's fields."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ntcompile.dependencies import require_module

VOCABULARY = 128
_WIDTH = 64
_DEPTHS = (2, 4)
_MAX_PARAMETERS = 30_000_000

# The first pattern that matches a whole field name gives that field's value.
_SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"attn_layer_period|.*compress_ratio": 2,
    r"attn_layer_offset|indexer_kv_heads": 1,
    r"attention_hidden_size|mamba_d_ssm": 2 * _WIDTH,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_nope_head_dim|v_head_dim": 8,
    r"(mamba|ssm)_(n|num)_heads|n_mamba_heads": 8,
    r".*(n|num)_groups?|topk_group|first_k_dense_replace|.*shared_experts": 1,
    r".*(head_dim|d_head|head_size|kv_channels|d_kv)": 16,
    r".*(key_value|kv)_heads.*|.*key_heads": 2,
    r".*(attention_heads|n_heads?|num_heads|value_heads)": 4,
    r".*(per_tok|per_token|top_?k)|moe_k": 2,
    r".*(n|num)_(local_|routed_|zero_)?experts?|.*expert_num": 4,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|n_inner|dim_ff)": 128,
    r".*lora_rank|.*state_size|.*d_state|.*chunk_size|.*per_layer_input|.*dt_rank": 16,
    r".*(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)|proj_dim)": _WIDTH,
    r"lru_width|input_embedding_size|output_embedding_size": _WIDTH,
    r"sliding_window(_size)?|window_size|attention_window_size|indexer_budget": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_SETTINGS = {
    "is_decoder": True,
    "attention_types": [[["global", "local"], 1]],
    "axial_pos_embds_dim": (_WIDTH // 2, _WIDTH // 2),
    "default_language": "en_XX",
    "expand": 1,
    "mamba_d_head": 16,
    # Hybrids get a layer with attention.
    "attn_layer_indices": [1],
    "block_types": ["recurrent", "attention"],
}
_DEPTH = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth")


class _Attempt(NamedTuple):
    fills_blanks: bool
    depth: int
    grouped: bool


def _per_layer(values: Any, depth: int) -> list[Any]:
    """Each kind of layer that the full model has, in turn."""
    kinds = [kind for index, kind in enumerate(values) if kind not in values[:index]]
    if len(kinds) > depth < max(_DEPTHS):
        raise ValueError(f"{depth} layers cannot show {len(kinds)} kinds")
    return list(itertools.islice(itertools.cycle(kinds), depth))


def _shrunk(config: Any, attempt: _Attempt) -> Any:
    _, depth, grouped = attempt
    full_depth = getattr(config, "num_hidden_layers", None)
    changes: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(config)):
        value = vars(config).get(name)
        size = next((size for rule, size in _SIZES.items() if re.fullmatch(rule, name)), None)
        if dataclasses.is_dataclass(value):
            changes[name] = _shrunk(value, attempt)
        elif isinstance(value, (list, tuple)) and len(value) == full_depth:
            changes[name] = _per_layer(value, depth) if size is None else [size] * depth
        elif name in _SETTINGS:
            changes[name] = _SETTINGS[name]
        elif value is None and name == "layer_types" and attempt.fills_blanks:
            changes[name] = ["full_attention"] * depth
        elif value is None and size is not None and attempt.fills_blanks:
            changes[name] = size
        elif type(value) is not int:
            continue
        elif _DEPTH.fullmatch(name):
            changes[name] = depth
        elif re.search("token_(id|index)|_index$", name):
            changes[name] = value % VOCABULARY
        elif size is not None and value > 0:
            changes[name] = 4 if size == 2 and "heads" in name and not grouped else min(size, value)
    return type(config)(**changes)


def randomise(model: Any) -> Any:
    """Default weights hide a dropped norm weight or a wrong rotation."""
    with torch.no_grad():
        for weight in filter(torch.is_floating_point, model.parameters()):
            if weight.ndim > 1:
                weight.normal_(std=_WIDTH**-0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.3)
    return model


def candidates(family: str) -> Iterator[Any]:
    """Functions that each try to build the family in another way."""
    transformers = require_module("transformers", extra="models")

    def build(attempt: _Attempt) -> Any:
        config = _shrunk(transformers.AutoConfig.for_model(family), attempt)
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        torch.manual_seed(0)
        return randomise(transformers.AutoModelForCausalLM.from_config(config)).eval()

    for choices in itertools.product((False, True), _DEPTHS, (True, False)):
        yield functools.partial(build, _Attempt(*choices))
