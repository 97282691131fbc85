"""Decode steps of whole models with quantised layers."""

import copy

import pytest
import torch
import transformers
from compiled import Compiled
from numerics import DEVICE, assert_within_promise
from tiny_models import tiny_model, tokens
from torchao import quantization

import ntcompile
from ntcompile._compat.transformers import cache_argument
from ntcompile.tools.quantize import quantize


@torch.no_grad()
def step(model, call, ids):
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    model(ids[:, :-1], **cache_argument(model, cache))
    return call(ids[:, -1:], **cache_argument(model, cache)).logits


def check_step(model, exact, ids):
    """A layer is four products, with nothing of its weights left for Inductor."""
    backend, layers = Compiled(), model.config.num_hidden_layers
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    results = step(model, compiled, ids), step(model, model, ids), step(exact, exact, ids)
    assert_within_promise(*results)
    assert backend.report.fused["dequantize"] == 7 * layers, backend.reasons
    assert backend.calls["ntcompile.gemm"] == 4 * layers + 1, backend.reasons
    assert backend.calls["ntcompile.cached_attention"] == layers
    assert not backend.calls["ntcompile.norm"]
    assert not backend.calls["ntcompile.gated_activation"]


@pytest.mark.parametrize(
    ("family", "name", "batch"),
    [
        ("qwen2", "int4", 3),
        ("qwen3", "fp8", 1),
        pytest.param("llama", "int4-tiled", 1, marks=pytest.mark.gpu),
    ],
)
def test_formats_of_the_commands(family, name, batch):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    model = quantize(tiny_model(family, dtype=torch.bfloat16, **sizes), name)
    check_step(model, copy.deepcopy(model).double(), tokens(batch, 6))


def dequantised(model, original):
    """The original model with the weights that torchao's tensors stand for, in float64."""
    exact = original.double()
    for name, weight in model.named_parameters():
        if hasattr(weight, "qdata"):
            codes, scale = weight.qdata.double(), weight.scale.double()
            groups = codes.view(len(codes), scale.shape[-1], -1) * scale[..., None]
            exact.get_parameter(name).data = groups.flatten(1)
    return exact


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (quantization.Int8WeightOnlyConfig, {"version": 2}),
        (
            quantization.Int8WeightOnlyConfig,
            {"version": 2, "granularity": quantization.PerGroup(32)},
        ),
        (quantization.Float8WeightOnlyConfig, {}),
    ],
    ids=["int8", "int8_groups", "fp8"],
)
def test_torchao(config, options):
    original = tiny_model("llama", dtype=torch.bfloat16, num_hidden_layers=1)
    model = copy.deepcopy(original)
    quantization.quantize_(model.model, config(**options, set_inductor_config=False))
    check_step(model, dequantised(model, original), tokens(1, 6))


@pytest.mark.gpu
@torch.no_grad()
def test_torchao_int4_with_a_padded_weight():
    layer = torch.nn.Linear(384, 64, device=DEVICE, dtype=torch.bfloat16)
    packing = {"int4_packing_format": "tile_packed_to_4d", "set_inductor_config": False}
    quantization.quantize_(layer, quantization.Int4WeightOnlyConfig(**packing))
    x, backend = torch.randn(2, 384, device=DEVICE, dtype=torch.bfloat16), Compiled(inductor=True)
    bias, layer.bias = layer.bias, None
    exact = x.double() @ layer(torch.eye(384).to(x)).double() + bias
    layer.bias = bias
    assert_within_promise(torch.compile(layer, backend=backend)(x), layer(x), exact)
    assert backend.calls["ntcompile.gemm"] == 1 and not backend.calls["aten.constant_pad_nd"]


@pytest.mark.slow
def test_generate_gives_the_same_tokens():
    model, ids = quantize(tiny_model("llama", num_hidden_layers=1), "int8"), tokens(1, 40)
    greedy = {"do_sample": False, "max_new_tokens": 3, "eos_token_id": None}
    assert torch.equal(ntcompile.generate(model, ids, **greedy), model.generate(ids, **greedy))


def test_real_weights_in_int8(request):
    """The interpreter would take minutes over the whole model."""
    name, is_whole = "HuggingFaceTB/SmolLM2-135M-Instruct", request.config.getoption("exhaustive")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, **({} if is_whole else {"num_hidden_layers": 2})
        )
    except OSError:
        pytest.skip(f"cannot download {name}")
    if not is_whole:
        model.resize_token_embeddings(4096)
    model = quantize(model.to(DEVICE).eval(), "int8")
    ids = torch.tensor([[504, 3575, 282, 1000, 314]], device=DEVICE)
    check_step(model, copy.deepcopy(model).double(), ids)
