"""A loaded model is an ordinary one, and what cannot be loaded gets an error that names it."""

import copy
import json
import pickle
import re
import shutil

import peft
import processes
import pytest
import torch
import transformers
from makers import MAKERS, edit_config, write
from numerics import DEVICE
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, tiny_vision_model, tokens

import ntcompile

SIZES = {"num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj"


def load(folder, **options):
    return ntcompile.from_pretrained(folder, device_map=DEVICE, **options)


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 9, device=DEVICE)[None]).logits


def written(name, folder, family="llama"):
    return write(tiny_model(family, **SIZES), MAKERS[name](), folder / name), folder / name


def edit_tensors(folder, edit):
    edit(tensors := {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")


def test_an_unquantised_checkpoint_gets_the_class_that_it_names(tmp_path):
    config = tiny_model("llama").config
    original = transformers.LlamaForSequenceClassification(config).eval().to(DEVICE)
    original.save_pretrained(tmp_path)
    model, report = load(tmp_path, output_loading_info=True)
    assert type(model) is type(original) and not report["missing_keys"]
    assert torch.equal(logits(model), logits(original))
    edit_config(tmp_path, architectures=None)
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        load(tmp_path)


def test_arguments_of_transformers(tmp_path):
    twin = write(tiny_model("llama"), MAKERS["awq"](), tmp_path / "model")
    options = {"dtype": torch.float16, "attn_implementation": "eager", "num_hidden_layers": 1}
    model = load(tmp_path, subfolder="model", **options)
    assert (len(model.model.layers), model.config._attn_implementation) == (1, "eager")
    assert logits(model).dtype == model.get_submodule(UP).weight.dtype == torch.float16
    again = load(tmp_path / "model", config=load(tmp_path / "model").config)
    torch.testing.assert_close(logits(again), logits(twin))
    assert again.config.quantization_config["quant_method"] == "awq"


def test_a_device_map_counts_packed_sizes(tmp_path):
    _, folder = written("awq", tmp_path)
    room = {"cpu": (folder / "model.safetensors").stat().st_size}
    model = ntcompile.from_pretrained(folder, device_map="auto", max_memory=room)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}


def test_tensors_in_a_pickled_file(tmp_path):
    twin, folder = written("gptq", tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(logits(load(folder)), logits(twin))


@pytest.mark.parametrize("name", ["gptq_ordered", "nvfp4", "fp8_static", "nf4_nested"])
def test_copies_casts_and_saving_keep_the_weights(name, tmp_path):
    _, folder = written(name, tmp_path, "mixtral")
    expected = logits(model := load(folder))
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    for place in (tmp_path / "saved", folder):
        model.save_pretrained(place)
        assert torch.equal(logits(load(place)), expected)
    assert load_file(tmp_path / "saved/model.safetensors").keys() >= {
        key for key in load_file(folder / "model.safetensors") if "block_sparse_moe" in key
    }
    layer = model.model.layers[0].self_attn.q_proj
    weight = layer.weight.clone()
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16
    assert torch.equal(layer.float().weight, weight)


def test_a_vision_model_is_saved_under_its_own_names(tmp_path):
    pattern = r"language_model.*_proj\.weight"
    write(tiny_vision_model("llava"), MAKERS["awq"](), tmp_path / "model", pattern)
    load(tmp_path / "model").save_pretrained(tmp_path / "saved")
    old, new = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "saved"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_saving_refuses_before_it_writes(tmp_path):
    _, folder = written("awq", tmp_path)
    model = load(folder)
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.scales"].mul_(2))
    with pytest.raises(ValueError, match=rf"this model's {UP}\.weight"):
        model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(folder)
    with pytest.raises(ValueError, match=r"model\.safetensors is gone"):
        model.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.glob("saved/*"))


@pytest.mark.parametrize("name", ["gptq_ordered", "nf4"])
def test_adapters_train_and_load_from_their_folder(name, tmp_path):
    twin, folder = written(name, tmp_path)
    config, gradients = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}, []
    for base in (twin, load(folder)):
        torch.manual_seed(0)
        model, ids = peft.get_peft_model(base, peft.LoraConfig(**config)), tokens(2, 6)
        model(ids, labels=ids).loss.backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    assert len(gradients[0]) == 14
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)

    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(load(tmp_path / "adapter")), logits(model))
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_and_unload()
    tensors = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "up_proj.lora_B" not in k}, file)
    with pytest.raises(ValueError, match=r"lacks .*up_proj\.lora_B"):
        load(tmp_path / "adapter")


def test_a_backward_holds_no_unpacked_weight(tmp_path):
    layer, saved = load(written("awq", tmp_path)[1]).get_submodule(UP), []
    x = torch.randn(2, 64, device=DEVICE, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x).sum().backward()
    assert {t.data_ptr() for t in saved} <= {t.data_ptr() for t in layer.buffers()}
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0))


@pytest.mark.parametrize(
    "name", ["awq", "gptq_ordered", "int4_zeros", "fp8_static", "nvfp4", "nf4_nested"]
)
def test_each_tensor_is_needed_and_checked(name, tmp_path):
    _, folder = written(name, tmp_path)
    whole = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for key in [*(key for key in whole if key.startswith(UP)), "model.norm.weight"]:
        longer = torch.cat([torch.atleast_1d(whole[key])] * 2)
        others = {other: tensor for other, tensor in whole.items() if other != key}
        for tensors in [others | {key: longer}, others][: 1 if key.endswith("_shape") else 2]:
            save_file(tensors, folder / "model.safetensors")
            with pytest.raises(ValueError, match=re.escape(key)):
                load(folder)


def test_tensors_that_would_be_ignored(tmp_path):
    _, folder = written("awq", tmp_path)
    edit_tensors(folder, lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(96)}))
    with pytest.raises(ValueError, match=r"mlp\.act"):
        load(folder)
    _, folder = written("gptq", tmp_path, "mixtral")
    edit_tensors(folder, lambda t: [t.pop(key) for key in list(t) if ".experts.2.w3" in key])
    with pytest.raises(ValueError, match="lacks the codes of expert 2"):
        load(folder)
    _, folder = written("fp8_blocks", tmp_path)
    edit_config(folder, quantization_config=None)
    with pytest.raises(ValueError, match="without a quantization_config"):
        load(folder)


@pytest.mark.parametrize("suffix", ["", "_twin"], ids=["quantised", "unquantised"])
def test_a_truncated_file(suffix, tmp_path):
    written("awq", tmp_path)
    file = tmp_path / f"awq{suffix}/model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{file} is truncated"):
        load(file.parent)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method hqq"),
        ("awq", {"version": "gemv"}, "AWQ's layout gemv"),
        ("gptq", {"bits": 3}, "GPTQ in 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "layout marlin"),
        ("nf4", {"load_in_4bit": False, "load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ("int4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int4", {"format": "marlin-24"}, "marlin-24"),
    ],
)
def test_an_unsupported_scheme_is_refused_before_any_weight_is_read(
    name, changes, reason, tmp_path
):
    config = {"model_type": "llama", "quantization_config": MAKERS[name]().settings | changes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"does not support .*{reason}"):
        load(tmp_path)


_PEAK = """
import sys
import ntcompile

def kilobytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line)

for name in ("compressed_tensors", "bitsandbytes", "auto_gptq"):
    sys.modules[name] = None
ntcompile.from_pretrained(sys.argv[1])
open("/proc/self/clear_refs", "w").write("5")
before = kilobytes("VmRSS")
model = ntcompile.from_pretrained(sys.argv[2])
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
def test_peak_memory_without_the_makers_libraries(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}
    write(tiny_model("llama", **sizes), MAKERS["awq"](), large := tmp_path / "large")
    (script := tmp_path / "peak.py").write_text(_PEAK)
    printed, _ = processes.run(script, written("awq", tmp_path)[1], large)
    size = (large / "model.safetensors").stat().st_size
    assert 0.9 * size < int(printed) < 1.25 * size
