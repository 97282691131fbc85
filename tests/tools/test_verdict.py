"""What `ntcompile explain` says of generation."""

import inspect

import pytest
import torch
from processes import ROOT
from tiny_models import tiny_model

from ntcompile.tools.verdict import CURES, verdict_on


@torch.library.custom_op("ntcompile_tests::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return -x


negated.register_fake(torch.empty_like)


def printing(x):
    return print(end="") or x


def test_a_model_that_is_served_in_a_slower_way(caplog):
    model = tiny_model("llama", num_hidden_layers=1, sliding_window=4)
    model.model.norm.forward = lambda x: negated(x)
    verdict = verdict_on(model)
    assert verdict.is_served and "read by transformers" in str(verdict)
    assert "no CUDA graph, because the model calls ntcompile_tests.negated" in str(verdict)
    assert "compiling" not in caplog.text


def test_a_model_that_needs_one_length():
    assert "one length" in str(verdict_on(tiny_model("bloom", "eager", num_hidden_layers=1)))


@pytest.mark.parametrize(
    ("change", "reason", "cure"),
    [
        (lambda model: model.set_attn_implementation("flex_attention"), "flex_attention", "sdpa"),
        (lambda model: model.generation_config.update(num_beams=2), "beam search", "num_beams=1"),
        (
            lambda model: setattr(model.model.norm, "forward", printing),
            f"{__file__}:{inspect.getsourcelines(printing)[1] + 1}",
            "that line",
        ),
    ],
    ids=["attention", "generation_config", "graph_break"],
)
def test_a_model_that_is_not_served(change, reason, cure):
    change(model := tiny_model("llama", num_hidden_layers=1))
    title, why, how = str(verdict_on(model)).splitlines()
    assert "not served" in title and reason in why and cure in how


def test_each_cure_is_for_a_reason_that_exists():
    source = "".join(path.read_text() for path in (ROOT / "ntcompile/generation").rglob("*.py"))
    assert [part for part in CURES if part not in source] == []
