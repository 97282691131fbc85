"""Two-layer transformers models with weights that make a mistake visible."""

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
    "gpt_oss": {**_EXPERTS, "head_dim": 16, "sliding_window": 6},
}


def randomised(model, dtype=torch.float32):
    return randomise(model).to(DEVICE, dtype).eval()


def tiny_model(family, attention="sdpa", dtype=torch.float32, **overrides):
    config = transformers.AutoConfig.for_model(
        family, **SIZES | _EXTRAS.get(family, {}) | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return randomised(model, dtype)


def tokens(batch, length):
    return torch.randint(3, SIZES["vocab_size"], (batch, length)).to(DEVICE)
