"""Families that each need something of the adapters, in the tiny sizes of the survey."""

import inspect

import pytest
import torch
import transformers
from generating import LOGITS, agree, padded
from numerics import DEVICE, randn
from tiny_models import tiny_encoder_decoder, tiny_model, tokens

from ntcompile.errors import FallbackWarning
from ntcompile.generation.adapters.bounds import CheckedIndices
from ntcompile.tools.survey import tiny
from ntcompile.tools.survey.generating import check_generation
from ntcompile.tools.survey.verdicts import AGREES, DISAGREES, HANDED_OVER


def surveyed(family, task, traces_only=True):
    return [row.verdict for row in check_generation(family, task, DEVICE, traces_only=traces_only)]


def built(family, task=tiny.CAUSAL):
    for build in tiny.candidates(family, task):
        try:
            return build().to(DEVICE)
        except ValueError:  # It is too short for every kind of layer.
            continue


@pytest.mark.parametrize(
    ("family", "task"),
    [
        pytest.param("t5gemma", tiny.SEQ2SEQ, id="a source longer than a window"),
        pytest.param("moonshine", tiny.SPEECH, id="a mask that the encoder gives"),
        pytest.param("paligemma", tiny.VISION, id="positions from one, and a prefix"),
        pytest.param("moshi", tiny.CAUSAL, id="a window that only the cache applies"),
        pytest.param("ctrl", tiny.CAUSAL, id="a buffer that is set to itself"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("led", tiny.SEQ2SEQ),
                ("exaone4_5", tiny.VISION),
                ("t5gemma2", tiny.VISION),
                ("qwen2_5_omni_thinker", tiny.VISION),
            )
        ),
    ],
)
def test_it_is_served(family, task, stand_in):
    # On a GPU, a write under a mask can be recorded only once it is compiled.
    assert set(surveyed(family, task, traces_only=DEVICE == "cpu")) == {AGREES}


def test_a_decoder_that_is_no_transformers_model_is_handed_over():
    assert surveyed("fsmt", tiny.SEQ2SEQ) == [HANDED_OVER]


def test_the_survey_notices_logits_that_leave_the_tokens_alone(monkeypatch):
    def louder(model, **given):
        output = model.generate(**given)
        if given.get("output_logits"):
            output.logits = tuple(1.01 * step for step in output.logits)
        return output

    monkeypatch.setattr("ntcompile.tools.survey.generating.generate", louder)
    assert surveyed("llama", tiny.CAUSAL) == [DISAGREES]


@pytest.mark.parametrize("family", ["lfm2", "lfm2_moe", "jamba", "gemma4_text", "deepseek_v32"])
def test_a_tiny_model_has_the_modules_of_a_full_one(family):
    config = transformers.AutoConfig.for_model(family)
    if "lfm2" in family:
        config.layer_types = ["conv", "conv", "conv", "full_attention"] * 8
    with torch.device("meta"):
        full = transformers.AutoModelForCausalLM.from_config(config)
    assert set(map(type, built(family).modules())) >= set(map(type, full.modules()))


def test_a_decoder_that_is_another_without_a_mask(traced):
    model = tiny_encoder_decoder("t5")

    class Louder(type(model)):
        def forward(self, decoder_attention_mask=None, **given):
            output = super().forward(decoder_attention_mask=decoder_attention_mask, **given)
            output.logits = output.logits * (2 if decoder_attention_mask is None else 1)
            return output

    Louder.forward.__signature__ = inspect.signature(type(model).forward)
    model.__class__ = Louder
    with pytest.warns(FallbackWarning, match="it has no attention mask"):
        agree(model, tokens(2, 9), **LOGITS)


def test_attention_that_is_causal_only_under_a_mask(traced):
    agree(tiny_model("gemma", use_bidirectional_attention=True), tokens(2, 9), **LOGITS)


def test_a_decoder_that_attends_to_its_padding(traced):
    prompt = {f"decoder_{name}": tensor for name, tensor in padded(2).items()}
    agree(built("led", tiny.SEQ2SEQ), tokens(2, 8), **prompt, **LOGITS, decoder_start_token_id=1)


def test_a_mask_that_the_model_shortens(traced, monkeypatch):
    model, features = built("speech_to_text", tiny.SPEECH), randn(2, 64, 16)
    mask = torch.ones(2, 64, dtype=torch.int64, device=DEVICE)
    agree(model, features, attention_mask=mask, **LOGITS)
    with pytest.warns(FallbackWarning, match="hides the padding of its input in its own way"):
        agree(model, features, attention_mask=mask.tril(40), **LOGITS)

    kind = type(model.model)
    shorten = kind._get_feature_vector_attention_mask
    monkeypatch.setattr(kind, shorten.__name__, lambda *given: shorten(*given).tril(8))
    with pytest.warns(FallbackWarning, match="hides the padding of its input in its own way"):
        agree(model, features, attention_mask=mask, **LOGITS)


@pytest.mark.parametrize(
    "read",
    [
        lambda table, at: torch.nn.functional.embedding(at, table[0]),
        lambda table, at: table.index_select(1, at),
        lambda table, at: torch.gather(table[0, :, 0], dim=0, index=at),
        lambda table, at: table[None, :, at],
        lambda table, at: table[..., -at - 1, :],
        lambda table, at: table[table[:, 0, 0] > -9, at[:1]],
    ],
)
def test_the_probe_checks_indices_before_a_gpu_would(read):
    table, last = randn(2, 3, 5), torch.tensor([2], device=DEVICE)
    with CheckedIndices():
        read(table, last)
        with pytest.raises(IndexError, match="not from 0 to 2"):
            read(table, last + 1)
