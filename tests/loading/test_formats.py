"""Each format gives the weights and the results that its makers' code gives."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from makers import (
    EXPERTS,
    MAKERS,
    Maker,
    bitsandbytes,
    calibrated_apart,
    edit_config,
    gptq,
    library,
    mxfp4,
    write,
)
from numerics import DEVICE
from safetensors.torch import load_file
from tiny_models import tiny_model, tiny_vision_model, tokens

import ntcompile
from ntcompile.ops.gemm.integers import Integers

# No multiple of 128, so the last group or block of a row is partial.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1}


def load(folder, **options):
    return ntcompile.from_pretrained(folder, device_map=DEVICE, **options)


@torch.no_grad()
def assert_same_logits(model, twin):
    ids = tokens(2, 5)
    torch.testing.assert_close(model(ids).logits, twin(ids).logits, rtol=1e-4, atol=1e-4)


def size_of(model):
    return sum(
        {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values()
    )


@pytest.mark.parametrize("name", MAKERS)
def test_dense_layers(name, tmp_path):
    folder = tmp_path / name
    twin = write(tiny_model("qwen2", **SIZES), MAKERS[name](), folder, shards=3)
    model = load(folder)
    for path, own in twin.named_modules():
        if path.endswith("_proj"):
            layer, x = model.get_submodule(path), torch.randn(7, own.in_features, device=DEVICE)
            torch.testing.assert_close(layer.weight.clone(), own.weight, rtol=1e-6, atol=1e-8)
            torch.testing.assert_close(layer(x), own(x))
    assert size_of(model) <= sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("name", ["awq", "int4_zeros"])
def test_the_zero_points_of_small_groups_stay_nibbles(name, tmp_path):
    write(tiny_model("llama", **SIZES), MAKERS[name](), tmp_path / name)
    stored = load_file(tmp_path / name / "model.safetensors")
    in_file = sum(tensor.nbytes for key, tensor in stored.items() if "0.mlp.up_proj." in key)
    assert size_of(load(tmp_path / name).model.layers[0].mlp.up_proj) <= in_file


@pytest.mark.parametrize("name", ["int4_by_row", "int8", "fp8_blocks", "nf4_nested"])
@pytest.mark.parametrize("width", [37, 42])
def test_odd_widths(name, width, tmp_path):
    original = tiny_model("llama", **SIZES | {"intermediate_size": width})
    twin = write(original, MAKERS[name](), tmp_path / name)
    own, expected = (model.model.layers[0].mlp for model in (load(tmp_path / name), twin))
    for path in ("up_proj", "down_proj"):
        torch.testing.assert_close(
            getattr(own, path).weight.clone(), getattr(expected, path).weight
        )


@pytest.mark.parametrize(
    "name", ["awq", "gptq_ordered", "int4", "fp8_weights", "nvfp4", "nf4_nested"]
)
def test_experts_that_are_stored_one_by_one(name, tmp_path):
    twin = write(tiny_model("mixtral", **SIZES), MAKERS[name](), tmp_path / name)
    model = load(tmp_path / name)
    assert not list(model.model.layers[0].mlp.experts.parameters())
    assert_same_logits(model, twin)


def test_experts_round_both_of_their_inputs(tmp_path):
    maker = MAKERS["fp8_tokens"]()
    twin = write(tiny_model("mixtral", **SIZES), maker, tmp_path / "model")
    own, expected = (m.model.layers[0].mlp.experts for m in (load(tmp_path / "model"), twin))
    gate = expected._apply_gate
    expected._apply_gate = lambda both: maker.round({}, gate(both))
    x, weights = torch.randn(3, 64, device=DEVICE), torch.rand(3, 2, device=DEVICE)
    ids = torch.tensor([[0, 3], [1, 0], [2, 3]], device=DEVICE)
    torch.testing.assert_close(own(x, ids, weights), expected(maker.round({}, x), ids, weights))


@pytest.mark.parametrize(("name", "layers_in_a_range"), [("fp8_static", 3), ("int8_static", 1)])
def test_each_expert_keeps_its_stored_scales(name, layers_in_a_range, tmp_path):
    maker = calibrated_apart(name, layers_in_a_range)
    twin = write(tiny_model("mixtral", **SIZES), maker, tmp_path / name, EXPERTS)
    own, exact = (m.model.layers[0].mlp.experts for m in (load(tmp_path / name), twin))
    stored = load_file(tmp_path / name / "model.safetensors", DEVICE)

    def rounded(x, expert, layer):
        prefix = f"model.layers.0.block_sparse_moe.experts.{expert}.{layer}."
        return maker.round({key.removeprefix(prefix): t for key, t in stored.items()}, x)

    def result(x, expert):
        gate, up = exact.gate_up_proj[expert].chunk(2)
        hidden = F.silu(rounded(x, expert, "w1") @ gate.T) * (rounded(x, expert, "w3") @ up.T)
        return rounded(hidden, expert, "w2") @ exact.down_proj[expert].T

    x, weights = torch.randn(3, 64, device=DEVICE), torch.rand(3, 2, device=DEVICE)
    ids = [[0, 3], [1, 0], [2, 3]]
    results = [torch.cat([result(row[None], expert) for expert in its]) for row, its in zip(x, ids)]
    expected = (torch.stack(results) * weights[..., None]).sum(1)
    torch.testing.assert_close(own(x, torch.tensor(ids, device=DEVICE), weights), expected)


def test_gpt_oss(tmp_path):
    original = tiny_model("gpt_oss", "eager", **SIZES | {"intermediate_size": 64})
    twin = write(original, mxfp4(), tmp_path / "model", r"experts\..*_proj$")
    assert_same_logits(load(tmp_path / "model"), twin)


@pytest.mark.parametrize(
    "pattern",
    [r"(q_proj|w2)\.weight", r"(lm_head|gate|embed_tokens)\.weight"],
    ids=["some_layers", "head_router_and_embedding"],
)
def test_the_tensors_say_which_layers_are_quantised(pattern, tmp_path):
    twin = write(tiny_model("mixtral", **SIZES), MAKERS["int4"](), tmp_path / "model", pattern)
    assert_same_logits(load(tmp_path / "model"), twin)


def test_a_tied_head_stays_tied_unless_it_is_quantised(tmp_path):
    write(tiny_model("llama", **SIZES, tie_word_embeddings=True), gptq(4, 32), tmp_path / "tied")
    model = load(tmp_path / "tied")
    assert model.lm_head.weight is model.model.embed_tokens.weight

    twin = write(tiny_model("llama", **SIZES), gptq(4, 32), tmp_path / "head", r"lm_head\.weight")
    edit_config(tmp_path / "head", tie_word_embeddings=True)
    (model := load(tmp_path / "head")).tie_weights()
    assert_same_logits(model, twin)


def test_layers_with_schemes_of_their_own(tmp_path):
    def mixed(usual, wide, settings):
        return Maker(settings, lambda w: (wide if w.shape[1] == 160 else usual).pack(w))

    usual, wide = gptq(4, 32), gptq(8, 64)
    own = {"dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}}
    by_gptq = mixed(usual, wide, usual.settings | own)
    usual, wide = MAKERS["int4"](), MAKERS["fp8_weights"]()
    groups = {
        "group_1": wide.settings["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]}
    }
    own = {"config_groups": usual.settings["config_groups"] | groups, "format": "mixed-precision"}
    for index, maker in enumerate([by_gptq, mixed(usual, wide, usual.settings | own)]):
        twin = write(tiny_model("llama", **SIZES), maker, folder := tmp_path / str(index))
        assert_same_logits(load(folder), twin)


def test_layers_that_transformers_keeps_transposed(tmp_path):
    """GPT-2's. Its checkpoints have them as a `Linear` would."""
    plain = bitsandbytes()

    def pack(weight):
        tensors, twin = plain.pack(weight.T)
        return tensors, twin.T

    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=128)
    original = transformers.GPT2LMHeadModel(config)
    twin = write(original, Maker(plain.settings, pack), tmp_path / "model", r"\.c_.*weight")
    assert_same_logits(load(tmp_path / "model"), twin)


def test_a_vision_model_with_the_settings_in_its_text_config(tmp_path):
    original, maker, folder = tiny_vision_model("llava"), MAKERS["awq"](), tmp_path / "model"
    twin = write(original, maker, folder, r"language_model.*_proj\.weight")
    text = original.config.text_config.to_dict() | {"quantization_config": maker.settings}
    edit_config(folder, quantization_config=None, text_config=text)
    model = load(folder)
    assert type(model) is type(original)
    assert_same_logits(model, twin)
    assert {p.dtype for p in load(folder, dtype=torch.bfloat16).parameters()} == {torch.bfloat16}


def test_a_checkpoint_that_transformers_wrote_with_bitsandbytes(tmp_path):
    library("bitsandbytes")
    tiny_model("llama", **SIZES).save_pretrained(tmp_path / "dense")
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    theirs = load(tmp_path / "dense", quantization_config=config)
    theirs.save_pretrained(tmp_path / "packed")
    assert_same_logits(load(tmp_path / "packed"), theirs.dequantize(torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "nf4_nested"])
def test_smollm2_gives_the_text_of_its_twin(name, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        original = ntcompile.from_pretrained(source, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {source}")
    twin = write(original, MAKERS[name](), tmp_path / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(DEVICE)
    greedy = {"do_sample": False, "max_new_tokens": 8}
    model, expected = load(tmp_path / name), twin.generate(ids, **greedy)
    assert len(set(expected[0, ids.shape[1] :].tolist())) > 4
    assert torch.equal(model.generate(ids, **greedy), expected)
    if DEVICE == "cpu":  # Our loop with no kernels, on which the interpreter would take an hour.
        greedy["compile_config"] = transformers.CompileConfig(backend="eager", mode=None)
    assert torch.equal(ntcompile.generate(model, ids, **greedy), expected)


@pytest.mark.parametrize(("bits", "shifts"), [(4, (0, -1)), (4, (0, 5)), (3, (0, 3))])
def test_codes_are_whole_nibbles_or_bytes(bits, shifts):
    with pytest.raises(ValueError, match="cannot hold codes"):
        Integers(torch.zeros(2, 2, dtype=torch.uint8), bits, shifts=shifts)
