"""A restart loads what an earlier process compiled, and never what would be stale."""

import copy
import json
import os
import shutil

import graph_store
import peft
import pytest
import torch
import transformers
from generating import GREEDY, LOGITS, agree
from numerics import DEVICE
from processes import finish, start
from tiny_models import tiny_model, tokens
from torch._dynamo.utils import counters
from transformers.models.llama import modeling_llama

from ntcompile._compat import artifacts
from ntcompile.errors import FallbackWarning
from ntcompile.generation import saved
from ntcompile.runtime import cache

SHORT = {"max_new_tokens": 2, **LOGITS}


def restart():
    graph_store.restart()
    counters.clear()


def traces(model, **settings):
    """How many graphs a new process would trace for this model. Its logits must be right."""
    restart()
    agree(copy.deepcopy(model), tokens(1, 5), **SHORT, **settings)
    return counters["stats"]["unique_graphs"]


@pytest.fixture(autouse=True)
def nothing_loaded():
    """Unlike the other tests of generation, these load what was saved."""


@pytest.fixture
def folder(tmp_path):
    with graph_store.saving_traces(tmp_path / "cache"):
        yield tmp_path / "cache"
    restart()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Where the tests share what was saved for the plain model."""
    return tmp_path_factory.mktemp("first_run") / "cache"


@pytest.fixture
def model(folder, first_run, traced):
    model = tiny_model("llama", num_hidden_layers=1)
    if not first_run.exists():
        assert traces(model) == 2
        shutil.copytree(folder, first_run)
    shutil.copytree(first_run, folder, dirs_exist_ok=True)
    assert traces(model) == 0
    return model


def test_other_weights_of_the_same_shapes(model):
    torch.manual_seed(1)
    tuned = tiny_model("llama", num_hidden_layers=1)
    tuned.config.name_or_path = "a fine-tune"
    assert not torch.equal(tuned.lm_head.weight, model.lm_head.weight)
    assert traces(tuned) == 0
    with torch.no_grad():  # In the same process, and then with another tensor in its place.
        tuned.lm_head.weight.neg_()
        agree(tuned, tokens(1, 9), **SHORT)
        tuned.lm_head.weight = torch.nn.Parameter(tuned.lm_head.weight.roll(1, 0))
        agree(tuned, tokens(1, 300), **SHORT)
    assert counters["stats"]["unique_graphs"] == 0


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def with_lora(model, _, alpha=8):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=alpha)
    return peft.get_peft_model(model, config).eval()


def layer(model):
    return model.model.layers[0]


CHANGES = {
    "a_method": lambda _, patch: patch.setattr(
        modeling_llama.LlamaMLP, "forward", doubled(modeling_llama.LlamaMLP.forward)
    ),
    "a_function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
    "a_method_of_torch": lambda _, patch: patch.setattr(
        torch.nn.Linear, "forward", doubled(torch.nn.Linear.forward)
    ),
    "a_function_of_torch": lambda _, patch: patch.setattr(
        torch.nn.functional, "silu", lambda x, **_: x.tanh()
    ),
    "an_attribute": lambda model, _: setattr(layer(model).self_attn, "scaling", 3.0),
    "the_config": lambda model, _: model.set_attn_implementation("eager"),
    "a_module": lambda model, _: setattr(layer(model).mlp, "act_fn", torch.nn.Tanh()),
    "a_bias": lambda model, _: setattr(
        layer(model).mlp.up_proj,
        "bias",
        torch.nn.Parameter(torch.ones(model.config.intermediate_size, device=DEVICE)),
    ),
    "a_layout": lambda model, _: setattr(
        model.lm_head, "weight", torch.nn.Parameter(model.lm_head.weight.T.contiguous().T)
    ),
    "the_dtype": lambda model, _: model.double(),
    "an_adapter": with_lora,
    "our_source_or_a_library": lambda _, patch: patch.setattr(cache, "fingerprint", lambda: "new"),
    "the_gpu": lambda _, patch: patch.setattr(artifacts, "hardware", lambda _: "another"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_traced_again(change, model, monkeypatch):
    assert traces(CHANGES[change](model, monkeypatch) or model) == 2


@pytest.mark.parametrize(
    ("change", "is_loaded"),
    [*((name, True) for name in list(CHANGES)[:5]), ("a_method_of_torch", False)],
)
def test_a_change_between_two_calls(change, is_loaded, model, folder, monkeypatch):
    restart()
    if not is_loaded:
        shutil.rmtree(folder)
    agree(model, tokens(1, 5), **SHORT)
    assert counters["stats"].pop("unique_graphs", 0) == (0 if is_loaded else 2)
    CHANGES[change](model, monkeypatch)
    agree(model, tokens(1, 5), **SHORT)
    assert counters["stats"]["unique_graphs"] == 2


def test_adapters_and_options_each_have_their_own(model):
    adapted = [with_lora(copy.deepcopy(model), None, alpha) for alpha in (8, 16)]
    config = transformers.CompileConfig(backend="ntops", mode=None)
    config.options = {"ntops.disable": ["rope"]}
    for expected in (2, 0):
        assert [traces(each) for each in adapted] == [expected, 0]  # A scale is no part of a graph.
        assert traces(model, compile_config=config) == expected


@pytest.mark.parametrize(
    "setting",
    [lambda: torch.device(DEVICE), lambda: torch._inductor.config.patch(epilogue_fusion=False)],
    ids=["default_device", "inductors_config"],
)
def test_a_setting_of_the_process(setting, model):
    with setting():
        assert [traces(model), traces(model)] == [2, 0]


def test_a_custom_pass_is_never_saved(model, caplog):
    with torch._inductor.config.patch(post_grad_custom_post_pass=lambda graph: None):
        assert [traces(model), traces(model)] == [2, 2]
    assert "because its options hold code" in caplog.text


def test_a_stance_that_forces_eager(model):
    restart()
    with torch.compiler.set_stance("force_eager"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved.SavedGraphs, "_load", lambda *_: pytest.fail("it was loaded"))
        agree(model, tokens(1, 5), **SHORT)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-9] + b"0" * 9],
    ids=["cut", "empty", "overwritten"],
)
def test_damaged_files_are_rebuilt(damage, model, folder):
    for file in filter(os.path.isfile, folder.glob("ntcompile/**/*")):
        file.write_bytes(damage(file.read_bytes()))
    assert [traces(model), traces(model)] == [2, 0]


@pytest.mark.parametrize("place", ["", "ntcompile", "ntcompile/steps/*", "ntcompile/steps/*/*"])
def test_a_place_that_others_can_write_to(place, model, folder):
    for path in folder.glob(place) if place else [folder]:
        path.chmod(0o777)
    with pytest.warns(FallbackWarning, match="other users can write"):
        assert traces(model) == 2


def test_a_folder_that_cannot_be_written(model, folder):
    shutil.rmtree(folder / "ntcompile")
    (folder / "ntcompile").touch()
    assert traces(model) == 2


MODEL = """
import torch

class Head(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * {}
"""
SCRIPT = """
import json, sys, torch, transformers, ntcompile
from torch._dynamo.utils import counters
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from modeling import Head
from ntcompile.runtime import Kernel

generated, arranged = [], Kernel.arranged
Kernel.arranged = lambda *arguments: generated.append(0) or arranged(*arguments)
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
model.lm_head = Head(32, 64)
model.to(sys.argv[1]).eval()
quantize_(model.model.layers[0].mlp, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
ids = torch.tensor([[1, 2, 3]], device=model.device)
settings = json.loads(sys.argv[2])
ours, theirs = ntcompile.generate(model, ids, **settings), model.generate(ids, **settings)
torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
has_rules = "ntcompile.passes.manager" in sys.modules
print(json.dumps([counters["stats"]["unique_graphs"], bool(generated), has_rules]))
"""


def test_real_processes(folder, tmp_path):
    def process():
        settings = json.dumps(GREEDY | SHORT)
        return start("-W", "error:ntcompile", "-c", SCRIPT, DEVICE, settings, cwd=tmp_path)

    def work(process):
        return json.loads(finish(process)[0])

    (tmp_path / "modeling.py").write_text(MODEL.format("2"))
    assert work(process()) == [2, True, True]
    assert list(map(work, [process(), process()])) == [[0, False, False]] * 2  # Two at once.
    (tmp_path / "modeling.py").write_text(MODEL.format("-3"))
    assert work(process())[0] == 2
