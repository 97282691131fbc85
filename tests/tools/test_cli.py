import json
import os
import re
import shutil
from pathlib import Path

import pytest
import transformers
from processes import run
from tiny_chat import save_tiny_chat
from tiny_models import SIZES

from ntcompile.tools.cli import main

BAD_CONFIGS = {
    "activation": {"hidden_act": "swishy"},
    "rope": {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}},
    "heads": {"num_key_value_heads": 3},
    "width": {"hidden_size": "wide"},
    "gpt2": {"model_type": "gpt2"},
    "bloom": {"model_type": "bloom"},
}
BAD_WEIGHTS = {
    "pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "damaged": "not weights",
}


@pytest.fixture
def config(tmp_path):
    transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}).save_pretrained(tmp_path)
    return str(tmp_path / "config.json")


@pytest.mark.parametrize("workload", ["prefill", "decode"])
def test_explain(config, workload, tmp_path, capsys):
    report = tmp_path / "report.json"
    assert main(["explain", config, "--workload", workload, "--length=8", f"--json={report}"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Generation: served\n- Texts are packed")
    assert "ntcompile.gemm" in printed
    assert json.loads(report.read_text())["generation"]["is_served"]
    fused = {"attention": 1, "rms_norm": 3, "rope": 2, "silu_mul": 1}
    assert json.loads(report.read_text())["fused"] == fused


def test_explain_a_quantised_model(config, capsys):
    assert (
        main(["explain", config, "--workload=decode", "--length=8", "--quantize=fp8-dynamic"]) == 0
    )
    printed = capsys.readouterr().out
    assert "ntcompile.gemm" in printed and "_scaled_mm" not in printed


@pytest.mark.slow
def test_bench(config, tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = ("--workload=decode", "--quantize=int4", f"--json={results}", f"--chart={chart}")
    printed, progress = run("-m", "ntcompile", "bench", config, "--length=8", *options)
    rows = json.loads(results.read_text())["results"]
    assert [row["contender"] for row in rows] == ["eager", "inductor", "ntops"]
    assert all(row["milliseconds"] > 0 and row["contender"] in printed for row in rows)
    assert rows[-1]["error"] <= 1 and "ntops: checked" in progress
    assert "<svg" in chart.read_text()


@pytest.mark.slow
def test_bench_of_whole_requests(config, tmp_path):
    results = tmp_path / "results.json"
    printed, _ = run("-m", "ntcompile", "bench", config, "--workload=mixed", f"--json={results}")
    row = json.loads(results.read_text())["results"][0]
    assert row["contender"] == "ntcompile" and row["error"] <= 1
    assert row["milliseconds"] > 0 and row["first_token_ms"] > 0
    assert all(column in printed for column in ("tokens/s", "first token ms", "a token ms"))


@pytest.mark.slow
def test_bench_with_drafts(tmp_path):
    save_tiny_chat(tmp_path)
    results, drafting = tmp_path / "results.json", ["--lookup=2", "--prompt=w9 w8 w9 w8"]
    command = "bench", tmp_path, "--workload=serve", f"--json={results}"
    printed, _ = run("-m", "ntcompile", *command, *drafting)
    plain, drafted = json.loads(results.read_text())["results"]
    assert plain["tokens_a_round"] is None and 1 <= drafted["tokens_a_round"] <= 3
    assert drafted["error"] <= 1 and "tokens a round" in printed


@pytest.mark.slow
def test_survey():
    printed, _ = run("-m", "ntcompile", "survey", "granite", "--jobs=1")
    assert printed.strip().endswith("1 agrees") and re.search(r"granite .* 6 +\| agrees", printed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "./missing"], "does not exist"),
        (["bench", "not a name"], "cannot read a model config"),
        (["explain", "{folder}/broken.json"], "cannot read a model config"),
        (["bench", "{folder}/vit"], "not a causal LM"),
        (["explain", "{folder}/bert"], "not a causal LM"),
        (["explain", "{config}", "--length=9999"], "has positions for a prompt of 512"),
        (["bench", "{config}", "--json={folder}/no/such.json"], "cannot write"),
        (["explain", "{folder}/activation.json"], "knows no hidden_act 'swishy'"),
        (["bench", "{folder}/activation.json"], "knows no hidden_act 'swishy'"),
        (["explain", "{folder}/rope.json"], "knows no rope_type 'spiral'"),
        (["explain", "{folder}/heads.json"], "does not run in eager"),
        (["explain", "{folder}/width.json"], "'hidden_size' expected int"),
        (["explain", "{folder}/bloom.json", "--attention=sdpa"], "does not support an attention"),
        (["explain", "{folder}/pointer"], "`git lfs pull`: model.safetensors"),
        (["explain", "{folder}/damaged"], "cannot load"),
        (["explain", "{folder}"], "To use random weights"),
        (["explain", "{folder}/gpt2.json", "--quantize=int8"], "no nn.Linear layer to quantize"),
        (["explain", "{config}", "--quantize=int4-tiled"], "int4-tiled"),
        (["chat", "./missing"], "does not exist"),
        (["chat", "{config}"], "tokenizer"),
        (["survey", "llamas"], "no causal LM family llamas"),
        (["build", "{folder}/out", "--arch=75"], "architecture is one of"),
        (["build", "{folder}/out", "--head-sizes=300"], "at most 256"),
    ],
)
def test_one_clear_error(arguments, message, config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # The commands set variables.
    (tmp_path / "broken.json").write_text("{")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    llama = json.loads(Path(config).read_text())
    for name, settings in BAD_CONFIGS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(llama | settings))
    for name, weights in BAD_WEIGHTS.items():
        (tmp_path / name).mkdir()
        shutil.copy(config, tmp_path / name)
        (tmp_path / name / "model.safetensors").write_text(weights)
    assert main([part.format(folder=tmp_path, config=config) for part in arguments]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("ntcompile: error:") and message in last
