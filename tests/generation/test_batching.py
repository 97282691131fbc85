"""`generate_batch`, the sharing of pages, and a cache that is too small for everyone at once."""

import io
import random

import pytest
import torch
import transformers
from generating import GREEDY, agree, alone, cached_tokens, engine_of
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile.generation import batch_api, engine, runner
from ntcompile.generation.scheduler import Limits

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("traced")]


@pytest.fixture
def model():
    return tiny_model("llama", num_hidden_layers=2, pad_token_id=None)


def prompts_of(*lengths):
    return [tokens(1, length)[0].tolist() for length in lengths]


def assert_as_alone(model, prompts, max_cached_tokens=None, **settings):
    settings = GREEDY | settings
    texts = ntcompile.generate_batch(
        model, prompts, max_cached_tokens=max_cached_tokens, **settings
    )
    assert texts == [alone(model, prompt, **settings) for prompt in prompts]


def tokens_read(steps):
    return sum(read for read, _ in steps)


def test_each_prompt_has_its_own_settings(model, steps):
    prompts = prompts_of(1, 30, 7, 16, 50, 3)
    settings = [
        {"max_new_tokens": 9},
        {"max_length": 33},
        {"max_new_tokens": 12, "eos_token_id": list(range(64)), "min_new_tokens": 4},
        {"max_new_tokens": 5, "repetition_penalty": 3.0},
        {"max_new_tokens": 7, "no_repeat_ngram_size": 1},
        {"do_sample": True, "top_k": 1},
    ]
    configs = [transformers.GenerationConfig(**own) for own in settings]
    texts = ntcompile.generate_batch(model, prompts, configs)
    assert texts == [alone(model, p, generation_config=c) for p, c in zip(prompts, configs)]
    assert steps[0] == (sum(map(len, prompts)) - 1, len(prompts) - 1)  # One is a lone token.


def test_requests_join_and_leave_beside_running_ones(model, steps, monkeypatch):
    monkeypatch.setattr(engine, "_FULL_LIMITS", Limits(tokens=16, rows=3))
    prompts, lengths = prompts_of(5, 100, 9, 4, 20), [30, 2, 3, 9, 2]
    configs = [transformers.GenerationConfig(max_new_tokens=length) for length in lengths]
    texts = ntcompile.generate_batch(model, prompts, configs, eos_token_id=None)
    assert texts == [
        alone(model, p, **GREEDY | {"max_new_tokens": n}) for p, n in zip(prompts, lengths)
    ]
    assert max(read for read, _ in steps) == 16 and max(rows for _, rows in steps) <= 3
    kinds = "".join("p" if read else "d" for read, _ in steps)
    assert "ppp" not in kinds and kinds.count("d") < sum(lengths) - len(lengths)


def test_a_common_prefix_is_read_once(model, steps):
    (system,) = prompts_of(400)
    assert_as_alone(model, [system + question for question in prompts_of(*[3] * 20)])
    assert tokens_read(steps) == 400 + 20 * 3
    assert max(cached_tokens(model)) <= 1024

    steps.clear()
    ntcompile.generate(
        model, tokens(1, 65), do_sample=True, num_return_sequences=5, max_new_tokens=2
    )
    assert tokens_read(steps) == 65  # The others' last tokens are read by a decode step.


def _swap_two_columns(model):
    weight = model.model.layers[0].mlp.down_proj.weight.data
    weight[:, :2] = weight[:, :2].flip(1)


@pytest.mark.parametrize(
    "change",
    [_swap_two_columns, lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0)],
    ids=["weight", "setting"],
)
def test_a_prefix_lasts_between_calls_until_the_model_changes(model, steps, change, monkeypatch):
    monkeypatch.setattr(engine, "_LONG_PROMPT", 32)
    ids, reads = tokens(1, 50), []
    for edit in (None, None, change, None):
        if edit is not None:
            edit(model)
        steps.clear()
        agree(model, ids, return_dict_in_generate=True, output_logits=True)
        reads.append(tokens_read(steps))
    assert reads == [50, 2, 50, 2]


def test_a_window_frees_its_old_pages():
    model = tiny_model("gemma3_text", max_position_embeddings=4096)
    settings = {"max_new_tokens": 40, "prefill_chunk_size": 64}
    agree(model, tokens(1, 3000), **settings)
    assert cached_tokens(model) == [1024, 4096]


def test_preempted_requests_give_the_same_tokens(model, steps):
    prompts = prompts_of(20, 25, 11, 30, 9)
    assert_as_alone(model, prompts, max_cached_tokens=112, max_new_tokens=40)
    assert tokens_read(steps) > sum(map(len, prompts)) and max(rows for _, rows in steps) > 1
    assert max(cached_tokens(model)) == 112 + 16


def test_preemption_changes_no_sample(model):
    prompts, texts = prompts_of(20, 25, 11, 30), []
    for room in (None, 80):
        torch.manual_seed(1)
        settings = GREEDY | {"do_sample": True, "max_new_tokens": 30, "max_cached_tokens": room}
        texts.append(ntcompile.generate_batch(model, prompts, **settings))
    assert texts[0] == texts[1]


def test_a_request_that_only_just_fits(model):
    assert_as_alone(model, prompts_of(60, 60), max_cached_tokens=64, max_new_tokens=5)


def test_steps_shrink_when_they_run_out_of_memory(model, monkeypatch):
    def launch(self, step, *sizes):
        if sum(chunk.stop - chunk.start for chunk in step.chunks) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(self, step, *sizes)

    most, original = 40, runner.Runner.launch
    monkeypatch.setattr(runner.Runner, "launch", launch)
    assert_as_alone(model, prompts_of(50, 70, 3))
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        ntcompile.generate(model, tokens(2, 300), **GREEDY)
    assert max(cached_tokens(model)) == 16
    most = 999
    agree(model, tokens(2, 300))


def test_a_prompt_that_overflows_harms_no_other(model):
    model.model.embed_tokens.weight.data[2] = torch.inf
    prompts = prompts_of(9, 5, 12)
    prompts[1][2] = 2
    settings = GREEDY | {"max_new_tokens": 3}
    assert_as_alone(model, prompts, **settings)
    with pytest.raises(RuntimeError, match="not finite"):
        ntcompile.generate_batch(model, prompts, **settings | {"do_sample": True})


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[3], []], {}, "prompt 1 is empty"),
        ([[3, 128]], {}, "prompt 0 has the id 128"),
        ([[-1]], {}, "prompt 0 has the id -1"),
        ([3, 4], {}, "prompt 0 is no list of token ids"),
        (["text"], {}, "prompt 0 is no list of token ids"),
        ([[3], [3] * 60], {"max_cached_tokens": 64}, "prompt 1 may reach 66 tokens"),
        ([[3]], {"max_new_tokens": 10**12}, "can never hold"),
        ([[3]], {"max_new_tokens": 0}, "no room"),
        ([[3]], {"max_cached_tokens": 0}, "positive integer"),
        ([[3]], {"generation_config": [None, None]}, "1 prompts, but 2"),
        ([[3]], {"do_sample": True, "num_return_sequences": 2}, "one text for each prompt"),
        ([[3]], {"streamer": object()}, "takes no `streamer`"),
        ([[3]], {"temprature": 0.5}, "not used by the model"),
    ],
)
def test_bad_input_raises_before_any_work(model, prompts, settings, message, steps):
    with pytest.raises(ValueError, match=message):
        ntcompile.generate_batch(model, prompts, **GREEDY | settings)
    assert not steps


def test_generate_checks_its_ids_too(model):
    with pytest.raises(ValueError, match="has the id 128"):
        ntcompile.generate(model, tokens(1, 3) * 0 + 128, **GREEDY)
    with pytest.raises(ValueError, match="empty"):
        ntcompile.generate(model, tokens(1, 0), **GREEDY)


def test_no_prompts(model):
    assert ntcompile.generate_batch(model, []) == []


def test_only_the_unusual_prompts_are_handed_over(model, steps):
    prompts = prompts_of(5, 8)
    configs = [transformers.GenerationConfig(max_new_tokens=4, num_beams=n) for n in (2, 1)]
    with pytest.warns(UserWarning, match="beam search"):
        texts = ntcompile.generate_batch(model, prompts, configs)
    assert texts == [alone(model, p, generation_config=c) for p, c in zip(prompts, configs)]
    assert tokens_read(steps) == 8


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_work_shows_its_progress_on_a_terminal(model, is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(batch_api, "_QUIET_SECONDS", 0)
    assert_as_alone(model, prompts_of(3, 4, 5))
    assert ("/3 [" in screen.getvalue()) == is_terminal


def test_every_page_and_row_is_given_back(model):
    draw = random.Random(0)
    assert_as_alone(model, prompts_of(*(draw.randint(1, 60) for _ in range(12))), 200)
    scheduler = engine_of(model).scheduler
    (allocator,) = scheduler.pages.allocators
    assert allocator.num_free == allocator.capacity - 1
    assert not (scheduler.resident or scheduler.waiting or engine_of(model).requests)
