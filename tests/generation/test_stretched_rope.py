"""RoPE whose frequencies depend on the length of the longest text in a call."""

import copy

import pytest
import torch
from generating import GREEDY, LOGITS, alone, padded
from tiny_models import STRETCHED, tiny_model, tokens

import ntcompile


def stretched(kind, family="llama"):
    return tiny_model(family, **copy.deepcopy(STRETCHED[kind]))


@pytest.mark.parametrize("kind", STRETCHED)
def test_before_across_and_past_the_limit(kind, traced):
    model = stretched(kind)
    fresh, buffers = copy.deepcopy(model), dict(model.named_buffers())
    for length in (30, 9, 5):
        given = padded(length=length) | GREEDY
        ours = ntcompile.generate(model, **given, **LOGITS)
        theirs = copy.deepcopy(fresh).generate(**given, **LOGITS)
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
        assert torch.equal(ntcompile.generate(model, **given), theirs.sequences)
    assert len(traced) <= 2
    assert all(buffer is buffers[name] for name, buffer in model.named_buffers())


@pytest.mark.parametrize("kind", STRETCHED)
def test_each_prompt_of_a_batch_has_its_own_length(kind, traced, steps):
    model, prefix = stretched(kind), tokens(1, 16)[0].tolist()
    prompts = [prefix[:3], prefix[:10], prefix + [5] * 2, prefix + [5] * 9, prefix[:12]]
    settings = GREEDY | {"max_new_tokens": 24}
    expected = [alone(copy.deepcopy(model), prompt, **settings) for prompt in prompts]
    assert ntcompile.generate_batch(model, prompts, max_cached_tokens=80, **settings) == expected


def test_a_module_with_another_use_for_the_length(traced):
    model = stretched("longrope")

    class Louder(type(model.model.rotary_emb)):
        def forward(self, x, position_ids):
            gain = torch.where(position_ids.max() > 12, 2, 1)
            return tuple(table * gain for table in super().forward(x, position_ids))

    model.model.rotary_emb.__class__ = Louder
    with pytest.warns(UserWarning, match="RoPE depends on the length in a way of its own"):
        ntcompile.generate(model, tokens(1, 5), **GREEDY)
