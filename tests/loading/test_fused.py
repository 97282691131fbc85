"""Packed layers get the fusions that dense ones do, and the engine serves them."""

import copy
import itertools

import peft
import pytest
import torch
import transformers
from compiled import Compiled
from makers import EXPERTS, MAKERS, by_bitsandbytes, calibrated_apart, gptq, mxfp4, write
from numerics import DEVICE, assert_within_promise
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile._compat.transformers import cache_argument

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
GREEDY = {"do_sample": False, "max_new_tokens": 3, "eos_token_id": None}


def loaded(name, folder, family="llama", dtype=torch.bfloat16, **sizes):
    write(tiny_model(family, **SIZES | sizes), MAKERS[name](), folder / name)
    return ntcompile.from_pretrained(folder / name, dtype=dtype, device_map=DEVICE)


@torch.no_grad()
def step(model, call, ids):
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    model(ids[:, :-1], **cache_argument(model, cache))
    return call(ids[:, -1:], **cache_argument(model, cache)).logits


def checked_step(model, batch=1, exact=None):
    """Nothing is unpacked, and no matmul is left to a library."""
    backend, ids = Compiled(), tokens(batch, 4)
    exact = exact or copy.deepcopy(model).to(torch.float64)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    results = step(model, compiled, ids), step(model, model, ids), step(exact, exact, ids)
    assert_within_promise(*results)
    left = ("ntcompile.unpack", "ntcompile.packed_linear", "ntcompile.dequantize", "aten.mm")
    assert not [name for name in left if backend.calls[name]], backend.reasons
    return backend


def assert_four_launches(backend):
    assert backend.report.fused["dequantize"] == 7, backend.reasons
    assert backend.calls["ntcompile.gemm"] == 4 + 1, backend.reasons
    assert not backend.calls["ntcompile.gated_activation"] + backend.calls["ntcompile.round_input"]


def sampled(names, usual):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in usual)) for name in names]


@pytest.mark.parametrize("name", sampled(MAKERS, ["gptq_ordered", "fp8_static"]))
def test_a_layer_is_four_launches(name, tmp_path):
    backend = checked_step(loaded(name, tmp_path, "qwen2"))
    assert_four_launches(backend)
    reads_norms_first = name in ("gptq_ordered", "gptq_8_bits") or name.endswith("whole_input")
    assert backend.calls["ntcompile.norm"] == 2 * reads_norms_first


@pytest.mark.parametrize("name", sampled(["nf4_nested", "fp8_blocks"], []))
def test_gate_and_up_in_one_weight(name, tmp_path):
    backend = checked_step(loaded(name, tmp_path, "phi3"))
    assert backend.report.fusions["linear_gate"] == 1, backend.reasons


def test_adapters_are_epilogues(tmp_path):
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, loaded("fp8_weights", tmp_path)).eval()
    assert checked_step(model).report.fusions["linear_lora"] == 2


@pytest.mark.parametrize(
    "name", sampled(["awq", "fp8_blocks", "nvfp4", "nf4_nested"], ["fp8_blocks"])
)
def test_experts(name, tmp_path):
    backend = checked_step(loaded(name, tmp_path, "mixtral"))
    assert backend.report.fused["experts"] == 1, backend.reasons


def test_gpt_oss(tmp_path):
    original = tiny_model("gpt_oss", "eager", num_hidden_layers=1)
    write(original, mxfp4(), tmp_path / "model", r"experts\..*_proj$")
    model = ntcompile.from_pretrained(tmp_path / "model", dtype=torch.bfloat16, device_map=DEVICE)
    assert checked_step(model).calls["ntcompile.routed_experts"] == 1


def reordered_experts(folder, layers_in_an_order):
    """Each expert has three layers, which are packed in turn."""
    places = itertools.count()
    maker = gptq(4, 32, desc_act=True, seed_of=lambda k: next(places) // layers_in_an_order + k)
    twin = write(tiny_model("mixtral", **SIZES), maker, folder / "model", EXPERTS)
    model = ntcompile.from_pretrained(folder / "model", dtype=torch.float32, device_map=DEVICE)
    return model, twin.double()


@pytest.mark.parametrize("batch", [1, pytest.param(9, marks=pytest.mark.slow)])
def test_experts_in_activation_order(batch, tmp_path):
    model, twin = reordered_experts(tmp_path, layers_in_an_order=3)
    twin.set_experts_implementation("eager")
    backend = checked_step(model, batch, exact=twin)
    assert backend.report.fused["experts"] == 1, backend.reasons


@pytest.mark.slow
@torch.no_grad()
def test_a_gate_in_an_order_of_its_own_is_unpacked(tmp_path):
    (model, twin), ids = reordered_experts(tmp_path, layers_in_an_order=1), tokens(1, 4)
    twin.set_experts_implementation("eager")
    compiled = torch.compile(model, backend=(backend := Compiled()), fullgraph=True)
    assert_within_promise(*(each(ids).logits for each in (compiled, model, twin)))
    torch.testing.assert_close(model(ids).logits, twin(ids).logits.float(), atol=1e-4, rtol=1e-4)
    assert "different activation orders" in str(backend.reasons)
    assert backend.calls["ntcompile.unpack"] == 2


def calibrated_experts(folder, name, layers_in_a_range):
    maker = calibrated_apart(name, layers_in_a_range)
    write(tiny_model("mixtral", **SIZES), maker, folder / name, EXPERTS)
    return ntcompile.from_pretrained(folder / name, dtype=torch.float32, device_map=DEVICE)


@pytest.mark.parametrize(
    ("name", "batch"), [("int8_static", 1), pytest.param("fp8_static", 9, marks=pytest.mark.slow)]
)
def test_experts_with_stored_scales(name, batch, tmp_path):
    backend = checked_step(calibrated_experts(tmp_path, name, layers_in_a_range=3), batch)
    assert backend.report.fused["experts"] == 1, backend.reasons


@pytest.mark.slow
@torch.no_grad()
def test_a_gate_with_a_scale_of_its_own_is_unpacked(tmp_path):
    model, ids = calibrated_experts(tmp_path, "fp8_static", layers_in_a_range=1), tokens(1, 4)
    compiled = torch.compile(model, backend=(backend := Compiled()), fullgraph=True)
    exact = copy.deepcopy(model).double()
    assert_within_promise(*(each(ids).logits for each in (compiled, model, exact)))
    assert backend.calls["ntcompile.unpack"] == 2 and backend.reasons


@pytest.mark.slow
def test_texts_that_would_share_a_scale_are_handed_over(tmp_path):
    model, ids = loaded("fp8_whole_input", tmp_path, dtype=torch.float32), tokens(2, 5)
    with pytest.warns(UserWarning, match="depend on the other rows"):
        assert torch.equal(ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY))


@pytest.mark.parametrize("rows", [70, pytest.param(512, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name", sampled(["awq", "fp8_tokens", "fp8_static", "fp8_blocks"], ["awq"])
)
@torch.no_grad()
def test_many_rows(name, rows, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512}
    mlp, backend = loaded(name, tmp_path, **sizes).model.layers[0].mlp, Compiled()
    x = torch.randn(rows, 512, device=DEVICE, dtype=torch.bfloat16)
    actual = torch.compile(mlp, backend=backend)(x)
    assert_within_promise(actual, mlp(x), copy.deepcopy(mlp).to(torch.float64)(x.double()))
    assert backend.calls["ntcompile.gemm"] == 2, backend.reasons


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq_ordered", "nf4_nested"])
def test_generate(name, tmp_path):
    model, ids = loaded(name, tmp_path, dtype=torch.float32), tokens(1, 5)
    assert torch.equal(ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY))


@pytest.mark.parametrize(
    ("kind", "nested"), [("nf4", True), pytest.param("fp4", False, marks=pytest.mark.slow)]
)
def test_a_model_that_transformers_loaded_with_bitsandbytes(kind, nested, tmp_path):
    model = by_bitsandbytes(tiny_model("qwen2", **SIZES), tmp_path, torch.bfloat16, kind, nested)
    model.save_pretrained(tmp_path / "packed")
    exact = ntcompile.from_pretrained(tmp_path / "packed", dtype=torch.float64, device_map=DEVICE)
    assert_four_launches(checked_step(model, exact=exact))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:ntcompile launches each step from the host")
def test_such_a_model_is_served(tmp_path):
    model, ids = (
        by_bitsandbytes(tiny_model("qwen2", **SIZES), tmp_path, torch.float32),
        tokens(1, 5),
    )
    assert torch.equal(ntcompile.generate(model, ids, **GREEDY), model.generate(ids, **GREEDY))


@pytest.mark.parametrize("loader", sampled(["transformers", "ntcompile"], ["transformers"]))
def test_qlora_trains(loader, tmp_path):
    if loader == "transformers":
        base = by_bitsandbytes(tiny_model("qwen2", **SIZES), tmp_path, torch.float32)
    else:
        base = loaded("nf4_nested", tmp_path, dtype=torch.float32)
    config = peft.LoraConfig(r=4, target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    mlp = peft.inject_adapter_in_model(config, base).model.layers[0].mlp
    x = torch.randn(2, 6, 128, device=DEVICE, requires_grad=True)
    trained = [x, *(p for p in mlp.parameters() if p.requires_grad)]
    compiled = torch.compile(mlp, backend=Compiled(), fullgraph=True)
    actual, eager = (torch.autograd.grad(f(x).square().mean(), trained) for f in (compiled, mlp))
    assert len(trained) == 5
    torch.testing.assert_close(actual, eager)
