"""Models with the shapes of well-known ones and random weights, so that nothing is downloaded."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers

from ntcompile.tools.models import random_model
from ntcompile.tools.quantize import quantize

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
_SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 24, 14, 2, 151936, True),
    "Llama-3.2-1B": ("llama", 2048, 8192, 16, 32, 8, 128256, True),
    "Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128256, False),
    "Gemma-3-1B": ("gemma3_text", 1152, 6912, 26, 4, 1, 262144, True),
    "GPT-2-large": ("gpt2", 1280, 5120, 36, 20, 20, 50257, True),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False),
    "Mixtral-8x7B": ("mixtral", 4096, 14336, 32, 32, 8, 32000, False),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 24, 64, 8, 201088, False),
    "Qwen3.5-2B": ("qwen3_5_text", 2048, 6144, 24, 8, 2, 248320, True),
    "Qwen3.5-9B": ("qwen3_5_text", 4096, 12288, 32, 16, 4, 248320, False),
    "Qwen3.6-35B-A3B": ("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 248320, False),
    "Gemma-4-E4B": ("gemma4_text", 2560, 10240, 42, 8, 2, 262144, True),
    "Gemma-4-26B-A4B": ("gemma4_text", 2816, 2112, 30, 16, 8, 262144, True),
    "GLM-4.7-Flash": ("glm4_moe_lite", 2048, 10240, 47, 20, 20, 154880, False),
    "Nemotron-3-Nano": ("nemotron_h", 2688, 1856, 52, 32, 2, 131072, False),
}
SMALL, MEDIUM, LARGE, WINDOWED, GPT2, A3B, MIXTRAL, GPT_OSS, HYBRID, *_RECENT = _SHAPES
HYBRID_LARGE, HYBRID_A3B, GEMMA_E4B, GEMMA_A4B, GLM, NEMOTRON = _RECENT
_DELTA_NET = {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    # As it is published. transformers always keeps its states so, and vLLM only if it is told.
    "mamba_ssm_dtype": "float32",
}
_GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_OTHER_FIELDS: dict[str, dict[str, Any]] = {
    WINDOWED: {"head_dim": 256, "sliding_window": 512},
    GPT2: {"max_position_embeddings": 2048},
    A3B: {
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "norm_topk_prob": True,
    },
    GPT_OSS: {"num_local_experts": 32, "max_position_embeddings": 1 << 17},
    HYBRID: _DELTA_NET | {"linear_num_value_heads": 16},
    HYBRID_LARGE: _DELTA_NET,
    HYBRID_A3B: {
        **_DELTA_NET,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    GEMMA_E4B: _GEMMA_4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    GEMMA_A4B: {
        **_GEMMA_4,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    GLM: {
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
    },
    NEMOTRON: {
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
}
# Mamba2, experts and attention.
_NEMOTRON_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"


def _fields_by_depth(name: str, layers: int) -> dict[str, Any]:
    """Those that keep each kind of layer, as near to its usual share as the depth allows."""
    if name in (HYBRID, HYBRID_LARGE, HYBRID_A3B):
        return {"full_attention_interval": min(layers, 4)}
    if name == GEMMA_E4B:  # The first six layers make the keys and values of both kinds.
        return {"num_kv_shared_layers": min(round(layers * 18 / 42), max(layers - 6, 0))}
    if name == NEMOTRON:
        kinds = _NEMOTRON_LAYERS[:layers]
        return {"hybrid_override_pattern": kinds if "*" in kinds else f"{kinds[:-1]}*"}
    return {}


def config_of(name: str, **changes: Any) -> Any:
    family, *sizes = _SHAPES[name]
    fields = dict(zip(_FIELDS, sizes), max_position_embeddings=1 << 16)
    fields |= _OTHER_FIELDS.get(name, {}) | changes
    fields = _fields_by_depth(name, fields["num_hidden_layers"]) | fields
    return transformers.AutoConfig.for_model(family, **fields)


def _with_vision(text: Any) -> Any:
    tower = {"depth": 1, "out_hidden_size": text.hidden_size}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower)
    config.tie_word_embeddings = text.tie_word_embeddings
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.bfloat16
        ).eval()


@dataclasses.dataclass(frozen=True)
class Model:
    """A builder that equals every other one of the same model."""

    name: str
    attention: str = "sdpa"
    layers: int | None = None
    # The rank of unmerged adapters on every Linear.
    lora: int | None = None
    quantized: str | None = None
    experts: str | None = None
    added_tokens: int = 0
    dtype: torch.dtype = torch.bfloat16
    # With a token vision tower, since vLLM loads Qwen3.5 only as a vision-language model.
    has_vision: bool = False

    def __call__(self) -> Any:
        changes = {"num_hidden_layers": self.layers} if self.layers else {}
        config = config_of(self.name, **changes)
        config.vocab_size += self.added_tokens
        model = (
            random_model(config, "cuda", self.dtype, self.attention)
            if not self.has_vision
            else _with_vision(config)
        )
        if self.experts is not None:
            model.set_experts_implementation(self.experts)
        if self.quantized is not None:
            quantize(model, self.quantized)
        if self.lora is None:
            return model
        import peft

        adapters = peft.LoraConfig(
            r=self.lora, target_modules="all-linear", init_lora_weights=False
        )
        return peft.inject_adapter_in_model(adapters, model).eval()


def _causal_sdpa(_: Any, query: Any, key: Any, value: Any, *__: Any, **options: Any) -> Any:
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True, scale=options["scaling"]
    )
    return result.transpose(1, 2).contiguous(), None


# What a model does that builds no mask and repeats no heads.
transformers.AttentionInterface.register("is_causal", _causal_sdpa)
