"""`ntcompile chat`. The answers go to stdout, and all else to stderr."""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from ntcompile._compat import transformers as compat
from ntcompile.errors import UsageError
from ntcompile.generation import generate
from ntcompile.tools.models import blame_the_model, load_config


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def load_tokenizer(source: str) -> Any:
    """The one beside the config, or else that of an adapter's base model."""
    places = [source, load_config(source).name_or_path]
    failure = UsageError(f"{source} has no tokenizer")
    for place in dict.fromkeys(str(Path(p).parent) if Path(p).is_file() else p for p in places):
        try:
            with blame_the_model(f"cannot load the tokenizer of {source}"):
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    place, trust_remote_code=False
                )
        except UsageError as error:
            failure = error
        else:
            # With no files, transformers makes one that has hardly any but the special tokens.
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                return tokenizer
    raise failure


class _Printer:
    """It has a stock streamer, for which the engine need not look for changes to the model."""

    def __init__(self, tokenizer: Any) -> None:
        self.pieces: list[str] = []
        self.times = [time.perf_counter()]
        self.streamer = transformers.TextStreamer(tokenizer, True, skip_special_tokens=True)
        self.streamer.on_finalized_text = self._print

    def _print(self, text: str, stream_end: bool = False) -> None:
        """It is called for each token, and once more at the end."""
        self.pieces.append(text)
        if not stream_end:
            self.times.append(time.perf_counter())
        print(text, end="\n" if stream_end else "", flush=True)

    def speed(self) -> str:
        """The rate leaves out the wait for the first token, unless that is the only one."""
        start, *tokens = self.times
        timed = tokens if len(tokens) > 1 else self.times
        rate = (len(timed) - 1) / (timed[-1] - timed[0])
        first = f"the first after {tokens[0] - start:.2f} s"
        return f"[{len(tokens)} new, {rate:.1f} tokens a second, {first}]"


class Chat:
    """Without a chat template, each message is a text of its own to continue."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None,
        max_new_tokens: int,
        temperature: float | None,
    ) -> None:
        self.model, self.tokenizer, self.max_new_tokens = model, tokenizer, max_new_tokens
        self.system = [{"role": "system", "content": system}] if system else []
        self.history: list[dict[str, str]] = []
        # The last turn's cache, and the tokens that it holds.
        self._cache: tuple[Any, list[int]] | None = None
        config = model.config.get_text_config()
        self._positions = getattr(config, "max_position_embeddings", None) or sys.maxsize

        ends = model.generation_config.eos_token_id
        ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        ends = [token for token in ends if token is not None]
        self._settings: dict[str, Any] = {"use_cache": True, "cache_implementation": None}
        self._settings |= {"num_beams": 1, "num_return_sequences": 1, "max_length": None}
        if ends:
            self._settings |= {"eos_token_id": ends, "pad_token_id": ends[0]}
        if temperature is not None:
            self._settings["do_sample"] = temperature > 0
        if temperature:
            self._settings["temperature"] = temperature
        if not tokenizer.chat_template:
            _tell("The tokenizer has no chat template, so the model continues each text as it is.")

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.chat_template:
            texts = (message["content"] for message in (*self.system, turns[-1]))
            return self.tokenizer("\n\n".join(texts)).input_ids
        with blame_the_model("the chat template refuses the conversation"):
            return self.tokenizer.apply_chat_template(
                self.system + turns, add_generation_prompt=True, return_dict=False
            )

    def _prompt(self, question: dict[str, str]) -> list[int]:
        """The earliest turns are dropped until there is room for an answer."""
        if len(alone := self._encode([question])) >= self._positions:
            limit = f"the model has {self._positions:,} positions"
            raise UsageError(f"the message has {len(alone):,} tokens, and {limit}")
        room = max(len(alone), self._positions - min(self.max_new_tokens, self._positions // 2))
        while len(prompt := self._encode([*self.history, question])) > room:
            del self.history[:2]
            _tell("[The conversation is too long for the model, so its first turn is dropped.]")
        return prompt

    def _take_cache(self, prompt: list[int]) -> dict[str, Any]:
        """A template may rewrite earlier turns, and an answer may be tokenised in another way."""
        (cache, cached), self._cache = self._cache or (None, []), None
        goes_on = cache is not None and len(cached) < len(prompt)
        is_usable = goes_on and prompt[: len(cached)] == cached
        return {compat.cache_keyword(self.model): cache} if is_usable else {}

    def answer(self, text: str) -> None:
        """If it is interrupted, the conversation keeps what was shown."""
        question = {"role": "user", "content": text}
        prompt = self._prompt(question)
        ids, printer = torch.tensor([prompt], device=self.model.device), _Printer(self.tokenizer)
        try:
            output = generate(
                self.model,
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(self.max_new_tokens, self._positions - len(prompt)),
                streamer=printer.streamer,
                return_dict_in_generate=True,
                **self._take_cache(prompt),
                **self._settings,
            )
            self._cache = output.get(compat.CACHE), output.sequences[0, :-1].tolist()
        except KeyboardInterrupt:
            printer.streamer.end()
            raise
        finally:
            if len(printer.times) > 1:
                answer = {"role": "assistant", "content": "".join(printer.pieces)}
                self.history += [question, answer]
                _tell(printer.speed())

    def converse(self) -> None:
        """Until Ctrl-D. Ctrl-C stops an answer, and at the prompt it ends the command."""
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` editing and a history.)
        _tell("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
        while (text := _read_line()) is not None:
            try:
                if text.strip():
                    self.answer(text)
            except KeyboardInterrupt:
                _tell("[Stopped.]")
            except UsageError as error:
                _tell(f"ntcompile: error: {error}")


def _read_line() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)  # `input` would put it among the answers.
        return input()
    except EOFError:
        _tell("")
        return None
