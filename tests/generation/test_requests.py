"""One model serves every kind of request as transformers does. Its graphs are compiled once."""

import copy
import functools

import pytest
import tokenizers
import torch
import transformers
from generating import GREEDY, agree, engine_of, padded
from tiny_models import tiny_model, tokens

import ntcompile

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("reports")]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return tiny_model("llama", num_hidden_layers=1)


def ends_at(model, inputs, *steps):
    """End tokens that stop each row at its step, or sooner."""
    text = model.generate(**inputs, **GREEDY)[:, inputs["input_ids"].shape[1] :]
    return [int(row[step]) for row, step in zip(text, steps)]


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_rows_end_at_different_times(model):
    inputs = padded()
    ends, streamers = ends_at(model, inputs, 0, 3, 2), (Recorder(), Recorder())
    given = GREEDY | inputs | {"eos_token_id": ends, "return_dict_in_generate": True}
    ours = ntcompile.generate(model, **given, streamer=streamers[0])
    theirs = model.generate(**given, streamer=streamers[1])
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert torch.equal(ours.sequences, theirs.sequences) and ours.sequences.shape[1] <= 13
    assert streamers[0].seen == streamers[1].seen
    # The step that ran past the end has left no trace.
    found, expected = (output[-1].layers[0].keys for output in (ours, theirs))
    expected[:, :, :9] *= inputs["attention_mask"][:, None, :, None]  # Padding is never read.
    torch.testing.assert_close(found, expected)


def test_a_penalty_and_a_minimum_length(model):
    inputs = padded()
    ends = ends_at(model, inputs, 0, 1, 0)
    agree(model, **inputs, eos_token_id=ends, min_new_tokens=3, repetition_penalty=1.7)


@pytest.mark.slow
def test_a_seed_decides_the_samples(model):
    given = padded() | GREEDY | {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 1.5}
    runs = []
    for seed in (1, 1, 2, 1):
        torch.manual_seed(seed)
        runs.append(ntcompile.generate(model, **given).tolist())
    assert runs[0] == runs[1] == runs[3] != runs[2]


def test_the_users_processors_and_the_scores(model):
    inputs, results = padded(), []
    given = GREEDY | inputs | {"return_dict_in_generate": True, "output_scores": True}
    given |= {"output_logits": True, "eos_token_id": ends_at(model, inputs, 1, 2, 3)}
    for generate in (functools.partial(ntcompile.generate, model), model.generate):
        lengths = []

        def note(ids, scores, lengths=lengths):
            lengths.append(ids.shape[1])
            return scores * 2

        output = generate(**given, logits_processor=[note], no_repeat_ngram_size=2)
        results.append((output.sequences, output.scores, output.logits, lengths))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("end", [pytest.param(None, marks=pytest.mark.slow), 127])
def test_the_users_criteria(model, end):
    def by_row(ids, scores):
        return ids.shape[1] >= torch.tensor([11, 13, 10], device=ids.device)

    assert agree(model, **padded(), stopping_criteria=[by_row], eos_token_id=end).shape[1] == 13


@pytest.mark.parametrize("in_a_config", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stop_strings(model, in_a_config):
    words = {f"<{index}>": index for index in range(122)} | {
        c: 122 + i for i, c in enumerate("abcdef")
    }
    core = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    inputs = padded(2)
    settings = GREEDY | {
        "stop_strings": tokenizer.convert_ids_to_tokens(ends_at(model, inputs, 1, 3))
    }
    if in_a_config:
        settings = {"generation_config": transformers.GenerationConfig(**settings)}
    ours = ntcompile.generate(model, **inputs, **settings, tokenizer=tokenizer)
    assert torch.equal(ours, model.generate(**inputs, **settings, tokenizer=tokenizer))
    assert ours.shape[1] <= 13


def test_a_chat_continues_from_its_cache(model, steps):
    inputs = padded(2, 40)
    first = ntcompile.generate(model, **inputs, **GREEDY, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, tokens(2, 5)], 1)
    visible = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    steps.clear()
    cache = {list(first.keys())[-1]: first[-1]}
    ours = ntcompile.generate(model, ids, attention_mask=visible, **cache, **GREEDY)
    assert torch.equal(ours, model.generate(ids, attention_mask=visible, **GREEDY))
    assert (
        sum(read for read, _ in steps) == 2 * 6 and first[-1].get_seq_length() == ours.shape[1] - 1
    )


def test_a_prompt_is_read_in_chunks_without_its_padding(model, steps):
    agree(model, **padded(2, 29), prefill_chunk_size=16, max_new_tokens=7)
    assert [read for read, _ in steps if read] == [32, 13 + 11]


def test_past_the_trained_length(model, monkeypatch):
    monkeypatch.setattr(model.config, "max_position_embeddings", 11)
    agree(model, **padded(2))


def test_updated_and_replaced_weights(model):
    inputs, layer = padded(2), model.model.layers[0].mlp.down_proj
    before, kept = agree(model, **inputs), layer.weight
    with torch.no_grad():
        kept.neg_()
        assert not torch.equal(agree(model, **inputs), before)
        kept.neg_()
    layer.weight = torch.nn.Parameter(kept.detach() * -3)
    assert not torch.equal(agree(model, **inputs), before)
    layer.weight = kept
    assert torch.equal(agree(model, **inputs), before)


@pytest.mark.slow
def test_an_interrupted_call_and_an_overflow_leave_no_trace(model):
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ntcompile.generate(model, **padded(2), **GREEDY, stopping_criteria=[interrupt])
    for pool in engine_of(model).runner.pools.layers[0]:
        pool[1:] = torch.nan
    with torch.inference_mode():
        agree(model, **padded(2))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"disable_compile": True, "streamer": Recorder()}, "disable_compile"),
    ],
)
def test_the_rest_is_handed_over_with_one_warning(model, given, reason):
    ids, theirs = tokens(1, 5), copy.deepcopy(given)
    with pytest.warns(UserWarning, match=reason) as caught:
        ours = ntcompile.generate(model, ids, **GREEDY, **given)
    assert torch.equal(ours[0], model.generate(ids, **GREEDY, **theirs)[0]) and len(caught) == 1
    assert "streamer" not in given or given["streamer"].seen == theirs["streamer"].seen


def test_embeddings_and_hooks_are_not_ignored(model):
    ids = tokens(1, 5)
    with pytest.warns(UserWarning, match="inputs_embeds"):
        agree(model, inputs_embeds=model.get_input_embeddings()(ids))
    steering = model.model.norm.register_forward_hook(lambda _, inputs, output: -output)
    with steering, pytest.warns(UserWarning, match="hooks"):
        agree(model, input_ids=ids)


def test_bad_arguments_raise(model):
    with pytest.raises(ValueError, match="not used by the model"):
        ntcompile.generate(model, tokens(1, 5), **GREEDY, temprature=0.5)
    with pytest.raises(TypeError, match="no transformers model"):
        ntcompile.generate(torch.nn.Linear(2, 2), tokens(1, 5))


def test_a_call_builds_no_config_of_the_model(model, monkeypatch):
    expected = agree(model, ids := tokens(1, 5))
    with monkeypatch.context() as patch:
        patch.setattr(type(model.config), "__init__", None)
        assert torch.equal(ntcompile.generate(model, ids, **GREEDY), expected)
    model.config.temperature = 0.5
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        ntcompile.generate(model, ids, **GREEDY)
