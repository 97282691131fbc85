"""Libraries that call `model.generate` give the same results on an attached model.

Each recipe in the docs runs too.
"""

import copy
import io
import os
import re
import shlex
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from numerics import DEVICE
from processes import ROOT
from tiny_chat import save_tiny_chat, tiny_tokenizer
from tiny_models import tiny_model

import ntcompile
from ntcompile.tools.cli import main

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("traced")]
PROMPTS = ["w10 w11 w12", "w13", "w14 w15 w16 w17 w18", "w19 w20"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """TRL would report each trainer to the hub, and accelerate keeps its settings for good."""
    import accelerate

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def both(steps):
    """What `use(model, tokenizer)` gives without our loop, and with it."""

    def run(use):
        model = tiny_model("llama", num_hidden_layers=1)
        theirs = use(copy.deepcopy(model), tiny_tokenizer())
        assert not steps
        ours = use(ntcompile.attach(model), tiny_tokenizer())
        assert steps
        return theirs, ours

    return run


def test_pipeline(both):
    def use(model, tokenizer):
        pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
        settings = {"max_new_tokens": 5, "do_sample": False}
        chat = [{"role": "user", "content": PROMPTS[0]}]
        return pipe(PROMPTS, batch_size=2, **settings), pipe(chat, **settings)

    theirs, ours = both(use)
    assert ours == theirs


def test_lm_eval(both):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    def use(model, tokenizer):
        evaluated = huggingface.HFLM(model, tokenizer=tokenizer, batch_size=2)
        settings = {"until": ["w3", "w11"], "max_gen_toks": 8}
        requests = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in PROMPTS]
        return evaluated.generate_until(requests)

    theirs, ours = both(use)
    assert ours == theirs and len({len(text.split()) for text in ours}) > 1


@pytest.mark.parametrize("rank", [None, 4], ids=["full", "lora"])
def test_grpo(rank, both, traced):
    trl = pytest.importorskip("trl")
    import datasets
    import peft

    def use(model, tokenizer):
        def reward(completions, **_):
            texts.append(completions)
            graphs.append(len(traced))
            return [float(index % 2) for index in range(len(completions))]

        texts = []
        settings = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 2}
        settings |= {"max_completion_length": 5, "top_k": 1, "bf16": False}
        config = trl.GRPOConfig("runs", use_cpu=DEVICE == "cpu", save_strategy="no", **settings)
        torch.manual_seed(0)
        trainer = trl.GRPOTrainer(
            model,
            reward,
            config,
            datasets.Dataset.from_dict({"prompt": PROMPTS[:2]}),
            processing_class=tokenizer,
            peft_config=rank and peft.LoraConfig(r=rank, task_type="CAUSAL_LM"),
        )
        # Greedy texts of one prompt are equal, and their gradients cancel.
        trainer.add_callback(Nudge())
        trainer.train()
        return texts, model.state_dict()

    class Nudge(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.get_output_embeddings().weight.data.neg_()

    graphs = []
    (their_texts, their_weights), (texts, weights) = both(use)
    assert texts == their_texts and sorted(texts[0]) != sorted(texts[1])
    torch.testing.assert_close(weights, their_weights)
    assert graphs[3] == graphs[-1]


def recipes():
    """Each heading's code blocks. They run in one folder, where every hub name is a tiny model."""
    page = (ROOT / "docs/recipes.md").read_text()
    for title, text in re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        yield pytest.param(re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S), id=title)


def run_python(code, monkeypatch):
    for library in {"trl", "lm_eval"} & set(re.findall(r"^(?:import|from) (\w+)", code, re.M)):
        pytest.importorskip(library)
    exec(compile(code, "docs/recipes.md", "exec"), {"__name__": "__main__"})


def run_sh(code, monkeypatch):
    """Each line is `ntcompile ...`, or `echo TEXT | ntcompile ...`."""
    for line in code.splitlines():
        words = shlex.split(line, comments=True)
        start = words.index("ntcompile")
        monkeypatch.setattr("sys.stdin", io.StringIO(words[1] if start else "Hello"))
        assert main(words[start + 1 :]) == 0


@pytest.mark.parametrize("blocks", list(recipes()))
@torch.compiler.set_stance("force_eager")
def test_a_recipe(blocks, steps, monkeypatch):
    for name in set(re.findall(r"HuggingFaceTB/[\w.-]+", repr(blocks))):
        model, _ = save_tiny_chat(name)
        # Its texts end within a few tokens.
        model.generation_config.update(eos_token_id=list(range(2, 64)))
        model.generation_config.save_pretrained(name)
    for language, code in blocks:
        {"python": run_python, "sh": run_sh}[language](code, monkeypatch)
    assert steps
