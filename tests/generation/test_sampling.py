"""The device's choice has the distribution that transformers' processors give."""

import pytest
import torch
import transformers
from numerics import DEVICE, randn

from ntcompile.generation.buffers import Buffers
from ntcompile.generation.choice import Chooser, read_settings

PENALTY = transformers.RepetitionPenaltyLogitsProcessor(1.8)
WARM, TOP_K = transformers.TemperatureLogitsWarper(1.7), transformers.TopKLogitsWarper(12)
TOP_P, MIN_P = transformers.TopPLogitsWarper(0.7), transformers.MinPLogitsWarper(0.2)
DRAWS, VOCABULARY = 20_000, 200


@pytest.mark.parametrize(
    ("processors", "ties"),
    [
        ([], False),
        ([transformers.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=1)], False),
        ([WARM, TOP_K], False),
        ([TOP_K], True),
        ([TOP_P], False),
        ([transformers.TopPLogitsWarper(0.0)], False),
        ([WARM, MIN_P], False),
        (
            [
                PENALTY,
                transformers.MinLengthLogitsProcessor(9, [0, 5], DEVICE),
                WARM,
                TOP_K,
                TOP_P,
                MIN_P,
            ],
            False,
        ),
    ],
)
def test_distribution(processors, ties):
    logits = randn(1, VOCABULARY, scale=2).sort(descending=True).values
    logits = logits.round() if ties else logits
    prompt = torch.tensor([[1, 3, 150]], device=DEVICE)
    expected = transformers.LogitsProcessorList(processors)(prompt, logits).softmax(-1)[0]

    chooser = Chooser(DRAWS, VOCABULARY, torch.device(DEVICE))
    chooser.begin(read_settings(processors, True, 3), prompt.expand(DRAWS, -1), set(), None)
    buffers = Buffers([logits.new_zeros(DRAWS, 1, 1)], DRAWS, 1)
    chooser.choose(logits.repeat(DRAWS, 1), buffers)
    shares = buffers.tokens.flatten().bincount(minlength=VOCABULARY) / DRAWS
    deviation = (expected * (1 - expected) / DRAWS).sqrt()
    assert ((shares - expected).abs() <= 4.5 * deviation + 2 / DRAWS).all()
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "processors",
    [
        [TOP_P, TOP_K],
        [TOP_K, TOP_K],
        [transformers.TopKLogitsWarper(5, filter_value=-10.0)],
        [transformers.TopPLogitsWarper(0.5, min_tokens_to_keep=3)],
        [transformers.TypicalLogitsWarper(0.5)],
    ],
)
def test_other_processors_are_left_to_the_host(processors):
    assert read_settings(processors, True, 3) is None
