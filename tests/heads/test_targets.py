"""Which models a head accepts, and how an MTP head lives with its model."""

import copy
import gc
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
from drafting import PROMPT, STEPS, drafted_logits
from numerics import DEVICE
from tiny_heads import (
    save_tensors,
    saved_tensors,
    tiny_deepseek_with_mtp,
    tiny_eagle3,
    tiny_qwen,
    tiny_qwen_with_mtp,
)
from tiny_models import tiny_model, tokens

from ntcompile.errors import Unsupported
from ntcompile.heads import mtp_head


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"hidden_size": 32}, "hidden size is 64, but this model's is 32"),
        ({"target_hidden_size": 32}, {}, "hidden size is 32, but this model's is 64"),
        ({}, {"vocab_size": 130}, "vocabulary size is 128, but this model's is 130"),
        ({"target_depth": 3}, {}, "number of layers is 3, but this model's is 2"),
        ({}, {"num_hidden_layers": 1}, r"layers \[0, 1, 2\], but this model has 1"),
        ({"eagle_aux_hidden_state_layer_ids": None}, {}, r"layers \[2, 1, -1\]"),
        ({"target_architectures": ["Qwen3ForCausalLM"]}, {}, "Qwen3ForCausalLM, not a llama"),
    ],
)
def test_eagle3_refuses_another_model(settings, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny_eagle3(**settings).require_target(tiny_model("llama", **changes))


def test_eagle3_accepts_its_family_in_another_class_and_type():
    head = tiny_eagle3(target_architectures=["Qwen3_5ForConditionalGeneration"])
    target, ids = tiny_qwen(), tokens(1, PROMPT + STEPS + 1)
    expected = drafted_logits(head, target, ids)
    actual = drafted_logits(head.double(), target, ids)
    torch.testing.assert_close(actual, expected.double(), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match=f"on meta, but the model is on {DEVICE}"):
        head.to("meta").require_target(target)


def test_models_without_an_mtp_head(tmp_path):
    with pytest.raises(ValueError, match="this llama model has none"):
        mtp_head(tiny_model("llama"))
    with pytest.raises(ValueError, match=r"ntcompile\.from_pretrained"):
        mtp_head(tiny_qwen())
    with pytest.raises(ValueError, match="not loaded from a checkpoint"):
        mtp_head(tiny_model("deepseek_v3"))
    model, tensors = tiny_deepseek_with_mtp(tmp_path), saved_tensors(tmp_path)
    del tensors["model.layers.2.enorm.weight"]
    save_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"cannot be loaded: .*enorm\.weight"):
        mtp_head(model)


@pytest.mark.parametrize("is_kept", [True, False])
def test_an_mtp_head_follows_its_model(is_kept, tmp_path):
    model = tiny_qwen_with_mtp() if is_kept else tiny_deepseek_with_mtp(tmp_path)
    with torch.inference_mode():
        head = mtp_head(model)
    assert not any(weight.is_inference() for weight in head.parameters())
    assert mtp_head(model.bfloat16()) is head
    assert {weight.dtype for weight in head.parameters()} == {torch.bfloat16}
    assert mtp_head(copy.deepcopy(model)) is not head
    alive = weakref.ref(head)
    del model, head
    gc.collect()
    assert alive() is None


def test_an_mtp_head_that_only_transformers_can_run(tmp_path):
    model = tiny_deepseek_with_mtp(tmp_path)
    model.hf_quantizer = SimpleNamespace(pre_quantized=True)
    with pytest.raises(Unsupported, match="quantised"):
        mtp_head(model)
    model.config.layer_types, model.config.mtp_layer_types = ["full_attention"] * 2, ["hybrid"]
    with pytest.raises(Unsupported, match="layer of the type hybrid"):
        mtp_head(model)


def test_a_kept_head_is_in_nobodys_way():
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, plain, ids = tiny_qwen_with_mtp(), tiny_qwen(), tokens(1, PROMPT + STEPS + 1)
    head, twin = mtp_head(model), tiny_qwen_with_mtp()
    twin.load_state_dict(model.state_dict())
    assert torch.equal(drafted_logits(mtp_head(twin), twin, ids), drafted_logits(head, model, ids))
    model.load_state_dict(plain.state_dict())

    model, plain = adapted(model), adapted(plain)
    assert dict(model.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    assert torch.equal(model(ids).logits, plain(ids).logits)
    assert mtp_head(model) is head
    assert drafted_logits(head, model, ids).isfinite().all()
