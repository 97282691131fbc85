import copy
from collections import Counter

import peft
import pytest
import torch
import transformers
from compiled import Compiled
from handwritten_models import LlamaLike, gpt2_like
from numerics import assert_within_promise, in_float64, randn
from tiny_models import SIZES, randomised, tiny_model, tokens

LLAMA = {"rms_norm": 5, "rope": 4, "silu_mul": 2, "attention": 2}


@torch.no_grad()
def check_model(model, *calls, fused, dynamic=None, pick=lambda output: output):
    """Each call is a dict of arguments. The models keep their state from one to the next."""
    backend, eager, exact = Compiled(), copy.deepcopy(model), copy.deepcopy(model).double()
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    for arguments in calls:
        precise = {name: in_float64(value) for name, value in arguments.items()}
        outputs = compiled(**arguments), eager(**arguments), exact(**precise)
        assert_within_promise(*map(pick, outputs))
    assert backend.report.fused == Counter(fused), backend.reasons


@pytest.mark.parametrize(
    ("flash", "dynamic"),
    [(True, False), (False, False), pytest.param(False, True, marks=pytest.mark.slow)],
)
def test_gpt2_like(flash, dynamic):
    model = randomised(gpt2_like(flash), torch.bfloat16)
    check_model(
        model, {"input": tokens(2, 20)}, fused={"attention": 2, "layer_norm": 4}, dynamic=dynamic
    )


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_llama_like_in_prefill_then_decode(dynamic):
    calls = {"tokens": tokens(2, 20)}, {"tokens": tokens(2, 1), "start": 20}
    twice = {pattern: 2 * count for pattern, count in LLAMA.items()}
    check_model(randomised(LlamaLike(), torch.bfloat16), *calls, fused=twice, dynamic=dynamic)


def test_lora_adapters():
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama", dtype=torch.bfloat16), adapters).eval()
    check_model(model, {"input_ids": tokens(2, 9)}, fused=LLAMA, pick=lambda out: out.logits)


def _padding():
    mask = torch.ones_like(tokens(2, 12))
    mask[0, 8:] = 0
    return mask


_LAYERS = {"encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
_WHISPER = {"decoder_attention_heads": 4, "num_mel_bins": 8, "max_source_positions": 16, **_LAYERS}
ENCODERS = {
    "vit": (
        {"image_size": 16, "patch_size": 4},
        lambda: {"pixel_values": randn(2, 3, 16, 16, dtype=torch.bfloat16)},
        {"attention": 2, "layer_norm": 5},
    ),
    "bert": (
        {},
        lambda: {"input_ids": tokens(2, 12), "attention_mask": _padding()},
        {"attention": 2, "layer_norm": 5},
    ),
    "whisper": (
        _WHISPER,
        lambda: {
            "input_features": randn(2, 8, 32, dtype=torch.bfloat16),
            "decoder_input_ids": tokens(2, 5),
        },
        {"attention": 4, "layer_norm": 9},
    ),
    "t5": (
        {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 1},
        lambda: {
            "input_ids": tokens(2, 12),
            "attention_mask": _padding(),
            "decoder_input_ids": tokens(2, 5),
        },
        {"attention": 4, "rms_norm": 9},
    ),
}


@pytest.mark.parametrize("attention", [pytest.param(None, marks=pytest.mark.slow), "eager"])
@pytest.mark.parametrize(
    "family", [f if f == "bert" else pytest.param(f, marks=pytest.mark.slow) for f in ENCODERS]
)
def test_vision_and_encoder_models(family, attention):
    extras, inputs, fused = ENCODERS[family]
    config = transformers.AutoConfig.for_model(family, **SIZES | extras)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    model = randomised(model, torch.bfloat16)
    check_model(model, inputs(), fused=fused, pick=lambda output: output.last_hidden_state)
