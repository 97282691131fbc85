"""Rounds of drafts give the tokens of plain steps, and sooner where the drafts are right."""

import copy

import pytest
import torch
import transformers
from fuzz_generation.calls import Recorder
from fuzz_generation.oracle import assert_same_caches, cache_of
from generating import GREEDY, alone, engine_of, padded
from tiny_heads import tiny_eagle3, tiny_qwen_with_mtp
from tiny_models import tiny_model, tokens
from torch import nn

import ntcompile
from ntcompile._compat.transformers import CACHE
from ntcompile.errors import FallbackWarning
from ntcompile.generation import rounds
from ntcompile.heads import DraftHead

pytestmark = pytest.mark.keeps_graphs
LONG = GREEDY | {"max_new_tokens": 40}


def near_twin(model, noise=0.0):
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin.lm_head.weight = nn.Parameter(
            twin.lm_head.weight + noise * torch.randn_like(twin.lm_head.weight)
        )
    return twin


def tokens_a_round(model):
    pace = engine_of(model).pace
    return pace.tokens / pace.rounds


def drafted(model, drafting, *args, **kwargs):
    """The tokens a round, once the result is checked against transformers' plain loop."""
    ours = ntcompile.generate(model, *args, **LONG | kwargs, **drafting)
    theirs = model.generate(*args, **LONG | kwargs)
    assert torch.equal(*(getattr(output, "sequences", output) for output in (ours, theirs)))
    return tokens_a_round(model)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral", "qwen3_5_text", "lfm2"])
def test_a_twin_is_always_right_and_a_near_twin_often(family, in_eager):
    model = tiny_model(family)
    drafting = {"assistant_model": near_twin(model), "num_assistant_tokens": 3}
    assert drafted(model, drafting, **padded(), max_new_tokens=33) == 4
    assert (
        1.5 < drafted(model, drafting | {"assistant_model": near_twin(model, 0.04)}, **padded()) < 4
    )


@pytest.mark.parametrize(("target", "assistant"), [("mistral", "lfm2"), ("lfm2", "gemma3_text")])
def test_a_stranger_is_paused(target, assistant, in_eager, steps):
    model = tiny_model(target, tie_word_embeddings=False)
    assert (
        drafted(model, {"assistant_model": tiny_model(assistant)}, **padded(), max_new_tokens=60)
        < 1.3
    )
    assert engine_of(model).pace.rounds < 3 * 15


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_ends_penalties_and_the_next_turn(family, in_eager):
    model, prompt = tiny_model(family), padded()
    drafting = {"assistant_model": near_twin(model, 0.02)}
    settings = LONG | {
        "repetition_penalty": 1.1,
        "min_new_tokens": 5,
        "return_dict_in_generate": True,
    }
    text = model.generate(**prompt, **settings).sequences
    settings["eos_token_id"] = [int(text[0, 12]), int(text[1, 20]), int(text[2, 31])]
    ours = ntcompile.generate(model, **prompt, **settings, **drafting)
    theirs = model.generate(**prompt, **settings)
    assert torch.equal(ours.sequences, theirs.sequences) and tokens_a_round(model) > 1.5
    assert_same_caches(ours, theirs, prompt["attention_mask"])

    ids = torch.cat([ours.sequences, tokens(3, 4)], 1)
    mask = nn.functional.pad(prompt["attention_mask"], (0, ids.shape[1] - 9), value=1)
    settings = LONG | {"attention_mask": mask}
    second = ntcompile.generate(model, ids, **settings, **drafting, **{CACHE: cache_of(ours)})
    assert torch.equal(second, model.generate(ids, **settings, **{CACHE: cache_of(theirs)}))


def test_a_streamer_and_a_criterion(in_eager):
    model, ids, streamers = tiny_model("llama"), tokens(1, 5), (Recorder(), Recorder())
    settings = LONG | {"stopping_criteria": [lambda ids, _: ids[:, -1] * 0 + ids.shape[1] == 22]}
    ntcompile.generate(
        model, ids, **settings, streamer=streamers[0], assistant_model=near_twin(model)
    )
    model.generate(ids, **settings, streamer=streamers[1])
    assert streamers[0].seen == streamers[1].seen and tokens_a_round(model) == 5


def test_sampling_draws_what_plain_steps_draw(in_eager):
    """A draw depends only on the seed, the index and the scores."""
    model, prompt, texts = tiny_model("llama"), padded(), []
    settings = LONG | {
        "do_sample": True,
        "temperature": 0.3,
        "top_p": 0.9,
        "repetition_penalty": 1.3,
    }
    for drafting in ({}, {"assistant_model": near_twin(model)}):
        torch.manual_seed(0)
        texts.append(ntcompile.generate(model, **prompt, **settings, **drafting))
    assert torch.equal(*texts) and 1.2 < tokens_a_round(model) < 5


def test_the_distribution_of_drafted_tokens(in_eager, monkeypatch):
    monkeypatch.setattr(rounds, "_MAX_TOKENS", 1 << 20)
    monkeypatch.setattr(rounds, "_MAX_LOSS", 1e9)
    model, ids, count = tiny_model("llama", vocab_size=6), tokens(1, 2) % 3 + 3, 300
    settings = {"do_sample": True, "max_new_tokens": 3, "eos_token_id": None, "top_k": 0}
    texts = ntcompile.generate(
        model, ids.expand(count, -1), **settings, assistant_model=near_twin(model, 0.1)
    )
    paths = torch.cartesian_prod(*[torch.arange(6, device=ids.device)] * 3)
    with torch.no_grad():
        logits = model(torch.cat([ids.expand(len(paths), -1), paths], 1)).logits[:, 1:-1]
    joint = logits.softmax(-1).gather(2, paths[..., None]).prod(1).view(6, 6, 6)
    expected = joint.sum(0).flatten()
    found = (texts[:, 3] * 6 + texts[:, 4]).bincount(minlength=36) / count
    assert ((found - expected).abs() <= 4.5 * (expected / count).sqrt() + 1 / count).all()
    assert 1.1 < tokens_a_round(model) < 2


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_texts_come_and_go_and_are_preempted(family, in_eager):
    model = tiny_model(family)
    prompts = [tokens(1, length)[0].tolist() for length in (1, 14, 33, 15, 2, 17)]
    drafting = {"assistant_model": near_twin(model, 0.02), "max_cached_tokens": 128}
    texts = ntcompile.generate_batch(model, prompts, **LONG, **drafting)
    assert texts == [alone(model, prompt, **LONG) for prompt in prompts]
    assert tokens_a_round(model) > 1.5


def test_a_large_batch_takes_plain_steps(in_eager):
    model, ids = tiny_model("llama"), tokens(64, 3)
    ours = ntcompile.generate(model, ids, **GREEDY, prompt_lookup_num_tokens=4)
    assert torch.equal(ours, model.generate(ids, **GREEDY)) and not engine_of(model).pace.rounds


def successor_model(family="llama", **changes):
    """With no attention and no MLP, each token decides the next."""
    model = tiny_model(family, None, **changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_(not any(part in name for part in ("o_proj", "down_proj")))
    return model


def test_lookup_quotes_the_longest_match(traced):
    model = successor_model()
    path = model.generate(tokens(1, 1), **GREEDY | {"max_new_tokens": 14})
    # The last token also stands later in the text, where something else follows it.
    ids = torch.cat([path, tokens(1, 3), path[:, 1:2], tokens(1, 3), path[:, :1]], 1)
    assert drafted(model, {"prompt_lookup_num_tokens": 5}, ids, max_new_tokens=13) == 6
    count = len(traced)
    ntcompile.generate(model, ids, **GREEDY)
    assert len(traced) == count  # Plain calls share its prefill and its decode step.


def test_lookup_that_has_missed_waits_for_a_quote(in_eager):
    model = successor_model(vocab_size=4096, tie_word_embeddings=False)
    path = model.generate(tokens(1, 1), **GREEDY | {"max_new_tokens": 50})
    assert len(path.unique()) == 51
    lookup = {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 3}
    assert drafted(model, lookup, path[:, :1], max_new_tokens=50) == 1
    assert (missed := engine_of(model).pace.rounds) <= 3

    # The text runs into this prompt after 20 tokens.
    drafted(model, lookup, torch.cat([path[:, 20:], path[:, :1]], 1), max_new_tokens=50)
    pace = engine_of(model).pace
    assert pace.tokens - pace.rounds >= 20 and pace.rounds - missed <= 8


@pytest.mark.parametrize(
    ("text", "is_quote"),
    [("abcab", True), ("aaa", True), ("aa", False), ("a", False), ("bcab", False), ("bbab", False)],
)
def test_what_counts_as_a_quote(text, is_quote):
    assert rounds._ends_in_a_quote(list(text), 2) == is_quote


def test_a_model_that_needs_one_length(in_eager):
    model = tiny_model("bloom", None)
    assert drafted(model, {"assistant_model": tiny_model("llama")}, tokens(1, 5)) >= 1


class Oracle(DraftHead):
    """A head for `successor_model` that is right only if its inputs are."""

    taps = (0, -1)

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def require_target(self, target):
        pass

    def features(self, tapped):
        return tapped[1]

    def forward(self, target, tokens, features, positions, mask, cache):
        # It passes only if the features predicted this token, and the keys are those before it.
        places = positions[:, None, :, None].float()
        keys, _ = cache.update(places, places, 0)
        seen = keys.transpose(2, 3).where(mask, 0).sum(-1)[:, 0]
        is_right = target.lm_head(features).argmax(-1) == tokens
        is_right &= seen == positions * (positions + 1) / 2
        return target.model.norm(target.model.embed_tokens(tokens)) * is_right[..., None]

    def logits(self, target, features):
        return target.lm_head(features)


def test_a_head_gets_the_features_and_the_keys_that_it_needs(traced, stand_in):
    model = successor_model()
    head = Oracle().to(model.device)
    assert drafted(model, {"assistant_model": head}, **padded(2, 20), max_new_tokens=41) == 5
    drafted(model, {"assistant_model": head}, **padded(2, 20))
    assert len(traced) <= 5 and not any(module._forward_hooks for module in model.modules())


@pytest.mark.slow
def test_eagle3_with_fused_kernels(reports):
    model = tiny_model("llama", num_hidden_layers=2)
    drafting = {"assistant_model": tiny_eagle3(), "num_assistant_tokens": 2}
    drafted(model, drafting, tokens(1, 9), max_new_tokens=5)
    assert [compiled.report.fusions["cache_write"] for compiled in reports] == [2, 2, 1, 1, 2]


def test_a_head_on_a_model_that_runs_only_its_first_layer(in_eager):
    model = tiny_model("llama", num_hidden_layers=2)
    model.config.num_hidden_layers = 1
    head = tiny_eagle3(eagle_aux_hidden_state_layer_ids=[0, 0, 1])
    assert drafted(model, {"assistant_model": head}, **padded()) >= 1


def test_qwens_own_head(in_eager):
    assert drafted(tiny_qwen_with_mtp(), {"use_mtp": True}, **padded()) >= 1


def test_another_vocabulary_gets_what_transformers_does(in_eager):
    model, assistant = tiny_model("llama"), tiny_model("llama", vocab_size=100)
    with pytest.warns(FallbackWarning, match="another vocabulary"), pytest.raises(ValueError):
        ntcompile.generate(model, tokens(1, 5), **GREEDY, assistant_model=assistant)


@pytest.mark.parametrize(
    ("drafting", "message"),
    [({"prompt_lookup_num_tokens": 0}, "positive integer"), ({"use_mtp": True}, "MTP")],
)
def test_bad_settings(drafting, message):
    with pytest.raises(ValueError, match=message):
        ntcompile.generate(tiny_model("llama"), tokens(1, 5), **GREEDY, **drafting)


def test_settings_in_a_generation_config(in_eager):
    model, ids = successor_model(), tokens(1, 5)
    config = transformers.GenerationConfig(prompt_lookup_num_tokens=3, **LONG)
    assert torch.equal(ntcompile.generate(model, ids, config), model.generate(ids, config))
    assert engine_of(model).pace.rounds and config.prompt_lookup_num_tokens == 3
