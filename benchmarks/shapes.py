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
}
SMALL, MEDIUM, LARGE, WINDOWED, GPT2, A3B, MIXTRAL, GPT_OSS, HYBRID = _SHAPES
_OTHER_FIELDS = {
    WINDOWED: {"head_dim": 256, "sliding_window": 512},
    GPT2: {"max_position_embeddings": 2048},
    A3B: {
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "norm_topk_prob": True,
    },
    GPT_OSS: {"num_local_experts": 32, "max_position_embeddings": 1 << 17},
    HYBRID: {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


def config_of(name: str, **changes: Any) -> Any:
    family, *sizes = _SHAPES[name]
    fields = dict(zip(_FIELDS, sizes), max_position_embeddings=1 << 16)
    fields |= _OTHER_FIELDS.get(name, {}) | changes
    return transformers.AutoConfig.for_model(family, **fields)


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

    def __call__(self) -> Any:
        changes = {"num_hidden_layers": self.layers} if self.layers else {}
        config = config_of(self.name, **changes)
        config.vocab_size += self.added_tokens
        model = random_model(config, "cuda", torch.bfloat16, self.attention)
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
