"""Tiny drafting heads, the models that carry them, and their checkpoints."""

import json

import safetensors.torch
import torch
import transformers
from numerics import DEVICE
from tiny_models import _EXTRAS, SIZES, randomised, tiny_model, tiny_vision_model
from transformers.modeling_layers import MtpModel

from ntcompile.heads import Eagle3Head
from ntcompile.heads.eagle3 import Eagle3Config
from ntcompile.heads.qwen import KeptHead, stored_shapes
from ntcompile.heads.weights import Weights

_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_HYBRID = _EXTRAS["qwen3_5_text"]
_OVERRIDES = {
    "qwen3_5_moe_text": _HYBRID | _EXPERTS,
    "qwen3_next": _HYBRID | _EXPERTS | {"rope_parameters": None},
    "glm4_moe": {"head_dim": 16, "moe_intermediate_size": 32, "n_routed_experts": 8},
}


def eagle3_settings(layers=(), **settings):
    """The config.json of a head for `tiny_model("llama")`."""
    layers = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "head_dim": 16} | dict(layers)
    return {
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": None, "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": layers,
        "draft_vocab_size": 48,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "norm_before_residual": True,
    } | settings


def random_d2t(size, vocabulary=SIZES["vocab_size"]):
    return torch.randperm(vocabulary)[:size].sort().values - torch.arange(size)


def tiny_eagle3(dtype=torch.float32, **settings):
    """The settings are those of `eagle3_settings`, and the fields of `Eagle3Config`."""
    head = Eagle3Head(Eagle3Config.from_dict(eagle3_settings(**settings)))
    if head.d2t is not None:
        head.d2t = random_d2t(len(head.d2t))
    return randomised(head, dtype).requires_grad_(False)


def save_tensors(folder, tensors):
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def saved_tensors(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in file.items()}


def save_eagle3(folder, tensors, **settings):
    (folder / "config.json").write_text(json.dumps(eagle3_settings(**settings)))
    save_tensors(folder, tensors)


def random_mtp_tensors(model, splits_experts=False):
    """Those of a Qwen checkpoint."""
    shapes = stored_shapes(model, splits_experts).items()
    return {
        name: torch.randn(shape) * (0.3 if len(shape) == 1 else 0.125) for name, shape in shapes
    }


def tiny_qwen(family="qwen3_5_text", dtype=torch.float32, **overrides):
    """Without a head, as transformers loads it. The family `qwen3_5` takes images."""
    if family == "qwen3_5":
        return tiny_vision_model(family).to(dtype)
    return tiny_model(family, dtype=dtype, **_OVERRIDES.get(family, {}) | overrides)


def tiny_qwen_with_mtp(family="qwen3_5_text", dtype=torch.float32, **overrides):
    model = tiny_qwen(family, dtype, **overrides)
    model.mtp = KeptHead(model, Weights(random_mtp_tensors(model)))
    return model


def tiny_deepseek_with_mtp(folder, family="deepseek_v3", dtype=torch.float32, **overrides):
    """It is saved in `folder`, from where its head is read. `glm4_moe` stores its head alike."""
    model = tiny_model(family, **_OVERRIDES.get(family, {}) | overrides)
    model.save_pretrained(folder)
    depth, tensors = model.config.num_hidden_layers, saved_tensors(folder)
    last, head = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    block = {name: each for name, each in tensors.items() if name.startswith(last)}
    for name, tensor in block.items():
        tensors[name.replace(last, head)] = tensor + 0.1 * torch.randn_like(tensor)
    for name, tensor in randomised(MtpModel(model, 1).layers[0]).state_dict().items():
        if not name.startswith("mtp_block."):
            tensors[head + name.replace("post_norm", "shared_head.norm")] = tensor
    save_tensors(folder, tensors)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    # transformers looks for the head only at the depths of the published models.
    model._keys_to_ignore_on_load_unexpected = {rf"model\.layers\.{depth}\..*"}
    return model
