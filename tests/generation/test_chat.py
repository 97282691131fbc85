"""`ntcompile chat`."""

import io
import re

import peft
import pytest
import torch
import transformers
from generating import alone
from tiny_chat import TEMPLATE, save_tiny_chat

from ntcompile.tools.cli import main

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("traced")]


class Terminal(io.StringIO):
    """A line that is ^C is that key."""

    def isatty(self):
        return True

    def readline(self, *_):
        if (line := super().readline()) == "^C\n":
            raise KeyboardInterrupt
        return line


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """The answers, and what went to stderr."""

    def run(stdin, *options, code=0, source=tmp_path):
        monkeypatch.setattr("sys.stdin", stdin)
        capsys.readouterr()
        with torch.compiler.set_stance("force_eager"):
            usual = ["chat", str(source), "--dtype=float32", "--max-new-tokens=4"]
            assert main([*usual, *options]) == code
        printed = capsys.readouterr()
        return printed.out.splitlines(), printed.err

    return run


def their_answers(model, tokenizer, *questions, history=()):
    history = list(history)
    for question in questions:
        history.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True).input_ids
        answer = tokenizer.decode(alone(model, prompt, max_new_tokens=4), skip_special_tokens=True)
        history.append({"role": "assistant", "content": answer})
        yield answer


def prompt_sizes(steps):
    return [tokens for tokens, _ in steps if tokens]


def test_piped_input_gives_one_answer(chat, tmp_path, steps):
    parts, system = save_tiny_chat(tmp_path), [{"role": "system", "content": "w9"}]
    answers, errors = chat(io.StringIO("w10 w11\nw12\n"), "--system=w9", "--temperature=0")
    assert answers == list(their_answers(*parts, "w10 w11\nw12", history=system))
    assert re.search(r"4 new, [\d.]+ tokens a second", errors) and prompt_sizes(steps) == [9]


@pytest.mark.parametrize(
    ("template", "sizes"),
    [(TEMPLATE, [5, 6]), ("w{{ 20 + messages | length }} " + TEMPLATE, [6, 15])],
    ids=["appends", "rewrites"],
)
def test_the_cache_serves_only_a_prompt_that_extends_it(template, sizes, chat, tmp_path, steps):
    parts = save_tiny_chat(tmp_path, template)
    answers, _ = chat(Terminal("w10 w11\n\n  \nw12\n"))
    assert answers == list(their_answers(*parts, "w10 w11", "w12"))
    assert prompt_sizes(steps) == sizes


def test_ctrl_c_stops_an_answer_and_then_the_command(chat, tmp_path, monkeypatch):
    def interrupt_once(streamer, tokens):
        if next(calls, None) == 3:
            raise KeyboardInterrupt
        put(streamer, tokens)

    parts, put, calls = save_tiny_chat(tmp_path), transformers.TextStreamer.put, iter(range(4))
    monkeypatch.setattr(transformers.TextStreamer, "put", interrupt_once)
    (cut, second), errors = chat(Terminal("w10 w11\nw12\n^C\nw13\n"), code=130)
    assert cut.split() == next(their_answers(*parts, "w10 w11")).split()[:2] and "Stopped" in errors
    history = [{"role": "user", "content": "w10 w11"}, {"role": "assistant", "content": cut}]
    assert [second] == list(their_answers(*parts, "w12", history=history))


def test_without_a_template_the_text_is_continued(chat, tmp_path):
    model, tokenizer = save_tiny_chat(tmp_path, chat_template=None)
    answers, errors = chat(io.StringIO("w10 w11"))
    assert answers == [tokenizer.decode(alone(model, [10, 11], max_new_tokens=4))]
    assert "no chat template" in errors


def test_a_conversation_that_outgrows_the_model(chat, tmp_path):
    parts = save_tiny_chat(tmp_path, max_position_embeddings=16)
    answers, errors = chat(Terminal(f"w10 w11\n{'w9 ' * 20}\nw12\n"))
    assert answers == [*their_answers(*parts, "w10 w11"), *their_answers(*parts, "w12")]
    assert "the message has 23 tokens" in errors and "first turn is dropped" in errors


def test_an_adapter_takes_its_base_models_tokenizer(chat, tmp_path):
    model, tokenizer = save_tiny_chat(tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).eval().save_pretrained(tmp_path / "adapter")
    answers, _ = chat(io.StringIO("w10"), source=tmp_path / "adapter")
    assert answers == list(their_answers(model, tokenizer, "w10"))


@pytest.mark.parametrize(
    ("text", "template", "message"),
    [(" \n", TEMPLATE, "the input is empty"), ("w9", "{{ raise_exception('no') }}", "refuses")],
)
def test_one_clear_error(text, template, message, chat, tmp_path):
    save_tiny_chat(tmp_path, template)
    answers, errors = chat(io.StringIO(text), code=2)
    assert not answers and message in errors.splitlines()[-1]
