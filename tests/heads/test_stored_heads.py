"""`from_pretrained` gives an EAGLE-3 head, and keeps Qwen's MTP head."""

import pytest
import torch
from drafting import PROMPT, STEPS, drafted_logits
from makers import MAKERS, write
from numerics import DEVICE
from tiny_heads import (
    eagle3_settings,
    random_mtp_tensors,
    save_eagle3,
    save_tensors,
    saved_tensors,
    tiny_eagle3,
    tiny_qwen,
    tiny_qwen_with_mtp,
)
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile.heads import mtp_head
from ntcompile.heads.qwen import KeptHead
from ntcompile.heads.weights import Weights

Q_PROJ = "layers.0.self_attn.q_proj.weight"


def load(folder, **options):
    return ntcompile.from_pretrained(folder, device_map=DEVICE, **options)


def logits(head, target):
    torch.manual_seed(1)
    return drafted_logits(head, target, tokens(2, PROMPT + STEPS + 1))


def mtp_logits(model):
    return logits(mtp_head(model), model)


def saved_mtp(folder):
    """As bytes, which floats of one byte can be compared by."""
    tensors = saved_tensors(folder).items()
    return {name: t.flatten().view(torch.uint8) for name, t in tensors if name.startswith("mtp.")}


def test_eagle3_takes_a_type_and_a_device(tmp_path):
    original, target = tiny_eagle3(torch.bfloat16), tiny_model("llama")
    save_eagle3(tmp_path, original.state_dict() | {"t2d": torch.ones(128).bool()})
    assert load(tmp_path).fc.weight.dtype == torch.bfloat16
    head = ntcompile.from_pretrained(tmp_path, dtype="float32", device_map={"": DEVICE})
    torch.testing.assert_close(head.state_dict(), original.float().state_dict())
    assert head.rotary_emb.inv_freq.dtype == torch.float32 and not head.training
    assert logits(head.half(), target).dtype == torch.float16
    with pytest.raises(TypeError, match="does not take dtpye"):
        load(tmp_path, dtpye=torch.float16)


def test_eagle3_borrows_what_it_does_not_store(tmp_path):
    original, target = tiny_eagle3(draft_vocab_size=128), tiny_model("llama")
    tensors = original.state_dict()
    del tensors["embed_tokens.weight"], tensors["lm_head.weight"]
    save_eagle3(tmp_path, tensors, draft_vocab_size=128)
    original.embed_tokens, original.lm_head = target.model.embed_tokens, target.lm_head
    assert torch.equal(logits(load(tmp_path), target), logits(original, target))


def test_eagle3_of_another_width_than_its_target(tmp_path):
    original, target = tiny_eagle3(target_hidden_size=32), tiny_model("llama", hidden_size=32)
    save_eagle3(tmp_path, original.state_dict(), target_hidden_size=32)
    head, choices = load(tmp_path), torch.arange(48, device=DEVICE)
    assert torch.equal(logits(head, target), logits(original, target))
    assert torch.equal(head.tokens(choices), choices + original.d2t)


def test_eagle3_knows_its_target_by_name(tmp_path):
    def head_for(name):
        config = eagle3_settings()["speculators_config"]
        config["verifier"]["name_or_path"] = name
        save_eagle3(tmp_path, tiny_eagle3().state_dict(), speculators_config=config)
        return load(tmp_path)

    tiny_model("qwen3", num_hidden_layers=3).save_pretrained(tmp_path / "target")
    with pytest.raises(ValueError, match="number of layers is 3"):
        head_for(str(tmp_path / "target")).require_target(target := tiny_model("qwen3"))
    with pytest.raises(ValueError, match="made for a LlamaForCausalLM"):
        head_for("someone/Llama-3").require_target(target)
    head_for("someone/Qwen3").require_target(target)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({Q_PROJ: None}, {}, f"lacks {Q_PROJ}"),
        ({"lm_head.weight": None}, {}, "lacks lm_head.weight"),
        ({"d2t": None}, {}, "lacks d2t"),
        ({"d2t": torch.full((48,), 81)}, {}, "d2t leads outside"),
        ({Q_PROJ: torch.zeros(64, 64)}, {}, rf"{Q_PROJ} as \[64, 64\] .* not \[64, 128\]"),
        ({Q_PROJ: torch.zeros(64, 128, dtype=torch.int8)}, {}, "of torch.int8"),
        ({}, {"speculators_model_type": "dflash"}, "algorithm dflash"),
        ({}, {"layers": {"model_type": "gemma"}}, "llama or qwen3 layers, not gemma"),
        ({}, {"transformer_layer_config": None}, "lacks transformer_layer_config"),
    ],
)
def test_eagle3_that_cannot_be_loaded(changes, settings, message, tmp_path):
    tensors = (tiny_eagle3().state_dict() | changes).items()
    save_eagle3(tmp_path, {name: each for name, each in tensors if each is not None}, **settings)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "splits_experts"),
    [("qwen3_5", False), ("qwen3_5_moe_text", True), ("qwen3_next", True)],
)
def test_qwen_keeps_its_head_and_saves_it_again(family, splits_experts, tmp_path):
    original, first, second = tiny_qwen(family), tmp_path / "first", tmp_path / "second"
    original.save_pretrained(first)
    with pytest.raises(ValueError, match="a checkpoint that has them"):
        mtp_head(load(first))
    stored = random_mtp_tensors(original, splits_experts) | {"mtp.layers.1.unused": torch.ones(3)}
    save_tensors(first, saved_tensors(first) | stored)
    original.mtp = KeptHead(original, Weights(stored))
    load(first).save_pretrained(second, max_shard_size="100KB")
    torch.testing.assert_close(saved_mtp(second), saved_mtp(first))
    torch.testing.assert_close(mtp_logits(load(second)), mtp_logits(original))


@pytest.mark.parametrize("maker", ["awq", "fp8_blocks"])
def test_qwen_with_a_quantised_head(maker, tmp_path):
    folder, again = tmp_path / "model", tmp_path / "again"
    write(tiny_qwen_with_mtp(), MAKERS[maker](), folder, r"mlp\.\w+_proj")
    model, twin = load(folder, dtype=torch.float32), load(tmp_path / "model_twin")
    torch.testing.assert_close(mtp_head(model).state_dict(), mtp_head(twin).state_dict())
    model.save_pretrained(again)
    torch.testing.assert_close(saved_mtp(again), saved_mtp(folder))


def test_qwen_with_a_broken_head_still_loads(tmp_path):
    tiny_qwen_with_mtp().save_pretrained(tmp_path)
    save_tensors(tmp_path, saved_tensors(tmp_path) | {"mtp.fc.weight": torch.zeros(3, 3)})
    model = load(tmp_path)
    with pytest.raises(ValueError, match=r"cannot be loaded: .* mtp\.fc\.weight as \[3, 3\]"):
        mtp_head(model)
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(saved_mtp(tmp_path / "again"), saved_mtp(tmp_path))
