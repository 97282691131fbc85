"""Two-layer transformers models with weights that make a mistake visible."""

import math

import torch
import transformers
from numerics import DEVICE

from ntcompile.tools.survey.tiny import randomise

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXTRAS = {
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 6},
    "mixtral": _EXPERTS,
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 6, "attn_logit_softcapping": 2.0},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 8,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        },
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "mlp", "attention"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "chunk_size": 8,
    },
    "mamba": {"state_size": 8},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "gpt_oss": {**_EXPERTS, "head_dim": 16, "sliding_window": 6},
}
# RoPE that changes past 12 tokens.
_LONGROPE = {"short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 7.0] * 4, "factor": 4.0}
STRETCHED = {
    "dynamic": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 12,
    },
    "longrope": {
        "rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 12}
        | _LONGROPE
    },
}


def randomised(model, dtype=torch.float32):
    return randomise(model).to(DEVICE, dtype).eval()


def tiny_model(family, attention="sdpa", dtype=torch.float32, **overrides):
    config = transformers.AutoConfig.for_model(
        family, **SIZES | _EXTRAS.get(family, {}) | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return randomised(model, dtype)


_BART = {"d_model": 32, "max_position_embeddings": 96}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 32}
_AUDIO = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 96}
ENCODER_DECODERS = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "num_layers": 2},
    "bart": _BART | {"forced_eos_token_id": None},
    "whisper": _BART | _AUDIO | {"begin_suppress_tokens": [5, 2], "suppress_tokens": [7, 8]},
}


def tiny_encoder_decoder(family):
    ids = {name: value for name, value in SIZES.items() if "token_id" in name or "vocab" in name}
    settings = ids | {"decoder_start_token_id": 1} | ENCODER_DECODERS[family]
    config = transformers.AutoConfig.for_model(family, **settings)
    kind = "AutoModelForSpeechSeq2Seq" if family == "whisper" else "AutoModelForSeq2SeqLM"
    return randomised(getattr(transformers, kind).from_config(config))


# In each release's spelling. Most of a tiny Mamba2 layer's time steps lie below this limit.
LIMITED_TIME_STEPS = {
    "time_step_min": 2.0,
    "time_step_max": 3.0,
    "time_step_limit": (2.0, math.inf),
}

IMAGE, _PATCH = 127, 4
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": _PATCH}
_CLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 2 * _PATCH}
_QWEN = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "temporal_patch_size": 1}
# Each makes four tokens of an image: the family of its text, its tower, and its other settings.
VISION = {
    "llava": ("llama", _CLIP, {"image_seq_length": 4, "vision_feature_layer": -1}),
    "gemma3": ("gemma3_text", _CLIP, {"mm_tokens_per_image": 4}),
    "qwen3_5": ("qwen3_5_text", _QWEN, {"video_token_id": 126, "vision_start_token_id": 125}),
}


def tiny_vision_model(family):
    text, tower, settings = VISION[family]
    text = {"model_type": text} | SIZES | _EXTRAS.get(text, {})
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=IMAGE, **settings
    )
    return randomised(transformers.AutoModelForImageTextToText.from_config(config))


def as_processed(family, ids):
    """What the family's processor gives, with an image for each row that has its tokens."""
    is_image = ids == IMAGE
    types = {"gemma3": "token_type_ids", "qwen3_5": "mm_token_type_ids"}
    inputs = {types[family]: is_image.long()} if family in types else {}
    if count := int(is_image.any(1).sum()):
        inputs["pixel_values"] = torch.randn(count, 3, 2 * _PATCH, 2 * _PATCH).to(DEVICE)
    if count and family == "qwen3_5":
        inputs["pixel_values"] = torch.randn(16 * count, 3 * _PATCH**2).to(DEVICE)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * count, device=DEVICE)
    return inputs


def tokens(batch, length):
    return torch.randint(3, SIZES["vocab_size"], (batch, length)).to(DEVICE)
