"""A miswired head gives right tokens slowly, so its logits are held to its makers' code."""

import sys
from types import SimpleNamespace

import pytest
import torch
from drafting import PROMPT, ROWS, STEPS, drafted_logits, results_of, tapped_states
from numerics import DEVICE
from tiny_heads import (
    eagle3_settings,
    random_d2t,
    random_mtp_tensors,
    save_tensors,
    tiny_deepseek_with_mtp,
    tiny_qwen,
)
from tiny_models import randomised, tiny_model, tokens
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from ntcompile.heads import Eagle3Head, mtp_head
from ntcompile.heads.eagle3 import Eagle3Config
from ntcompile.heads.qwen import KeptHead
from ntcompile.heads.weights import Weights

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
_WINDOW = {"sliding_window": 3, "use_sliding_window": True, "num_hidden_layers": 2}
EAGLES = {
    "default taps": {"eagle_aux_hidden_state_layer_ids": None},
    "residual before the norm": {"norm_before_residual": False},
    "qwen3 layers": {"layers": {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2}},
    "biases and older RoPE fields": {
        "layers": {"attention_bias": True, "rope_theta": 50.0, "rope_scaling": _LLAMA3_ROPE}
    },
    "one norm of the taps": {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 4]},
    "a norm for each tap": {"fc_norm": True, "norm_output": True},
    "whole vocabulary": {"draft_vocab_size": 128},
    "window": {"layers": _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}},
}


@pytest.fixture
def speculators(monkeypatch):
    """Install it with `pip install --no-deps speculators==0.9.0`."""
    # Its models import a type from there, and with it the heavy libraries that training needs.
    monkeypatch.setitem(sys.modules, "speculators.train.data", SimpleNamespace(BatchType=dict))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("speculators")


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", EAGLES)
def test_eagle3(name, speculators):
    target, ids = tiny_model("llama", num_hidden_layers=8), tokens(1, PROMPT + STEPS + 1)
    config = speculators.SpeculatorModelConfig.from_dict(eagle3_settings(**EAGLES[name]))
    config.transformer_layer_config._attn_implementation = "sdpa"
    theirs = randomised(speculators.Eagle3DraftModel(config))
    if theirs.d2t is not None:
        theirs.d2t.copy_(random_d2t(len(theirs.d2t)))
    own = Eagle3Config.from_dict(eagle3_settings(**EAGLES[name]))
    head = Eagle3Head.from_weights(own, Weights(theirs.state_dict()), torch.float32, target.device)
    actual = drafted_logits(head, target, ids)

    states = target(ids[:, :-1], output_hidden_states=True).hidden_states
    taps = config.eagle_aux_hidden_state_layer_ids or (2, 4, 5)
    steps, later = results_of(theirs.lm_head), ids[:, 1:]
    theirs(torch.cat([states[tap] for tap in taps], -1), later, torch.zeros_like(later))
    # Their steps draft from every token at once.
    expected = torch.cat([steps[0][:, :PROMPT], *(s[:, PROMPT - 1, None] for s in steps[1:])], 1)
    if name == "window":  # In training, drafts do not push older tokens out of the window.
        actual, expected = actual[:, :PROMPT], expected[:, :PROMPT]
    assert_same_logits(actual, expected)


def logits_without_a_cache(run, model, head, ids):
    """`run` gives the features of all the tokens that follow those whose features it is given."""
    (features,) = tapped_states(head, model, ids)
    for _ in range(STEPS + 1):
        outputs = run(ids[:, : features.shape[1] + 1], features)
        features = torch.cat([features, outputs[:, -1:]], 1)
    return model.lm_head(outputs)


@pytest.mark.parametrize(
    ("family", "splits_experts"),
    [
        ("qwen3_5_text", False),
        ("qwen3_5", False),
        ("qwen3_5_moe_text", False),
        ("qwen3_next", True),
    ],
)
def test_qwen(family, splits_experts, speculators, tmp_path):
    from speculators.convert.mtp import MTPConverter

    model, ids = tiny_qwen(family), tokens(ROWS, PROMPT + STEPS + 1)
    stored = random_mtp_tensors(model, splits_experts)
    save_tensors(tmp_path, stored)
    model.mtp = KeptHead(model, Weights(stored))
    one_step = eagle3_settings()["speculators_config"] | {"algorithm": "mtp"}
    one_step["proposal_methods"][0]["speculative_tokens"] = 1
    config = speculators.MTPSpeculatorConfig(
        transformer_layer_config=model.config.get_text_config(), speculators_config=one_step
    )
    theirs = speculators.MTPDraftModel(config).to(DEVICE).eval()
    shared = {"embed_tokens.weight": model.get_input_embeddings().weight}
    shared |= dict.fromkeys(("lm_head.weight", "verifier_lm_head.weight"), model.lm_head.weight)
    theirs.load_state_dict(MTPConverter().convert_to_state_dict(tmp_path) | shared)
    outputs = results_of(theirs.mtp_layers[0])

    def run(ids, features):
        theirs(torch.cat([ids, ids[:, :1]], 1), features)  # The last token is only a label.
        return outputs[-1]

    head = mtp_head(model)
    expected = logits_without_a_cache(run, model, head, ids)
    assert_same_logits(drafted_logits(head, model, ids), expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_heads_that_transformers_has(family, tmp_path):
    model, ids = tiny_deepseek_with_mtp(tmp_path, family), tokens(ROWS, PROMPT + STEPS + 1)
    model.set_attn_implementation("eager")  # It would add a mask of bools to the scores.
    theirs = MtpModel.from_pretrained(model, device_map={"": model.device}).eval()
    outputs = results_of(theirs.layers[0])

    def run(ids, features):
        later, cache = ids[:, 1:], MtpCache(config=theirs.config)
        positions = torch.arange(1, ids.shape[1]).to(ids).expand_as(later)
        theirs(later, features, torch.ones_like(later), positions, cache)
        return outputs[-1]

    head = mtp_head(model)
    expected = logits_without_a_cache(run, model, head, ids)
    assert_same_logits(drafted_logits(head, model, ids), expected)
