"""The device's choice has the distribution that transformers' processors give."""

import dataclasses

import pytest
import torch
import transformers
from numerics import DEVICE, randn

import ntcompile.lowerings  # noqa: F401
from ntcompile.generation.adapters.processors import read_sampling
from ntcompile.generation.cache.spec import CacheSpec
from ntcompile.generation.request import Request
from ntcompile.generation.tables import Tables

PENALTY = transformers.RepetitionPenaltyLogitsProcessor(1.8)
WARM, TOP_K = transformers.TemperatureLogitsWarper(1.7), transformers.TopKLogitsWarper(12)
TOP_P, MIN_P = transformers.TopPLogitsWarper(0.7), transformers.MinPLogitsWarper(0.2)
SHORT = transformers.MinLengthLogitsProcessor(9, [0, 5], DEVICE)
SUPPRESS = transformers.SuppressTokensLogitsProcessor([1, 200], DEVICE)
CASES = {
    "plain": [],
    "penalty": [transformers.RepetitionPenaltyLogitsProcessor(3.0)],
    "top_k": [WARM, TOP_K],
    "wide_top_k": [transformers.TopKLogitsWarper(250)],
    "top_p": [TOP_P],
    "top_p_of_zero": [transformers.TopPLogitsWarper(0.0)],
    "min_p": [WARM, MIN_P],
    "everything": [PENALTY, SHORT, SUPPRESS, WARM, TOP_K, TOP_P, MIN_P],
}
PROMPT = [1, 3, 150]


def draws(logits, samplings):
    """A token for each of `samplings`, all from one row of logits."""
    tables, requests = Tables(CacheSpec(()), logits.shape[1], logits.device), []
    for row, sampling in enumerate(samplings, 1):
        requests.append(Request(PROMPT, 99, (), dataclasses.replace(sampling, seed=row << 20)))
        requests[-1].row, requests[-1].cached = row, len(PROMPT)
    tables.reserve(len(requests) + 1, 1)
    tables._write_settings(requests), tables._write_marks(requests)
    rows = torch.arange(1, len(requests) + 1, device=DEVICE)
    tables.sampling(logits.expand(len(rows), -1), rows).run_on(logits.device)
    return tables.texts[rows, len(PROMPT)].long()


def assert_distribution(tokens, expected):
    probs = tokens.bincount(minlength=len(expected)) / len(tokens)
    deviation = (expected * (1 - expected) / len(tokens)).sqrt()
    assert ((probs - expected).abs() <= 4.5 * deviation + 2 / len(tokens)).all()
    assert not probs[expected == 0].any()


def check(processors, logits, count):
    prompt = torch.tensor([PROMPT], device=DEVICE)
    expected = transformers.LogitsProcessorList(processors)(prompt, logits.float()).softmax(-1)[0]
    sampling = dataclasses.replace(read_sampling(processors, True), penalised=PROMPT)
    assert_distribution(draws(logits, [sampling] * count), expected)


def likely_first(vocabulary):
    """Spread over every tile, but for the tokens that the processors name."""
    logits = randn(1, vocabulary, scale=2)
    logits[0, [0, 1, 3, 5]] = logits.max() + randn(4, scale=0.3)
    return logits


@pytest.mark.parametrize("case", CASES)
def test_the_references_distribution(case, monkeypatch):
    monkeypatch.setattr("ntcompile.ops.base.runs_on", lambda _: False)
    check(CASES[case], likely_first(300), 4000)


@pytest.mark.parametrize(
    "case",
    [c if c in ("top_p", "everything") else pytest.param(c, marks=pytest.mark.slow) for c in CASES],
)
def test_the_kernels_distribution(case):
    check(CASES[case], likely_first(300), 20_000 if DEVICE == "cuda" else 60)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_large_vocabulary(case):
    check(CASES[case], likely_first(50_257), 8000)


def test_top_k_keeps_every_tie():
    logits = torch.zeros(1, 1000, device=DEVICE)
    logits[0, ::2], logits[0, 7] = -1, 1
    count = 20_000 if DEVICE == "cuda" else 40
    tokens = draws(logits, [read_sampling([transformers.TopKLogitsWarper(2)], True)] * count)
    assert (tokens % 2 == 1).all() and len(tokens.unique()) >= min(0.8 * count, 500)


def test_top_p_cuts_between_ties_as_a_stable_sort_does():
    logits, count = torch.zeros(1, 200, device=DEVICE), 2000 if DEVICE == "cuda" else 20
    tokens = draws(logits, [read_sampling([transformers.TopPLogitsWarper(0.012)], True)] * count)
    assert set(tokens.tolist()) == {197, 198, 199}


def test_each_row_has_its_own_settings():
    logits = likely_first(300)
    narrow, greedy = (read_sampling([transformers.TopKLogitsWarper(2)], s) for s in (True, False))
    tokens = draws(logits, [narrow, greedy] * 12)
    assert set(tokens[::2].tolist()) == set(logits[0].topk(2).indices.tolist())
    assert (tokens[1::2] == logits.argmax()).all()


@pytest.mark.parametrize(
    "processors",
    [
        [TOP_P, TOP_K],
        [TOP_K, TOP_K],
        [TOP_K, SUPPRESS],
        [transformers.TopKLogitsWarper(5, filter_value=-10.0)],
        [transformers.TopPLogitsWarper(0.5, min_tokens_to_keep=3)],
        [transformers.TypicalLogitsWarper(0.5)],
        [transformers.TemperatureLogitsWarper(1e-40)],
    ],
)
def test_other_processors_are_left_to_the_host(processors):
    assert read_sampling(processors, True) is None
